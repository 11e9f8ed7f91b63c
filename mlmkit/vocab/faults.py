"""What a check finds."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from mlmkit.errors import MlmkitError

MendedBy = Literal["loading", "repair"] | None


@dataclass(frozen=True)
class Fault:
    kind: str
    """A stable name, for scripts."""
    problem: str
    effect: str
    cure: str
    """The change that mends it or, if `mended_by` is None, what the user can do."""
    mended_by: MendedBy
    """`loading`: the cure changes no valid encoding. `repair`: it does, so it has to be asked for."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.problem}, so {self.effect}"


def inseparable_words(problem: str) -> Fault:
    return Fault(
        "words-not-separable",
        problem,
        "whole words cannot be told apart",
        "train a new tokenizer with `mlmkit tokenizer train`, or mask with `masking.unit: token`",
        None,
    )


class UnreadableError(MlmkitError):
    """The files are there, but no tokenizer can be made of them."""


def listing(items: Collection[object], limit: int = 8) -> str:
    """The first few items, quoted so that spaces and control characters show."""
    shown = ", ".join(map(repr, islice(items, limit)))
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown
