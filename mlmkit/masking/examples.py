"""Reading a collator's examples into flat arrays, and padding flat arrays into a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlmkit.errors import MlmkitError
from mlmkit.words.rows import Bools, Ints, flatten


class Examples:
    """Dicts with `input_ids`, bare rows of ids, or one dict of columns."""

    def __init__(self, examples: Any) -> None:
        if isinstance(examples, Mapping):
            examples = [dict(zip(examples, row, strict=True)) for row in zip(*examples.values(), strict=True)]
        self.rows = [row if isinstance(row, Mapping) else {"input_ids": row} for row in examples]
        if not self.rows:
            raise MlmkitError("the collator was given no examples")
        self.fields = list(dict.fromkeys(field for row in self.rows for field in row))
        self.ids, self.bounds = flatten(self.column("input_ids"), "input_ids")
        self.lengths = self.bounds[1:] - self.bounds[:-1]

    def column(self, field: str) -> list[Any]:
        try:
            return [row[field] for row in self.rows]
        except KeyError:
            raise MlmkitError(
                f"every example needs {field}, but one has only "
                f"{next(list(row) for row in self.rows if field not in row)}"
            ) from None

    def by_token(self, field: str, column: list[Any] | None = None) -> Ints:
        """A field with one integer a token, laid out like `ids`."""
        values, bounds = flatten(self.column(field) if column is None else column, field)
        if (bounds != self.bounds).any():
            raise MlmkitError(f"{field} must have one value for each of an example's input_ids")
        return values

    def word_ids(self) -> Ints:
        """The user's own words. `None`, which a tokenizer's `word_ids()` gives to special tokens, is -1."""
        column = [
            [-1 if word is None else word for word in row] if isinstance(row, list | tuple) else row
            for row in self.column("word_ids")
        ]
        return self.by_token("word_ids", column)

    def chinese_ref(self) -> Ints:
        """The places in `ids` that continue a word. References beyond a truncated row are dropped."""
        positions, bounds = flatten(self.column("chinese_ref"), "chinese_ref")
        rows = np.arange(len(self.rows)).repeat(np.diff(bounds))
        return (self.bounds[rows] + positions)[(positions >= 0) & (positions < self.lengths[rows])]

    def stacked(self, field: str) -> np.ndarray:
        """A field that has the same shape in every example, such as `next_sentence_label`."""
        column = self.column(field)
        try:
            values = np.array(column)
            if values.dtype.kind in "biuf":
                return values
        except (ValueError, TypeError):
            pass
        raise MlmkitError(
            f"cannot batch the field {field!r}: it is not numbers of one shape; remove it from the examples"
        )


class Padding:
    """Lays rows of these lengths into a rectangle."""

    def __init__(self, lengths: Ints, side: str, multiple: int | None) -> None:
        width = int(lengths.max())
        width += -width % (multiple or 1)
        self.is_needed = int(lengths.min()) < width
        places = np.arange(width)[::-1] if side == "left" else np.arange(width)
        self._filled = places < lengths[:, None]

    def __call__(self, values: Ints | Bools, fill: int) -> Ints:
        padded = np.full(self._filled.shape, fill, np.int64)
        padded[self._filled] = values
        return padded
