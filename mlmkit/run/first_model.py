"""The model that a run starts with."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mlmkit.corpus import Sequences
from mlmkit.errors import MlmkitError
from mlmkit.model.build import has_random_head, load_model, new_model
from mlmkit.model.calibration import calibrate_biases, new_biases
from mlmkit.model.carried import carry_from
from mlmkit.model.config import explained
from mlmkit.model.contexts import context_vectors
from mlmkit.model.fast import Example
from mlmkit.model.fit import fit_tokenizer
from mlmkit.model.neighbours import guessed_tokens, move_towards_neighbours
from mlmkit.model.positions import grown_from, position_table, require_positions
from mlmkit.model.priming import prime_embeddings, start_at_frequencies
from mlmkit.model.structure import evaluating, position_limit
from mlmkit.recipe import Recipe
from mlmkit.run.checkpoints import STATE
from mlmkit.run.origin import read_json
from mlmkit.training.setup import Setup

log = logging.getLogger(__name__)

_COUNTED_TOKENS, _MEASURED_SEQUENCES = 10_000_000, 2000
_SAMPLED_SEQUENCES, _SAMPLED_LENGTH, _SAMPLED_TARGETS = 256, 128, 512


def first_model(
    recipe: Recipe, tokenizer: PreTrainedTokenizerBase, max_length: int, saved: Path | None = None
) -> PreTrainedModel:
    """The model of the checkpoint `saved`, or else the recipe's. `max_length` is that of the run's longest phase."""
    settings = recipe.model
    if saved:
        model = load_model(saved)
        if settings.pretrained and read_json(saved / STATE)["format"] == 1:
            _carry_again(model, settings.pretrained)
    elif settings.pretrained:
        model = load_model(settings.pretrained, settings.config, settings.new_head)
        named, is_trained = recipe.tokenizer.pretrained, bool(recipe.tokenizer.train)
        is_own = named in (None, settings.pretrained) and not (recipe.tokenizer.extend or is_trained)
        fit_tokenizer(model, settings.pretrained, tokenizer, is_own, named, is_trained)
    else:
        model = new_model(settings, tokenizer, max_length)
        if position_table(model) is not None and (limit := position_limit(model) or max_length) < max_length:
            raise MlmkitError(
                f"max_length is {max_length}, but the model has positions for only {limit} tokens; "
                "lower it, or leave out model.config.max_position_embeddings"
            )
    require_positions(model, max_length)
    return model


def _carry_again(model: PreTrainedModel, name: str) -> None:
    """Format 1's checkpoints hold only the masked LM, so the rest comes from the model that the run began with."""
    try:
        with explained(name):
            carry_from(model, name)
    except MlmkitError:
        log.warning("%s cannot be read now, so the result will lack any pooler, head or modules that it had.", name)


def warn_of_idle_positions(setup: Setup) -> None:
    data, limit = setup.corpus.train, grown_from(setup.model)
    if limit and data.lengths(data.draw(0, min(len(data), _MEASURED_SEQUENCES), seed=0)).max() <= limit:
        log.warning(
            "Next to no sequence is longer than %d tokens, so the new positions will stay untrained. For longer "
            "ones, set data.document=file or data.join=true.",
            limit,
        )


def start_from_corpus(setup: Setup) -> None:
    """Give the model of a new run the starting values that depend on its text."""
    model, data, counts = setup.model, setup.corpus.train, setup.corpus.token_counts
    special_ids = setup.tokenizer.all_special_ids
    if guessed_tokens(model):
        move_towards_neighbours(model, _counted_text(data), special_ids)
    if setup.recipe.model.init == "primed":
        width = model.config.hidden_size
        prime_embeddings(model, setup.ranks.from_main(lambda: context_vectors(_counted_text(data), special_ids, width)))
    if not setup.recipe.model.pretrained or has_random_head(model):
        start_at_frequencies(model, counts)
    elif new_biases(model):
        calibrate_biases(model, _sampled_logits(setup), counts)


def _counted_text(data: Sequences) -> np.ndarray:
    sequences = min(len(data), _COUNTED_TOKENS * len(data) // data.tokens)
    return data.read(np.sort(data.draw(0, sequences, seed=0))).ids


def _sampled_logits(setup: Setup) -> Iterator[Tensor]:
    """At masked tokens in the openings of some training sequences, which are the same on every rank."""
    data, lm, seen = setup.corpus.train, setup.lm, 0
    rows = data.read(data.draw(0, _SAMPLED_SEQUENCES, seed=0))
    inputs, is_target = setup.masker.mask(rows.ids, rows.starts, rows.bounds, np.random.default_rng(0))
    with evaluating(lm), lm.same_weights():
        for begin, end in pairwise(rows.bounds):
            span = slice(begin, min(end, begin + _SAMPLED_LENGTH))
            targets = is_target[span].nonzero()[0]
            example = Example(inputs[span], targets, rows.ids[span][targets], rows.starts[span][targets])
            yield torch.cat(list(lm.logits(lm.layout([example]).to(lm.device))))[: max(1, len(targets))]
            if (seen := seen + len(targets)) >= _SAMPLED_TARGETS:
                return
