"""`model.auto_size` for a new run: measure the devices and the corpus, and fill in the recipe."""

import logging
from typing import NamedTuple

from mlmkit.model.config import make_config
from mlmkit.recipe import Recipe
from mlmkit.recipe.load import with_inherited
from mlmkit.recipe.phases import phase_recipes
from mlmkit.recipe.sizing import choose_sizes
from mlmkit.run.setup import prepare_corpus
from mlmkit.run.tokenizer import recipe_tokenizer
from mlmkit.sources import guess_tokens
from mlmkit.training.devices import precisions
from mlmkit.training.observer import Observer
from mlmkit.training.ranks import Ranks
from mlmkit.training.utilisation import peak_flops

log = logging.getLogger(__name__)

# The share of a device's rate on one large matrix product that training gets.
_UTILISATION = 0.4


class Sized(NamedTuple):
    recipe: Recipe
    keys: list[str]
    """Those that were filled in."""


def auto_sized(recipe: Recipe, ranks: Ranks, observer: Observer, may_prepare: bool = True) -> Sized:
    """The same on every rank. Without `may_prepare`, the corpus's size is only guessed from its files'."""
    if not recipe.model.auto_size:
        return Sized(recipe, [])
    phases = phase_recipes(recipe)
    flops = _flops(phases[0], ranks) if any(phase.training.duration for phase in phases) else 0.0
    corpora = ranks.from_main(lambda: [sum(map(guess_tokens, phase.data.train)) for phase in phases])
    values = choose_sizes(recipe, flops, corpora)
    if may_prepare:
        # The run finds this corpus in the cache, unless the guess was so far off that it needs another vocabulary.
        guessed = with_inherited(recipe, values)
        make_config(str(guessed.model.type), {}, guessed.model.config)  # A mistake in it must not wait for the corpus.
        tokenizer = ranks.from_main(lambda: recipe_tokenizer(guessed))
        prepared = [prepare_corpus(phase, tokenizer, ranks, observer) for phase in phase_recipes(guessed)]
        values = choose_sizes(recipe, flops, [corpus.train.tokens for corpus in prepared])
        if not all(len(corpus.validation) for corpus in prepared):
            values.pop("training.keep_best", None)
    if chosen := [f"{key}={str(value).lower()}" for key, value in values.items() if value]:
        speed = f" at about {flops / 1e9:,.0f} GFLOP/s" if flops else ""
        log.info("Chosen for this length and corpus%s: %s", speed, " ".join(chosen))
    if values.get("training.keep_best"):
        log.info("The run will pass over the corpus many times, so it exports the step with the lowest held-out loss.")
    return Sized(with_inherited(recipe, values), list(values))


def sized_for_this_machine(
    recipe: Recipe, cpu: bool = False, observer: Observer | None = None, may_prepare: bool = True
) -> Recipe:
    """`auto_sized`, for a command that trains nothing and otherwise needs no device."""
    if not recipe.model.auto_size:
        return recipe
    with Ranks(cpu) as ranks:
        return auto_sized(recipe, ranks, observer or Observer(), may_prepare).recipe


def _flops(phase: Recipe, ranks: Ranks) -> float:
    """Every rank waits for the slowest."""
    own = peak_flops(ranks.device, precisions(ranks.device, phase.training.precision)[0]).flops
    return _UTILISATION * ranks.count * min(ranks.gather(own))
