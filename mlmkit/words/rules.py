"""From the text of each token to the tokens that start a word."""

from typing import NamedTuple

import numpy as np

from mlmkit.words.characters import LINE_BREAK, MARK, SPACE, continues, decode, word_openings
from mlmkit.words.rows import Bools, Ints, offsets, ranges, row_starts
from mlmkit.words.segmenters import Segmenter

# How many tokens on either side can see a hard one: a keycap changes what the digit before it is.
_REACH = 2


class MarkerRule:
    """A word starts where the tokenizer marks one."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._opens = np.array([piece.startswith(b" ") for piece in pieces])
        self._closes = np.array([piece.endswith(b" ") and not piece.isspace() for piece in pieces])

    def __call__(self, ids: Ints, bounds: Ints) -> Bools:
        starts = self._opens.take(ids)
        starts[1:] |= self._closes.take(ids[:-1])
        return starts


class _Outline(NamedTuple):
    """The kinds of character in each token."""

    first: Ints
    last: Ints
    highest: Ints

    @classmethod
    def of(cls, byte_kinds: Ints, begins: Ints, ends: Ints) -> "_Outline":
        return cls(byte_kinds[begins], byte_kinds[ends - 1], np.maximum.reduceat(byte_kinds, begins))


def _bound_by_whitespace(before: Ints, after: Ints) -> Bools:
    """Tokens of spaces go with what follows, and a run of line breaks is one word. Takes `highest` kinds."""
    return (before == SPACE) | ((before == LINE_BREAK) & (after == LINE_BREAK))


class WordRule:
    """A word starts at a token unless one word of the text touches both it and the token before.

    For most pairs of tokens that is a look-up by their outlines. Text is put together only around hard
    tokens: those with part of a character, a mark, half a flag, or a script written without spaces.
    """

    def __init__(self, pieces: list[bytes], segmenter: Segmenter | None, padded_ideographs: bool) -> None:
        self._segmenter = segmenter
        self._padded_ideographs = padded_ideographs
        # A space after each piece keeps parts of characters from meeting. One more id separates passages.
        pieces = [*pieces, b"\n"]
        self._separator = len(pieces) - 1
        self._bytes = np.frombuffer(b" ".join(pieces), np.uint8)
        self._lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        self._begins = offsets(self._lengths + 1)[:-1]
        _, kinds, widths = decode(self._bytes.tobytes())
        outline = _Outline.of(kinds.repeat(widths), self._begins, self._begins + self._lengths)
        self._hard = outline.highest >= MARK

        # Few outlines are distinct, so all their pairs fit in a small table.
        keys = np.ravel_multi_index(outline, [int(outline.highest.max()) + 1] * 3)
        _, examples, self._outline_of = np.unique(keys, return_index=True, return_inverse=True)
        first, last, highest = (kinds[examples] for kinds in outline)
        self._pair_starts = ~(
            continues(last[:, None], first) | _bound_by_whitespace(highest[:, None], highest)
        )

    def __call__(self, ids: Ints, bounds: Ints) -> Bools:
        outlines = self._outline_of.take(ids)
        starts = np.ones(len(ids), bool)
        starts[1:] = self._pair_starts.take(outlines[:-1] * len(self._pair_starts) + outlines[1:])

        near = self._hard.take(ids)
        if near.any():
            for _ in range(_REACH):
                near[1:] |= near[:-1].copy()
                near[:-1] |= near[1:].copy()
            fresh = row_starts(bounds)
            fresh[1:] |= ~near[:-1]
            places = np.flatnonzero(near)
            inner = ~fresh[places]
            starts[places[inner]] = self._read(ids[places], ~inner)[inner]
        return starts

    def _read(self, ids: Ints, fresh: Bools) -> Bools:
        """The word starts in passages laid end to end, each beginning where `fresh` is true."""
        places = np.arange(len(ids)) + fresh.cumsum()
        separated = np.full(places[-1] + 1, self._separator)
        separated[places] = ids
        lengths = self._lengths.take(separated)
        begins = offsets(lengths)[:-1]
        text = self._bytes.take(ranges(self._begins.take(separated), lengths))

        codes, kinds, widths = decode(text.tobytes())
        opens = np.zeros(len(text), bool)  # By byte, so never inside a character.
        opens[offsets(widths)[:-1]] = word_openings(codes, kinds, self._segmenter, self._padded_ideographs)
        highest = np.maximum.reduceat(kinds.repeat(widths), begins)
        return opens[begins[places]] & ~_bound_by_whitespace(highest[places - 1], highest[places])
