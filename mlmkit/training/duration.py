"""A run of a given duration: planned from a short time trial, and corrected by the clock as it goes."""

import logging
import math
import time
from dataclasses import dataclass, field

from mlmkit.recipe import Recipe
from mlmkit.training.feed import Feed
from mlmkit.training.pace import Pace, time_trial
from mlmkit.training.plan import DEFAULT_UPDATES, Plan, editable, ending_at, fewest_steps, shortest_plan
from mlmkit.training.setup import Setup
from mlmkit.training.update import Updater

log = logging.getLogger(__name__)

_TRIAL_SHARE = 0.02
_MOST_TRIAL_SECONDS = 20
# With this many, rounding to whole updates misses the duration by at most 2.5%, and by at most 4.2%.
_ENOUGH_UPDATES, _LEAST_UPDATES = 20, 12
_CHECKS = 50
_LEAST_SECONDS_BETWEEN_CHECKS = 2
_TOLERANCE = 0.015


def plan_duration(setup: Setup, feed: Feed, updater: Updater, batch_given: bool) -> tuple[Plan, Pace]:
    """The plan for a recipe `with_defaults` that has a duration. A batch too large for the time is lowered.

    A default batch, unlike a given one, is sized as it is for any other length.
    """
    recipe = editable(setup.recipe)
    duration, batch_size = recipe.training.duration, recipe.training.batch_size
    assert duration and batch_size
    budget = min(_MOST_TRIAL_SECONDS, _TRIAL_SHARE * duration)
    log.info("Timing a few updates, to see how many fit the duration. This takes under a minute.")
    pace, _ = time_trial(setup, feed, updater, batch_size, budget)
    updates = _ENOUGH_UPDATES if batch_given else DEFAULT_UPDATES
    # Where the optimizer would then take most of the time, fewer updates will do.
    room = max(duration / updates, min(2 * pace.step_seconds, duration / _LEAST_UPDATES)) - pace.step_seconds
    fitting = min(batch_size, max(1, math.floor(room / pace.sequence_seconds)))
    if batch_given and fitting < batch_size:
        log.warning(
            "An update of %s sequences takes about %.3g s here, too long for this duration, so updates have %s. "
            "To keep the batch, give a longer training.duration, or training.steps.",
            *(f"{batch_size:,}", pace.update_seconds(batch_size), f"{fitting:,}"),
        )
    recipe.training.batch_size = fitting
    return _nearest_plan(recipe, pace, duration), pace


def _nearest_plan(recipe: Recipe, pace: Pace, seconds: float) -> Plan:
    def reaches(plan: Plan) -> bool:
        return pace.seconds(plan, plan.steps) + pace.update_seconds(plan.batch_size) / 2 >= seconds

    return shortest_plan(recipe, reaches)


def last_step(plan: Plan, pace: Pace, step: int, seconds: float) -> int:
    """The step, after `step`, that ends nearest to that many more `seconds`."""
    end = pace.seconds(plan, step) + seconds - pace.update_seconds(plan.batch_size) / 2
    return fewest_steps(lambda steps: pace.seconds(plan, steps) >= end, least=step + 1)


@dataclass
class Deadline:
    """Moves the last step of a run that is going faster or slower than its trial did."""

    recipe: Recipe
    duration: float
    pace: Pace
    first_step: int
    first_seconds: float
    """The steps and the training time of earlier launches, which may have had other hardware.

    Here and below, seconds count from the start of the phase.
    """

    _checked_at: float = field(default_factory=time.monotonic, init=False)

    def is_due(self) -> bool:
        return time.monotonic() - self._checked_at > max(_LEAST_SECONDS_BETWEEN_CHECKS, self.duration / _CHECKS)

    def corrected(self, plan: Plan, step: int, seconds: float) -> Plan:
        """`plan`, or one that ends on time, given that `step` updates have taken `seconds`."""
        self._checked_at = time.monotonic()
        if step == self.first_step:
            return plan
        expected = self.pace.seconds(plan, step)
        slowdown = (seconds - self.first_seconds) / (expected - self.pace.seconds(plan, self.first_step))
        end = seconds + slowdown * (self.pace.seconds(plan, plan.steps) - expected)
        if abs(end - self.duration) <= _TOLERANCE * self.duration:
            return plan
        steps = last_step(plan, self.pace, step, (self.duration - seconds) / slowdown)
        return ending_at(plan, self.recipe.optimizer, steps)
