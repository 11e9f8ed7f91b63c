"""Dividing the scripts that are written without spaces."""

from collections.abc import Callable, Iterable

import numpy as np
from icu4py.breakers import WordBreaker

from mlmkit.errors import MlmkitError
from mlmkit.words.rows import Ints

Segmenter = Callable[[str], Iterable[str]]
"""Takes a run of letters and gives its words, as `jieba.cut` does."""


def word_ends(runs: str, segmenter: Segmenter | None) -> Ints:
    """The offsets at which words end in `runs`, which has a line break before each run."""
    # ICU takes all the runs at once, since making a breaker costs more than dividing a run.
    words = WordBreaker(runs, "und") if segmenter is None else _run_by_run(runs, segmenter)
    return np.fromiter(map(len, words), np.int64).cumsum()


def _run_by_run(runs: str, segmenter: Segmenter) -> Iterable[str]:
    for run in runs.split("\n")[1:]:
        words = list(segmenter(run))
        if not all(isinstance(word, str) for word in words) or "".join(words) != run:
            raise MlmkitError(
                f"the segmenter must return strings that join up to its input, but for {run[:40]!r} "
                f"it gave {words[:10]!r}"
            )
        yield "\n"
        yield from words
