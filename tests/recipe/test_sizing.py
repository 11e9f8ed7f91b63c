import math
from itertools import pairwise

import pytest

from mlmkit import MlmkitError, load_recipe
from mlmkit.recipe.sizing import choose_sizes

LAPTOP, H100 = 4e10, 4e14
WIDTH, LAYERS, HEADS = (f"model.config.{key}" for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))


def chosen(*overrides, flops=LAPTOP, corpus=math.inf):
    recipe = load_recipe("fast", ["data.train=corpus/", *overrides])
    return choose_sizes(recipe, flops, [corpus] * max(1, len(recipe.phases)))


def weights(values):
    return values[LAYERS] * values[WIDTH] ** 2


def test_more_compute_never_gives_a_smaller_run():
    runs = [chosen("training.duration=10m", flops=10**power) for power in range(8, 19)]
    for less, more in pairwise(runs):
        assert weights(less) <= weights(more) and less["optimizer.lr"] >= more["optimizer.lr"]
        for key in ("training.batch_tokens", "tokenizer.train.vocab_size", "data.max_length"):
            assert less[key] <= more[key]
    assert (runs[0][WIDTH], runs[-1][WIDTH]) == (256, 1024)


def test_time_and_speed_count_alike():
    assert chosen("training.duration=80m", flops=H100) == chosen("training.duration=10m", flops=8 * H100)


def test_the_rule_meets_the_published_runs():
    mosaic_bert, modernbert = chosen("training.tokens=3.67e10"), chosen("training.tokens=1.7e12")
    assert (mosaic_bert[WIDTH], mosaic_bert["training.batch_tokens"]) == (768, 4096 * 128)
    assert mosaic_bert["optimizer.lr"] == 1e-3
    assert modernbert["training.batch_tokens"] == pytest.approx(4608 * 1024, rel=0.2)


def test_every_unit_of_length_sizes_the_run():
    expected = chosen("training.tokens=1.2e9")
    assert chosen("training.epochs=2", corpus=6e8) == expected
    assert chosen(f"training.steps={round(1.2e9 / expected['training.batch_tokens'])}")[WIDTH] == expected[WIDTH]
    assert chosen("phases=[{training: {tokens: 6e8}}, {training: {tokens: 6e8}}]") == expected


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        ("data.max_length=512", "data.max_length"),
        ("tokenizer.train.vocab_size=32768", "tokenizer.train.vocab_size"),
        ("tokenizer.pretrained=some/tokenizer", "tokenizer.train.vocab_size"),
        ("training.batch_size=3", "training.batch_tokens"),
        ("optimizer.lr=1e-3", "optimizer.lr"),
        ("training.keep_best=false", "training.keep_best"),
    ],
)
def test_the_users_keys_win_even_with_their_default_values(own, left_out):
    assert chosen().keys() - chosen(own).keys() == {left_out}


@pytest.mark.parametrize(("width", "heads"), [(640, 10), (200, 4), (36, 3), (2, 1)])
def test_the_heads_fit_the_users_width(width, heads):
    values = chosen(f"{WIDTH}={width}")
    assert (values[HEADS], values["model.config.intermediate_size"]) == (heads, 1.5 * width)


def test_the_width_fits_the_users_heads():
    assert chosen(f"{HEADS}=7")[WIDTH] % 14 == 0


@pytest.mark.parametrize("value", ["0", "wide", "null", "-64"])
def test_a_shape_that_is_no_number_is_named(value):
    with pytest.raises(MlmkitError, match=r"model\.config\.hidden_size must be a whole number"):
        chosen(f"{WIDTH}={value}")


def test_a_small_corpus_gets_a_smaller_model_with_dropout_and_its_best_step():
    plenty, scarce = chosen(flops=H100), chosen(flops=H100, corpus=1e6)
    assert weights(scarce) < weights(plenty) / 3
    assert scarce["model.config.mlp_dropout"] > 0 == plenty["model.config.mlp_dropout"]
    assert scarce["training.keep_best"] and not plenty["training.keep_best"]
    for blind in ("training.eval_every=0", "data.holdout=0"):
        assert not chosen(blind, flops=H100, corpus=1e6)["training.keep_best"]


@pytest.mark.parametrize("key", ["pretrained", "config_from"])
def test_a_model_that_has_a_shape_is_not_sized(key):
    assert not load_recipe("fast", ["data.train=a.txt", f"model.{key}=some/model"]).model.auto_size
    with pytest.raises(MlmkitError, match="auto_size chooses a new model's shape"):
        load_recipe("fast", ["data.train=a.txt", f"model.{key}=some/model", "model.auto_size=true"])
