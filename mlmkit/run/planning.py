"""The plan of every phase that a launch has before it. Each is set up and checked before the first step."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlmkit.corpus import Corpus
from mlmkit.errors import MlmkitError
from mlmkit.recipe import Recipe
from mlmkit.recipe.dump import flatten
from mlmkit.recipe.load import base_name, given_keys
from mlmkit.recipe.merging import with_values
from mlmkit.recipe.phases import phase_recipes
from mlmkit.recipe.schema import BATCH_KEYS
from mlmkit.run.checkpoints import Checkpoint
from mlmkit.run.decision import Action, Decision, require_same_text, start_again
from mlmkit.run.differences import (
    BATCH,
    LENGTH,
    Difference,
    as_resolved,
    keeping_values,
    kept_values,
    phase_differences,
)
from mlmkit.run.inputs import text_of
from mlmkit.run.origin import Change, Origin, Phase, Text, placed_after, same_sequences
from mlmkit.run.setup import set_up
from mlmkit.run.sizing import auto_sized
from mlmkit.run.warming import with_warm_up
from mlmkit.training.duration import last_step, plan_duration
from mlmkit.training.feed import Feed
from mlmkit.training.observer import Observer
from mlmkit.training.pace import Pace
from mlmkit.training.plan import (
    Plan,
    Rewarm,
    next_epoch,
    plan_of,
    plan_run,
    resolved,
    with_defaults,
    with_shared_schedules,
)
from mlmkit.training.ranks import Ranks
from mlmkit.training.setup import Setup, tune_for_steps
from mlmkit.training.update import Updater

log = logging.getLogger(__name__)

_LEAST_REWARM_SHARE = 0.06
_MOST_REWARM_SHARE = 0.5


class Ready(NamedTuple):
    """What a phase's steps are taken with. The optimizer has no state yet."""

    phase: int
    setup: Setup
    feed: Feed
    updater: Updater


