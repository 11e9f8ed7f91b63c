"""The length, batch sizes and learning rates of a run, as functions of the step."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from mlmkit.corpus import Sequences
from mlmkit.recipe import Recipe
from mlmkit.recipe.schema import SCHEDULE_KEYS, Optimizer, Training

# The default batch is small enough for this many updates.
DEFAULT_UPDATES = 100
_RAMP_START = 1 / 8
_MOST_STEPS = 2**40
_SCHEDULE = set(SCHEDULE_KEYS)
# New weights have far to go, and while they train alone a high rate harms nothing that the model knows.
_NEW_WEIGHTS_FACTOR, _NEW_WEIGHTS_MOST_LR = 20, 1e-3


@dataclass(frozen=True)
class Rewarm:
    """A climb back to the schedule, for a run that was made longer after its learning rate had fallen."""

    start: int
    steps: int
    lr: float
    """That of step `start`."""


@dataclass(frozen=True)
class Plan:
    """One phase: the steps after `start`, up to `steps`. Steps are numbered through the whole run."""

    steps: int
    batch_size: int
    ramp: int
    warmup: int
    """The schedule's first steps, over which the learning rate rises."""
    decay: int
    """The schedule's last steps, over which it falls."""
    schedule: str
    lr: float
    start: int = 0
    lead: int = 0
    """The steps of earlier phases that share this schedule."""
    tail: int = 0
    """The same for later phases."""
    drawn: int = 0
    """The place in the order of the data from which the phase's epochs count."""
    shift: int = 0
    """Keeps that place continuous in a branch that has another batch size or corpus."""
    rewarm: Rewarm | None = None
    warming_after: int = 0
    warming_steps: int = 0
    """New weights train alone for this many of the phase's steps, after the first `warming_after`."""

    @property
    def warming(self) -> range:
        """The numbers of the steps that train only new weights."""
        first = self.start + self.warming_after + 1
        return range(first, first + self.warming_steps)

    @property
    def length(self) -> int:
        return self.steps - self.start

    @property
    def decay_start(self) -> int:
        """The last step before the decay."""
        return self.steps + self.tail - self.decay

    def sequences_before(self, step: int) -> int:
        """The place in the order of the data after update number `step`."""
        first, taken = max(1, round(self.batch_size * _RAMP_START)), step - self.start
        ramped = min(taken, self.ramp)
        # The area under a line from `first` to `batch_size`, then under a constant.
        growth = (self.batch_size - first) * ramped * (ramped - 1) // (2 * self.ramp) if ramped else 0
        return self.drawn + self.shift + first * ramped + growth + self.batch_size * (taken - ramped)

    def sequences_taken(self, step: int) -> int:
        """How many sequences the phase has had by then."""
        return self.sequences_before(step) - self.drawn

    def share_done(self, step: int) -> float:
        """0 at the phase's first update, and 1 at its last."""
        return (step - self.start - 1) / max(1, self.length - 1)

    def learning_rate(self, step: int) -> float:
        """That of update number `step`, from 1. Neither the first nor the last is wasted on a rate of 0."""
        if step in (warming := self.warming):
            return max(self.lr, min(_NEW_WEIGHTS_FACTOR * self.lr, _NEW_WEIGHTS_MOST_LR))
        if (taken := step - self.start + self.lead) <= self.warmup:
            lr = self.lr * taken / self.warmup
        else:
            lr = self.lr * _SHAPES[self.schedule](max(0, step - 1 - self.decay_start) / max(1, self.decay))
        if (rewarm := self.rewarm) and 0 < step - rewarm.start <= rewarm.steps:
            lr = min(lr, rewarm.lr + (lr - rewarm.lr) * (step - rewarm.start) / (rewarm.steps + 1))
        if warming and 0 < (since := step - warming[-1]) <= self.warmup:  # The other weights still need theirs.
            lr = min(lr, self.lr * since / self.warmup)
        return lr


_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "wsd": lambda done: 1 - math.sqrt(done),
    "constant": lambda done: 1.0,
}


def editable(recipe: Recipe) -> Recipe:
    """A copy whose `training` and `optimizer` can be changed. A deep one would copy the data sets in it too."""
    return recipe.model_copy(update={name: getattr(recipe, name).model_copy() for name in ("training", "optimizer")})


