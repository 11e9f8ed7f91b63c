import numpy as np
import pytest
import torch

from mlmkit.model.contexts import context_vectors


@pytest.fixture(scope="module")
def text():
    """Sentences of a word from each of three classes, 10 to 19, 20 to 29 and 30 to 39, then a separator."""
    sentences = np.random.default_rng(0).integers(0, 10, (3000, 4)) + np.array([10, 20, 30, 0])
    sentences[:, 3] = 1
    return np.append(sentences.ravel(), [77] * 4)


@pytest.mark.parametrize("width", [4, 64])
def test_tokens_of_one_class_are_nearer_than_any_of_another(text, width):
    ids, vectors = context_vectors(text, [0, 1, 99], width)
    assert sorted(ids.tolist()) == list(range(10, 40)) and vectors.shape == (30, width)
    cosines, same = vectors @ vectors.T, ids[:, None] // 10 == ids // 10
    assert cosines[same].min() > cosines[~same].max() + 0.3
    assert torch.allclose(cosines.diag(), torch.ones(30))


def test_the_vectors_neither_use_nor_change_the_generator(text):
    results = []
    for seed in (0, 1):
        before = torch.manual_seed(seed).get_state()
        results.append(context_vectors(text, [1], 8).vectors)
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*results)


@pytest.mark.parametrize(("text", "common"), [([5, 6, 1], 0), ([5] * 9, 1), ([5, 1, 1, 1, 1, 1, 6] * 9, 2)])
def test_next_to_no_text_gives_finite_vectors(text, common):
    ids, vectors = context_vectors(np.array(text), [1], 8)
    assert len(ids) == len(vectors) == common and vectors.isfinite().all()
