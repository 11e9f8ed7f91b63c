"""The rule of `model.auto_size`. Everything follows from one number: the tokens that the run will train on.

docs/fast.md has the measurements and the published runs that the constants come from.
"""

import math
from collections.abc import Sequence

from mlmkit.recipe.load import given_keys, with_inherited
from mlmkit.recipe.merging import Values, are_rivals
from mlmkit.recipe.phases import phase_recipes
from mlmkit.recipe.schema import Recipe, TokenizerTraining

# Widths and depths. A narrower model reaches a lower loss in a minute, but scores lower on tasks.
_SHAPES = ((256, 2), (256, 4), (256, 7), (384, 7), (384, 10), (512, 13), (512, 19), (768, 16), (768, 22), (1024, 28))
_FEED_FORWARD = 1.5
_HEAD_SIZE, _LEAST_HEADS = 64, 4
# The weights in the layers, for a run of that many tokens, and the power of the tokens by which they grow.
_WEIGHTS, _AT_TOKENS, _GROWTH = 1.1e6, 8e4, 0.36
# Powers of two, so that a slightly different speed seldom gives another run.
_BUDGETS = tuple(2**power for power in range(16, 45))
# More passes over the corpus than this get no larger model, but dropout.
_MOST_EPOCHS = 16
_DROPOUT = 0.1
_DROPOUTS = ("embedding_dropout", "attention_dropout", "mlp_dropout")


def choose_sizes(recipe: Recipe, flops: float, corpora: Sequence[float]) -> Values:
    """Values for the keys that the user has left open.

    Args:
        flops: What all ranks together do in a second of training.
        corpora: The tokens in each phase's corpus.
    """

    def tokens_with(values: Values) -> float:
        phases = phase_recipes(with_inherited(recipe, values))
        return sum(_tokens(phase, flops, corpus) for phase, corpus in zip(phases, corpora, strict=True))

    enough = _MOST_EPOCHS * max(corpora)
    values = _sizes(recipe, _BUDGETS[0])
    for budget in _BUDGETS[1:]:
        if min(enough, tokens_with(larger := _sizes(recipe, budget))) < budget:
            break
        values = larger
    return values | _left_open(recipe, _regularisation(recipe, tokens_with(values) > enough))


def _layer_weights(width: int, layers: int, feed_forward: float) -> float:
    """Of attention's four matrices and a gated feed-forward's three."""
    return layers * width * (4 * width + 3 * feed_forward)


def _sizes(recipe: Recipe, tokens: int) -> Values:
    wanted = _WEIGHTS * (tokens / _AT_TOKENS) ** _GROWTH
    weights = {(width, layers): _layer_weights(width, layers, _FEED_FORWARD * width) for width, layers in _SHAPES}
    width, layers = min(weights, key=lambda shape: abs(math.log(weights[shape] / wanted)))
    width, heads = _width_and_heads(recipe.model.config, width)
    values = {
        "model.config.hidden_size": width,
        "model.config.num_hidden_layers": layers,
        "model.config.num_attention_heads": heads,
        "model.config.intermediate_size": round(_FEED_FORWARD * width),
        "model.config.initializer_range": _rounded(0.8 / math.sqrt(width)),
        "tokenizer.train.vocab_size": min(max(_power_of_two(2 * tokens**0.5), 8192), 32768),
        "data.max_length": min(max(_power_of_two(2 * tokens**0.25), 128), 512),
        "data.holdout_tokens": min(max(tokens // 128, 16384), recipe.data.holdout_tokens),
        "optimizer.lr": _rounded(4e-3 * (128 / width) ** 0.75),
        "training.batch_tokens": _power_of_two(3 * tokens**0.5),
    }
    if not recipe.tokenizer.train:
        del values["tokenizer.train.vocab_size"]
    return _left_open(recipe, values)


def _width_and_heads(config: Values, width: int) -> tuple[int, int]:
    """Either may be the user's. Rotary embeddings need heads of an even size."""
    width = int(config.get("hidden_size") or width + -width % (8 * config.get("num_attention_heads", 1)))
    wanted = max(_LEAST_HEADS, width // _HEAD_SIZE)
    return width, next((heads for heads in range(wanted, 1, -1) if width % (2 * heads) == 0), 1)


def _regularisation(recipe: Recipe, repeats: bool) -> Values:
    keys = _DROPOUTS if recipe.model.type == "modernbert" else ()
    values: Values = {f"model.config.{key}": _DROPOUT if repeats else 0.0 for key in keys}
    can_evaluate = all(p.training.eval_every and (p.data.holdout or p.data.validation) for p in phase_recipes(recipe))
    return values | {"training.keep_best": repeats and can_evaluate}


def _tokens(phase: Recipe, flops: float, corpus: float) -> float:
    """About how many the phase will train on."""
    training, config = phase.training, phase.model.config
    if training.duration:
        width = config["hidden_size"]
        vocabulary = (phase.tokenizer.train or TokenizerTraining()).vocab_size
        weights = _layer_weights(width, config["num_hidden_layers"], config["intermediate_size"])
        return training.duration * flops / (6 * (weights + phase.masking.rate * vocabulary * width))
    if training.steps:
        sequences = training.batch_size or training.batch_size_per_rank or 1
        return training.steps * (training.batch_tokens or sequences * phase.data.max_length)
    return training.tokens or (training.epochs or 0) * corpus


def _left_open(recipe: Recipe, values: Values) -> Values:
    given = given_keys(recipe)
    return {key: value for key, value in values.items() if not any(are_rivals(key, own) for own in given)}


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
