"""Rows laid end to end: one flat array of values, and `bounds`, the n_rows + 1 offsets into it."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlmkit.errors import MlmkitError

Ints = NDArray[np.integer]
Bools = NDArray[np.bool_]


def offsets(lengths: Ints | Bools | Sequence[int]) -> Ints:
    """The bounds of rows with these lengths."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return bounds.cumsum()


def ranges(begins: Ints, lengths: Ints) -> Ints:
    """`arange(begin, begin + length)` for each pair, laid end to end."""
    bounds = offsets(lengths)
    return (begins - bounds[:-1]).repeat(lengths) + np.arange(bounds[-1])


def flatten(rows: Sequence[Any], name: str) -> tuple[Ints, Ints]:
    """The values and bounds of lists, arrays or tensors. `name` is what an error calls them."""
    try:
        packed = [_packed(row) for row in rows]
    except (TypeError, struct.error):
        raise MlmkitError(f"each row of {name} must be a flat list, array or tensor of integers") from None
    return np.frombuffer(bytearray().join(packed), np.int64), offsets([len(row) for row in rows])


def _packed(row: Any) -> bytes:
    if isinstance(row, list | tuple):
        # Reading lists is much of the collator's time, and struct does it faster than NumPy.
        return struct.Struct(f"{len(row)}q").pack(*row)
    values = np.asarray(row.cpu() if hasattr(row, "cpu") else row)
    if values.ndim != 1:
        raise TypeError
    return values.astype(np.int64, casting="same_kind" if len(values) else "unsafe").tobytes()


def row_starts(bounds: Ints) -> Bools:
    """True at the first value of each row."""
    first = np.zeros(bounds[-1] + 1, bool)
    first[bounds] = True
    return first[:-1]


def forced_starts(apart: Bools, bounds: Ints) -> Bools:
    """Where a word starts whatever the text: in a new row, at a token that stands apart, and after one."""
    starts = row_starts(bounds) | apart
    starts[1:] |= apart[:-1]
    return starts


def check_rows(ids: Ints, bounds: Ints, vocabulary_size: int) -> None:
    """Refuse bounds that do not cover the ids, and ids that the tokenizer does not have."""
    covered = ids.ndim == 1 and len(bounds) and bounds[0] == 0 and bounds[-1] == len(ids)
    if not covered or (bounds[1:] < bounds[:-1]).any():
        raise MlmkitError("ids must be flat, and bounds must rise from 0 to their number")
    if len(ids) and (ids.min() < 0 or ids.max() >= vocabulary_size):
        stray = ids[(ids < 0) | (ids >= vocabulary_size)][0]
        raise MlmkitError(
            f"token id {stray} is not among the tokenizer's (0 to {vocabulary_size - 1}); "
            "pass the tokenizer that made these ids, after adding any tokens to it"
        )
