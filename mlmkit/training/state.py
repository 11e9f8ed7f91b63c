"""What a run stores about itself besides tensors."""

from pathlib import Path
from typing import Any, Self

import pydantic

from mlmkit.errors import MlmkitError
from mlmkit.training.plan import Plan
from mlmkit.version import VERSION

RUN_FORMAT = 1

# Written as null, a loss that overflowed in evaluation would make the file unreadable.
_KEEP_NAN = pydantic.ConfigDict(ser_json_inf_nan="constants")


class Origin(pydantic.BaseModel):
    """What decides the run, fixed at its first launch."""

    asked: dict[str, Any]
    """The recipe as given, by dotted key."""
    resolved: dict[str, Any]
    """The same with its defaults and its clock- and launch-dependent values filled in."""
    plan: Plan
    corpus_digest: str
    corpus_tokens: int
    release: str = "0.1.0"
    """The mlmkit that began the run. Only the first did not record itself."""

    @property
    def replaceable(self) -> bool:
        """Whether a difference from this run is surely the user's doing: recipes and defaults change with releases."""
        return self.release == VERSION


class Progress(pydantic.BaseModel):
    """How far the run has come."""

    model_config = _KEEP_NAN

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss: float | None = None
    """On the last line of metrics."""
    unlogged_loss: float = 0.0
    unlogged_targets: int = 0
    initial_eval_loss: float | None = None
    evaluation: dict[str, float] = {}
    best_step: int | None = None
    best_evaluation: dict[str, float] = {}
    evaluations_since_best: int = 0
    loss_scaler: dict[str, float | int] = {}


class _Version(pydantic.BaseModel):
    format: int


class Stored(pydantic.BaseModel):
    """A JSON file with a format version."""

    model_config = _KEEP_NAN

    format: int = RUN_FORMAT
    origin: Origin

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `MlmkitError` for a later format, and `pydantic.ValidationError` for a damaged file."""
        text = path.read_bytes()
        if (version := _Version.model_validate_json(text).format) > RUN_FORMAT:
            raise MlmkitError(f"{path} has format {version}, which needs a newer mlmkit")
        return cls.model_validate_json(text)