class Planner:
    """Every rank makes one."""

    def __init__(self, asked: Recipe, decision: Decision, ranks: Ranks, observer: Observer) -> None:
        self.decision, self.ranks, self.observer = decision, ranks, observer
        if origin := decision.origin:
            recipe, self._sized_keys = keeping_values(asked, origin), origin.sized
            self._kept = self._news([d for d in kept_values(asked, recipe) if d.key not in origin.sized])
        else:
            recipe, self._sized_keys = auto_sized(asked, ranks, observer)
            self._kept = []
        self.recipe = recipe
        """As asked, with the values that the run chose at its start, or keeps."""
        self._asked = phase_recipes(self.recipe)
        self._corpora: list[Corpus] = []
        """Kept, so that `mlmkit cache clean` spares those of later phases."""
        self._then = self.decision.origin.phases if self.decision.origin else []
        checkpoint = self.decision.checkpoint
        self._current = min(checkpoint.progress.phase, len(self._asked) - 1) if checkpoint else 0

    def plan(self, on_phase: Callable[[Ready], None] = lambda ready: None) -> tuple[Origin, Ready]:
        """The run's origin from now on, and the set-up of the phase that it is in."""
        phases, first = list(self._then[: self._current]), None
        for index in range(self._current, len(self._asked)):
            phase, ready = self._plan_phase(index, phases[-1] if phases else None)
            on_phase(ready)
            self._corpora.append(ready.setup.corpus)
            phases.append(phase)
            first = first or ready
            del ready
            if index > self._current:
                gc.collect()  # A tuned model refers to itself, and a later phase's must make room.
        assert first
        if self.decision.action is not Action.RESUME:
            phases = self._scheduled(phases)
        return self._origin(phases), first

    def ready(self, origin: Origin, index: int, saved: Path, precision: str | None) -> Ready:
        """Set up a planned phase from the checkpoint at its start."""
        phase = origin.phases[index]
        setup = set_up(self.recipe, self.ranks, self.observer, saved, precision, self.resolved(origin, index))
        if setup.corpus.digest != phase.text.digest:
            raise MlmkitError(
                f"the text of phase {index + 1} has changed since this launch began. Restore it, or to go on with "
                f"the new text, choose another output_dir and set training.branch_from={saved}"
            )
        return self._tuned(index, setup, phase.plan.batch_size, phase.plan.length)

    def resolved(self, origin: Origin, index: int) -> Recipe:
        """The recipe of a planned phase, with nothing left that depends on the corpus, the clock or the launch."""
        phase = origin.phases[index]
        recipe = resolved(as_resolved(self._asked[index], phase), phase.plan)
        return with_values(recipe, {"optimizer.lr": phase.plan.lr, **dict.fromkeys(BATCH[1:])})

    def _news(self, kept: list[Difference]) -> list[str]:
        """Say which values the run keeps, unless an earlier launch has. Returns the keys of them all."""
        assert self.decision.origin
        said = self.decision.record.origin.kept if self.decision.record else []
        if news := [f"{d.key} {d.before} (now {d.after})" for d in kept if d.key not in said]:
            log.warning(
                "The run keeps the values that it began with, where a default or a bundled recipe now has others: %s.",
                "; ".join(news),
            )
        return [difference.key for difference in kept]

    def _plan_phase(self, index: int, previous: Phase | None) -> tuple[Phase, Ready]:
        decision, checkpoint, asked = self.decision, self.decision.checkpoint, self._asked[index]
        then = self._then[index] if index < len(self._then) else None
        saved, precision = (checkpoint.folder, self._precision(checkpoint)) if checkpoint else (None, None)
        recipe = as_resolved(asked, then) if then else asked
        setup = set_up(self.recipe, self.ranks, self.observer, saved, precision, recipe)
        log.info("%s%s", f"Phase {index + 1}. " if self.recipe.phases else "", setup.corpus.summary)
        text = text_of(setup.corpus)
        if decision.action not in (Action.START, Action.BRANCH):
            self.ranks.from_main(lambda: require_same_text(decision, index, asked, text, setup.tokenizer))
        if decision.action is Action.RESUME:
            assert then and checkpoint
            left = then.plan.steps - checkpoint.progress.step if index == self._current else 0
            return then.model_copy(update={"text": text}), self._tuned(index, setup, then.plan.batch_size, left)

        kept = self._kept_sizes(index, text)
        recipe = with_values(recipe, kept)
        batch_given = any(getattr(recipe.training, key) for key in BATCH_KEYS)
        recipe = with_defaults(recipe, setup.corpus.train, self.ranks.count)
        setup, place = replace(setup, recipe=recipe), partial(self._placed, index, previous, text)
        plan, pace, ready = self._sized(index, setup, place, batch_given)
        plan = with_warm_up(plan, setup, self._asked[self._current : index], checkpoint)
        if then and "training.steps" in kept:
            pace = then.pace
        flat = flatten(asked)
        if then and decision.action is not Action.BRANCH:
            flat = then.asked | {change.key: change.after for change in phase_differences(asked, then)}
        return Phase(asked=flat, resolved=flatten(resolved(recipe, plan)), plan=plan, pace=pace, text=text), ready

    def _kept_sizes(self, index: int, text: Text) -> dict[str, int | None]:
        """The batch size and the steps that the phase has had, if nothing that decides them has changed."""
        if index >= len(self._then):
            return {}
        then, checkpoint = self._then[index], self.decision.checkpoint
        changed = {change.key for change in phase_differences(self._asked[index], then)}
        same_text = self.decision.action is not Action.BRANCH or text.digest == then.text.digest
        same_batch = not changed & set(BATCH) and (same_text or not then.asked["training.batch_tokens"])
        is_over = checkpoint and checkpoint.progress.step == then.plan.steps and index + 1 < len(self._asked)
        kept: dict[str, int | None] = {}
        if same_batch:
            kept |= dict.fromkeys(BATCH) | {"training.batch_size": then.plan.batch_size}
        same_steps = same_batch and same_text and "training.batch_ramp" not in changed
        if not changed & set(LENGTH) and (is_over or same_steps):
            kept |= dict.fromkeys(LENGTH) | {"training.steps": then.plan.length}
        return kept

    def _sized(
        self, index: int, setup: Setup, place: Callable[[Plan], Plan], batch_given: bool
    ) -> tuple[Plan, Pace | None, Ready]:
        recipe, checkpoint = setup.recipe, self.decision.checkpoint if index == self._current else None
        assert recipe.training.batch_size
        if not (duration := recipe.training.duration):
            plan = plan_run(recipe, setup.corpus.train, place)
            left = plan.steps - (checkpoint.progress.step if checkpoint else plan.start)
            self._require_room(plan, checkpoint)
            return plan, None, self._tuned(index, setup, plan.batch_size, left if index == self._current else 0)
        ready = self._tuned(index, setup, recipe.training.batch_size, None)
        plan, pace = plan_duration(setup, ready.feed, ready.updater, batch_given)
        if checkpoint:
            progress = checkpoint.progress
            if (seconds := duration - progress.seconds + progress.seconds_before_phase) <= 0:
                raise MlmkitError(
                    f"training.duration counts from the start, and {checkpoint.folder} has had "
                    f"{duration - seconds:,.0f} s already; raise it"
                )
            placed = place(plan)
            plan = plan_of(resolved(recipe, plan), last_step(placed, pace, progress.step, seconds) - placed.start)
        return place(plan), pace, ready

    def _placed(self, index: int, previous: Phase | None, text: Text, plan: Plan) -> Plan:
        """Move a plan to its phase's first step, and to the checkpoint's place in the data."""
        plan = placed_after(previous, plan, text) if previous else plan
        checkpoint = self.decision.checkpoint
        if not checkpoint or index != self._current:
            return plan
        progress, then = checkpoint.progress, self._then[checkpoint.progress.phase]
        place, drawn = then.plan.sequences_before(progress.step), then.plan.drawn
        if self.decision.action is Action.BRANCH and not same_sequences(then.text, text):
            # Epochs count the new text alone, while tokens count all that the phase has had.
            place = drawn = next_epoch(place, text.summary["sequences"])
            had = progress.tokens - progress.tokens_before_phase if self._asked[index].training.tokens else 0
            drawn -= round(had * text.summary["sequences"] / text.tokens)
        plan = replace(plan, drawn=drawn, rewarm=then.plan.rewarm)
        return replace(plan, shift=place - plan.sequences_before(progress.step))

    def _require_room(self, plan: Plan, checkpoint: Checkpoint | None) -> None:
        if not checkpoint:
            return
        decision, step = self.decision, checkpoint.progress.step
        is_idle = plan.steps == step and decision.changes and self._current + 1 == len(self._asked)
        if decision.action is Action.BRANCH and (plan.steps < step or is_idle):
            what = f"phase {self._current + 1} of this branch" if self.recipe.phases else "this branch"
            raise MlmkitError(
                f"{checkpoint.folder} is at step {step:,}, and {what} would end at step {plan.steps:,}. "
                "Its length counts the steps before the checkpoint too, so raise it"
            )

    def _scheduled(self, phases: list[Phase]) -> list[Phase]:
        """Give the phases that are not over their learning rates."""
        optimizers = [
            (as_resolved(asked, self._then[index]) if index < len(self._then) else asked).optimizer
            for index, asked in enumerate(self._asked)
        ]
        plans = with_shared_schedules([phase.plan for phase in phases], optimizers)
        if self.decision.action is Action.EXTEND:
            rewarm = self._rewarm(plans)
            plans = [replace(plan, rewarm=rewarm or plan.rewarm) for plan in plans]
        return [p if i < self._current else p.with_plan(plans[i]) for i, p in enumerate(phases)]

    def _rewarm(self, plans: list[Plan]) -> Rewarm | None:
        """Check that a longer run is longer, and let its learning rate climb back if it had fallen."""
        decision, checkpoint = self.decision, self.decision.checkpoint
        assert decision.record and checkpoint
        before, end, step = decision.record.origin.steps, plans[-1].steps, checkpoint.progress.step
        is_timed = self._asked[-1].training.duration
        if not is_timed and (end < self._then[-1].plan.steps or (end <= before and decision.record.results)):
            raise MlmkitError(
                f"{decision.folder.path} holds a run of {before:,} steps, which can grow but not shrink, and this "
                f"recipe has {end:,}. Raise its length, or {start_again(decision.folder, decision.record)}"
            )
        then = self._then[self._current].plan
        upcoming = next((plan for plan in plans if plan.steps > step), None)
        if not upcoming or step <= then.decay_start or upcoming.learning_rate(step + 1) <= then.learning_rate(step):
            return None
        left = end - step
        steps = min(max(upcoming.warmup, _LEAST_REWARM_SHARE * left), _MOST_REWARM_SHARE * left)
        return Rewarm(step, math.ceil(steps), then.learning_rate(step))

    def _origin(self, phases: list[Phase]) -> Origin:
        decision, recipe, then = self.decision, self.recipe, self.decision.origin
        step = decision.checkpoint.progress.step if decision.checkpoint else 0
        changes = [Change(step=step, key=c.name, before=c.before, after=c.after) for c in decision.changes]
        if then is None or decision.action is Action.BRANCH:
            # The phases before a branch are its parent's, but its later launches are held against its own recipe.
            history = zip(phases[: self._current], self._asked, strict=False)
            phases = [*(p.model_copy(update={"asked": flatten(r)}) for p, r in history), *phases[self._current :]]
            earlier = then or (decision.record.origin if decision.record else None)
            return Origin(
                asked=flatten(recipe),
                given=sorted(given_keys(recipe)),
                base=base_name(recipe),
                inputs=decision.inputs,
                kept=self._kept,
                sized=self._sized_keys,
                phases=phases,
                changes=[*(earlier.changes if earlier else ()), *changes],
            )
        for index, phase in enumerate(phases[: self._current]):
            changed = {change.key: change.after for change in phase_differences(self._asked[index], phase)}
            phases[index] = phase.model_copy(update={"asked": phase.asked | changed})
        now, given = flatten(recipe), given_keys(recipe)
        keys = {key for change in decision.changes for key in (change.key, "phases") if key in given}
        update: dict[str, object] = {
            "asked": then.asked | {key: now[key] for key in keys},
            "kept": self._kept,
            "phases": phases,
        }
        update |= {"given": None if then.given is None else sorted({*then.given, *keys})}
        return then.model_copy(update=update | {"changes": [*then.changes, *changes]})

    def _tuned(self, index: int, setup: Setup, batch_size: int, steps: int | None) -> Ready:
        feed, _ = tune_for_steps(setup, batch_size, steps)
        updater = Updater(setup.lm, setup.recipe.optimizer, self.ranks, setup.recipe.seed, setup.sharding)
        return Ready(index, setup, feed, updater)

    def _precision(self, checkpoint: Checkpoint) -> str | None:
        """The precision that the run has had. One that did not record it took fp32 on a CPU unless told otherwise."""
        asked = checkpoint.origin.asked["training.precision"]
        on_cpu = "fp32" if self.ranks.device.type == "cpu" else None
        return checkpoint.progress.precision or (on_cpu if asked == "auto" else asked)
