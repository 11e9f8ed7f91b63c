"""What decides a run, as `run.json` and each checkpoint store it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pydantic

from mlmkit.errors import MlmkitError
from mlmkit.training.pace import Pace
from mlmkit.training.plan import Plan, following
from mlmkit.training.state import KEEP_NAN

RUN_FORMAT = 2

Flat = dict[str, Any]
"""A recipe's values by dotted key."""


class Text(pydantic.BaseModel):
    """The corpus of a phase."""

    digest: str
    tokens: int
    """In an epoch."""
    summary: dict[str, Any] = {}
    read_by: str
    """The version of mlmkit that made the digest. Another may read the same files differently."""


class Phase(pydantic.BaseModel):
    asked: Flat
    """The recipe as it was given, with this phase laid over it."""
    resolved: Flat
    """The same, with the values that depend on the corpus, the clock or the launch filled in."""
    plan: Plan
    pace: Pace | None = None
    """The time trial's, in a phase of a given duration."""
    text: Text

    def with_plan(self, plan: Plan) -> Self:
        fixed = {"training.steps": plan.length, "optimizer.warmup": plan.warmup}
        return self.model_copy(update={"plan": plan, "resolved": self.resolved | fixed})


class Change(pydantic.BaseModel):
    """A value that differs from `step` on."""

    step: int
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.before}, and is now {self.after}"


class Origin(pydantic.BaseModel):
    asked: Flat
    """The whole recipe."""
    given: list[str] | None = None
    """The keys that the user chose, and did not inherit. Format 1 did not record them."""
    base: str | None = None
    """The bundled recipe that the others came from."""
    kept: list[str] = []
    """The keys whose default or bundled value has changed since, as the user has been told."""
    sized: list[str] = []
    """The keys that `model.auto_size` filled in."""
    inputs: dict[str, str] = {}
    """By the key that names it, a hash of each local model, tokenizer or checkpoint that the run began with."""
    phases: list[Phase]
    changes: list[Change] = []

    @property
    def steps(self) -> int:
        return self.phases[-1].plan.steps

    def with_plan(self, index: int, plan: Plan) -> Self:
        """With another plan for one phase, and the later phases moved to follow it."""
        phases = [*self.phases[:index], self.phases[index].with_plan(plan)]
        for phase in self.phases[index + 1 :] if plan != self.phases[index].plan else ():
            phases.append(phase.with_plan(placed_after(phases[-1], phase.plan, phase.text)))
        return self.model_copy(update={"phases": [*phases, *self.phases[len(phases) :]]})


def placed_after(previous: Phase, plan: Plan, text: Text) -> Plan:
    moved = following(previous.plan, plan, text.summary["sequences"], same_sequences(previous.text, text))
    return replace(moved, shift=0)


def same_sequences(then: Text, now: Text) -> bool:
    """True if a place in the order of one corpus means as much in the other, as with another mix or other masks."""
    return then.summary.get("sequences") in (None, now.summary["sequences"])


class Stored(pydantic.BaseModel):
    """A JSON file with a format version."""

    model_config = KEEP_NAN

    format: int = RUN_FORMAT
    origin: Origin

    @classmethod
    def parse(cls, values: Any, path: Path) -> Self:
        """Raises `MlmkitError` for a later format, and `pydantic.ValidationError` for a damaged file."""
        if (version := _Version.model_validate(values).format) > RUN_FORMAT:
            raise MlmkitError(f"{path} has format {version}, which needs a newer mlmkit")
        if version == 1:
            values = values | {"origin": _Format1.model_validate(values).upgraded()}
        return cls.model_validate(values | {"format": RUN_FORMAT})


def read_json(path: Path) -> Any:
    """None if the file is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return None


class _Version(pydantic.BaseModel):
    format: int


class _Origin1(pydantic.BaseModel):
    asked: Flat
    resolved: Flat
    plan: Plan
    corpus_digest: str
    corpus_tokens: int
    release: str = "0.1.0"


class _Format1(pydantic.BaseModel):
    """What 0.1.0 and 0.2.0 wrote."""

    origin: _Origin1
    corpus: dict[str, Any] = {}

    def upgraded(self) -> Origin:
        old = self.origin
        # With a validation set, these releases held nothing out, whatever `data.holdout` said.
        holdout = {"data.holdout": 0.0} if old.asked.get("data.validation") else {}
        text = Text(digest=old.corpus_digest, tokens=old.corpus_tokens, summary=self.corpus, read_by=old.release)
        phase = Phase(asked=old.asked, resolved=old.resolved | holdout, plan=old.plan, text=text)
        return Origin(asked=old.asked | holdout, phases=[phase])