def with_defaults(recipe: Recipe, data: Sequences, ranks: int) -> Recipe:
    """The recipe with a rate, a length, and a batch size in sequences."""
    recipe = editable(recipe)
    training, continued = recipe.training, bool(recipe.model.pretrained)
    if recipe.optimizer.lr is None:
        recipe.optimizer.lr = 5e-5 if continued else 5e-4
    if not (training.epochs or training.steps or training.tokens or training.duration):
        training.epochs = 3
    if training.batch_tokens:
        training.batch_size = max(1, round(training.batch_tokens * len(data) / data.tokens))
    elif training.batch_size_per_rank:
        training.batch_size = training.batch_size_per_rank * ranks
    elif not training.batch_size:
        sequences = _sequences_asked(training, data) or 3 * len(data)
        training.batch_size = max(1, min(32 if continued else 256, len(data), sequences // DEFAULT_UPDATES))
    training.batch_tokens = training.batch_size_per_rank = None
    return recipe


def plan_run(recipe: Recipe, data: Sequences, place: Callable[[Plan], Plan] = lambda plan: plan) -> Plan:
    """The shortest plan of the steps, epochs or tokens that a recipe `with_defaults` asks for.

    `place` moves a plan from the start of a run to where its steps and its data really begin.
    """
    training = recipe.training
    if training.steps:
        return place(plan_of(recipe, training.steps))
    wanted = _sequences_asked(training, data)

    def is_enough(plan: Plan) -> bool:
        plan = place(plan)
        return plan.sequences_taken(plan.steps) >= wanted

    return place(shortest_plan(recipe, is_enough))


def shortest_plan(recipe: Recipe, is_enough: Callable[[Plan], bool]) -> Plan:
    return plan_of(recipe, fewest_steps(lambda steps: is_enough(plan_of(recipe, steps))))


def fewest_steps(is_enough: Callable[[int], bool], least: int = 1) -> int:
    return bisect.bisect_left(range(_MOST_STEPS), True, lo=least, key=is_enough)


def plan_of(recipe: Recipe, steps: int) -> Plan:
    """The plan of a run with one phase."""
    optimizer, training = recipe.optimizer, recipe.training
    assert optimizer.lr is not None and training.batch_size
    ramp, warmup = in_steps(training.batch_ramp, steps), in_steps(optimizer.warmup, steps)
    return ending_at(
        Plan(steps, training.batch_size, ramp, warmup, 0, optimizer.schedule, optimizer.lr), optimizer, steps
    )


def ending_at(plan: Plan, optimizer: Optimizer, steps: int) -> Plan:
    """The plan with another last step, and the decay that goes with it."""
    span = plan.lead + steps - plan.start + plan.tail
    decay = in_steps(optimizer.decay, span) if optimizer.schedule == "wsd" else span
    return replace(plan, steps=steps, decay=max(0, min(span - plan.warmup, decay)))


def following(previous: Plan, plan: Plan, sequences: int, same_sequences: bool) -> Plan:
    """`plan`, moved to begin where `previous` ends. Its corpus has that many `sequences`."""
    drawn = previous.sequences_before(previous.steps)
    drawn = drawn if same_sequences else next_epoch(drawn, sequences)
    plan = replace(plan, start=previous.steps, steps=previous.steps + plan.length, drawn=drawn)
    return replace(plan, lead=previous.lead + previous.length, decay=previous.decay) if plan.lead else plan


def next_epoch(place: int, sequences: int) -> int:
    """Where to start on a new corpus, so that one epoch of it takes each sequence once."""
    return place + -place % sequences


def with_shared_schedules(plans: Sequence[Plan], optimizers: Sequence[Optimizer]) -> list[Plan]:
    """The plans of a run's phases, where neighbours with the same schedule settings go through one schedule."""
    shared = []
    for _, group in groupby(zip(plans, optimizers, strict=True), lambda pair: pair[1].model_dump(include=_SCHEDULE)):
        members = list(group)
        start, end = members[0][0].start, members[-1][0].steps
        for plan, optimizer in members:
            warmup = in_steps(optimizer.warmup, end - start)
            plan = replace(plan, warmup=warmup, lead=plan.start - start, tail=end - plan.steps)
            shared.append(ending_at(plan, optimizer, plan.steps))
    return shared


def resolved(recipe: Recipe, plan: Plan) -> Recipe:
    """The recipe with nothing left that depends on the clock or on the launch."""
    recipe = editable(recipe)
    training = recipe.training
    training.epochs = training.tokens = training.duration = None
    training.batch_size = plan.batch_size
    training.steps, training.batch_ramp, recipe.optimizer.warmup = plan.length, plan.ramp, plan.warmup
    return recipe


def _sequences_asked(training: Training, data: Sequences) -> int:
    epochs = training.tokens / data.tokens if training.tokens else training.epochs or 0
    return math.ceil(epochs * len(data))


def in_steps(value: float, steps: int) -> int:
    """A value that is a share of `steps` if below 1, and otherwise a number of steps."""
    return round(value * steps if value < 1 else value)
