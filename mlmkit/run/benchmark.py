"""What this device does with a recipe, from a short trial of real updates. It writes nothing to `output_dir`."""

import logging
import time
from dataclasses import replace
from typing import Any

import torch

from mlmkit.recipe import Recipe
from mlmkit.recipe.phases import phase_recipes
from mlmkit.run.setup import set_up
from mlmkit.run.sizing import auto_sized
from mlmkit.sources import list_files
from mlmkit.training.observer import Observer
from mlmkit.training.pace import time_trial
from mlmkit.training.plan import plan_run, with_defaults
from mlmkit.training.ranks import Ranks
from mlmkit.training.setup import tune_for_steps
from mlmkit.training.update import Updater
from mlmkit.training.utilisation import device_name, flops_a_token, peak_bytes, peak_flops

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 40
# A slow set-up, such as a first compilation, shortens the trial so that the whole stays under three minutes.
_TOTAL_SECONDS = 150
_LEAST_TRIAL_SECONDS = 10
# Compressed files of this size take up to a minute to tokenise, with the training of a tokenizer.
_MOST_BYTES = 25_000_000
_SAMPLE_TOKENS = 4_000_000


def benchmark(
    recipe: Recipe, *, seconds: float | None = None, cpu: bool = False, observer: Observer | None = None
) -> dict[str, Any]:
    """The figures that `mlmkit benchmark --json` prints, for the first phase. `seconds` is how long to time updates."""
    started = time.monotonic()
    observer, large = observer or Observer(), [_is_large(phase) for phase in phase_recipes(recipe)]
    with Ranks(cpu=cpu) as ranks:
        first, *later = phase_recipes(auto_sized(recipe, ranks, observer, may_prepare=not any(large)).recipe)
        sampled = _sampled(first) if large[0] else None
        setup = set_up(sampled or first, ranks, observer)
        data = setup.corpus.train
        setup = replace(setup, recipe=with_defaults(setup.recipe, data, ranks.count))
        training, batch_size = setup.recipe.training, setup.recipe.training.batch_size
        assert batch_size
        plan = None if training.duration else plan_run(setup.recipe, data)
        unknown_length = bool(sampled and training.epochs)
        # A corpus too large to prepare here makes a run long enough to compile for.
        feed, errors = tune_for_steps(setup, batch_size, 2**40 if unknown_length else plan.steps if plan else None)
        updater = Updater(setup.lm, first.optimizer, ranks, recipe.seed, setup.sharding)
        if ranks.device.type == "cuda":  # The ballast that the largest micro-batch ran beside is no part of a run.
            torch.cuda.reset_peak_memory_stats(ranks.device)

        left = max(_LEAST_TRIAL_SECONDS, _TOTAL_SECONDS - (time.monotonic() - started))
        budget = ranks.from_main(lambda: seconds or min(_TRIAL_SECONDS, left))
        log.info("Timing updates for about %.0f s.", budget)
        pace, timing = time_trial(setup, feed, updater, batch_size, budget)
        memory, tuning = max(ranks.gather(peak_bytes(ranks.device))), setup.lm.tuning
        peak = peak_flops(ranks.device, tuning.dtype)

    update_seconds = pace.update_seconds(batch_size)
    rate = batch_size * data.tokens / len(data) / update_seconds
    flops = rate * flops_a_token(setup.model, data, setup.recipe.masking.rate) / ranks.count
    return {
        "device": device_name(ranks.device),
        "ranks": ranks.count,
        "parameters": setup.model.num_parameters(),
        "path": tuning.path.value,
        "precision": tuning.precision,
        "compiled": tuning.compiled,
        "activation_checkpointing": tuning.checkpointed,
        "probe_errors": {kind: max(by_name.values()) for kind, by_name in errors._asdict().items()},
        "batch_size": batch_size,
        "timed_batch_size": timing.batch_size,
        "micro_batch_tokens": feed.micro_batch_tokens,
        "update_seconds": update_seconds,
        "tokens_per_second": rate,
        "flops_utilisation": flops / peak.flops,
        "peak_flops": peak.flops,
        "peak_flops_source": peak.source,
        "peak_memory_bytes": memory,
        "data_wait_share": timing.wait_seconds / timing.seconds,
        "later_phases": len(later),
        "corpus_sampled": bool(sampled),
        "projected_seconds": None if unknown_length else pace.seconds(plan, plan.steps) if plan else training.duration,
    }


def _is_large(recipe: Recipe) -> bool:
    """False if the whole corpus can be prepared in about a minute."""
    sources = [*recipe.data.train, *recipe.data.validation]
    size = sum(path.stat().st_size for source in sources for path in list_files(source).files)
    return size > _MOST_BYTES or any(source.dataset is not None for source in sources)


def _sampled(recipe: Recipe) -> Recipe:
    """The recipe on the start of each source."""
    recipe = recipe.model_copy(update={"data": recipe.data.model_copy()})
    data = recipe.data
    share = _SAMPLE_TOKENS // (len(data.train) + len(data.validation))
    data.train, data.validation = (
        [source.model_copy(update={"max_tokens": min(share, source.max_tokens or share)}) for source in side]
        for side in (data.train, data.validation)
    )
    log.info("The corpus is large, so this takes only its first %s tokens or so.", f"{_SAMPLE_TOKENS:,}")
    return recipe
