"""How a recipe differs from the one that a run began with."""

from collections.abc import Iterator
from typing import NamedTuple

import pydantic

from mlmkit.errors import MlmkitError
from mlmkit.recipe import Recipe
from mlmkit.recipe.dump import flatten
from mlmkit.recipe.keys import is_default, is_under
from mlmkit.recipe.load import base_name, given_keys, with_inherited
from mlmkit.recipe.merging import are_rivals, with_values
from mlmkit.recipe.phases import phase_recipes
from mlmkit.recipe.schema import BATCH_KEYS, LENGTH_KEYS
from mlmkit.run.inputs import INPUT_KEYS, input_files, is_from_hub
from mlmkit.run.origin import Flat, Origin, Phase

LENGTH = tuple(f"training.{key}" for key in LENGTH_KEYS)
BATCH = tuple(f"training.{key}" for key in BATCH_KEYS)
# Keys, and sections, that say how a run is carried out or watched.
FREE = (
    *("version", "output_dir", "report", "evaluation", "data.cache_dir", "data.workers"),
    *(f"training.{key}" for key in ("micro_batch_tokens", "precision", "packing", "compile")),
    *(f"training.{key}" for key in ("activation_checkpointing", "sharding", "patience", "keep_checkpoints")),
    *(f"training.{key}" for key in ("log_every", "eval_every", "save_every")),
)
_BY_CONTENT = ("data.train", "data.validation", *INPUT_KEYS)
# Without a record of what was given, these tell a changed bundled recipe from another one.
_IDENTITY = ("model.type", "model.pretrained", "tokenizer.pretrained")
# Filled in at a run's first launch, from its length or its other settings.
_RESOLVED = ("optimizer.lr", "optimizer.warmup", "training.batch_ramp", "data.holdout")


class Difference(NamedTuple):
    key: str
    before: object
    after: object
    phase: int | None = None
    """None if it is the same difference in every phase."""

    @property
    def name(self) -> str:
        return self.key if self.phase is None else f"phases.{self.phase}.{self.key}"

    def __str__(self) -> str:
        return f"{self.name} was {self.before}, and is now {self.after}"


def keeping_values(recipe: Recipe, origin: Origin) -> Recipe:
    """The recipe with the run's own values wherever a default or a bundled recipe has changed since it began."""
    now, then = flatten(recipe), origin.asked
    if origin.given is None:
        if any(now[key] != then[key] and key not in given_keys(recipe) for key in _IDENTITY):
            return recipe
    elif origin.base != base_name(recipe):
        return recipe
    given = {*given_keys(recipe), *(origin.given or ())}
    if "phases" in given:  # The first phase may supply it.
        given.add("data.train")
    keys = [
        key
        for key in {*now, *then}
        if now.get(key, ...) != then.get(key, ...)
        and not (is_under(key, FREE) or any(are_rivals(key, g) for g in given))
    ]
    try:
        kept = with_inherited(recipe, {key: then[key] for key in keys if key in then}, set(keys) - then.keys())
        phase_recipes(kept)
    except (pydantic.ValidationError, MlmkitError):
        return recipe  # They do not go with what is given now, so they count as differences.
    return recipe if flatten(kept) == now else kept


def kept_values(recipe: Recipe, kept: Recipe) -> list[Difference]:
    """What `keeping_values` changed, as the run's value and today's."""
    now, then = flatten(recipe), flatten(kept)
    keys = (key for key in {**then, **now} if now.get(key) != then.get(key) and not is_under(key, ["data.train"]))
    return [Difference(key, _brief(key, then.get(key)), _brief(key, now.get(key))) for key in keys]


def differences(recipe: Recipe, origin: Origin, inputs: dict[str, str]) -> list[Difference]:
    """The settings that would make this another run. `inputs` are the recipe's `input_digests`."""
    recipes, found = phase_recipes(recipe), list(_other_inputs(flatten(recipe), origin, inputs))
    if len(recipes) != len(origin.phases):
        found.append(Difference("the number of phases", len(origin.phases), len(recipes)))
    by_phase = [phase_differences(now, then) for now, then in zip(recipes, origin.phases, strict=False)]
    common = [difference for difference in by_phase[0] if all(difference in others for others in by_phase)]
    own = [d._replace(phase=index) for index, phase in enumerate(by_phase) for d in phase if d not in common]
    return [*found, *common, *own]


def phase_differences(recipe: Recipe, phase: Phase) -> list[Difference]:
    now = flatten(recipe)
    # A key that is newer than the run agrees with it while it has its default.
    keys = phase.asked.keys() | {key for key, value in now.items() if not is_default(key, value)}

    def agrees(key: str) -> bool:
        group = next((group for group in (LENGTH, BATCH) if key in group), (key,))
        return any(all(now.get(k) == then.get(k) for k in group) for then in (phase.asked, phase.resolved))

    return [
        Difference(key, phase.asked.get(key), now.get(key))
        for key in sorted(keys)
        if now.get(key) != phase.asked.get(key)
        and not is_under(key, (*FREE, *_BY_CONTENT, "phases"))
        and not agrees(key)
    ]


def as_resolved(recipe: Recipe, phase: Phase) -> Recipe:
    """A phase's recipe, with the values that were worked out for those of its settings that have not changed."""
    now = flatten(recipe)
    return with_values(recipe, {key: phase.resolved[key] for key in _RESOLVED if now[key] == phase.asked[key]})


def _other_inputs(now: Flat, origin: Origin, inputs: dict[str, str]) -> Iterator[Difference]:
    for key in INPUT_KEYS:
        before, after = origin.asked.get(key), now.get(key)
        if key in origin.inputs and key in inputs:
            is_moved = origin.inputs[key] == inputs[key]
        else:  # Format 1 has no hashes, so a folder has to pass for one that is gone.
            is_gone = isinstance(before, str) and not (input_files(key, before) or is_from_hub(before))
            is_moved = bool(origin.given is None and is_gone and key in inputs)
        if before != after and not is_moved:
            yield Difference(key, before, after)


def _brief(key: str, value: object) -> object:
    return f"a list of {len(value)}" if key in ("phases", *_BY_CONTENT) and isinstance(value, list) else value
