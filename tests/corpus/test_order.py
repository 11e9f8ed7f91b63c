import numpy as np
import pytest

from mlmkit.corpus.order import mixed, shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 5, 64, 1000, 10_007])
def test_each_epoch_is_a_fresh_permutation(size):
    epochs = shuffled(np.arange(3 * size), size, seed=1).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    if size > 10:
        assert np.mean(epochs[0] == epochs[1]) < 0.1
        assert np.mean(epochs[0] == shuffled(np.arange(size), size, seed=2)) < 0.1


def test_any_sequence_is_as_likely_at_any_place():
    epochs = shuffled(np.arange(7 * 7000), 7, seed=0).reshape(-1, 7)
    counts = np.array([np.bincount(place) for place in epochs.T])
    assert np.abs(counts - 1000).max() < 120


def test_the_order_is_fixed_for_good():
    """Checkpoints store only a position, so another order here would change every resumed run."""
    assert shuffled(np.arange(10**15, 10**15 + 3), 10**11, seed=7).tolist() == [77277347821, 1171813811, 38873634759]


def test_mixing_is_even_and_each_source_has_its_own_epochs():
    sizes, shares = [50, 7, 200], [0.2, 0.5, 0.3]
    drawn = mixed(np.arange(3000), sizes, shares, seed=0)
    sources = np.searchsorted(np.cumsum(sizes), drawn, side="right")
    for source, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        assert np.abs(np.cumsum(sources == source) - share * np.arange(1, 3001)).max() <= 2
        epochs = drawn[sources == source][: 4 * size].reshape(4, size)
        assert (np.sort(epochs) == sum(sizes[:source]) + np.arange(size)).all()
    assert np.array_equal(mixed(np.arange(1234, 1300), sizes, shares, seed=0), drawn[1234:1300])


def test_every_batch_covers_a_sorted_corpus(build, save, bert, small_shards):
    letters = "abcdefgh"
    train = build(save("a.txt", [f"{letter} {n}" for letter in letters for n in range(500)])).train
    for step in range(0, 4000, 200):
        rows = train.read(train.draw(step, step + 200, seed=0))
        _, counts = np.unique(rows.ids[rows.bounds[:-1] + 1], return_counts=True)
        assert len(counts) == len(letters) and counts.max() < 45


@pytest.mark.parametrize(
    ("weights", "temperature", "share"),
    [((None, None), None, 0.1), ((1, 3), None, 0.75), ((None, None), 2, 0.25), ((None, None), 1, 0.1)],
)
def test_weights_and_temperature(build, save, weights, temperature, share):
    paths = [save("a.txt", ["a"] * 900), save("b.txt", ["b b b"] * 100)]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    train = build(sources, temperature=temperature, holdout=0).train
    lengths = train.lengths(train.draw(10**12, 10**12 + 1000, seed=0))
    assert np.mean(lengths == 5) == pytest.approx(share, abs=0.002)
    assert train.tokens == 3000 + 2000 * share
