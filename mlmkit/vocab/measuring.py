"""How well a tokenizer suits a corpus."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mlmkit.errors import MlmkitError
from mlmkit.vocab.checks.usage import word_faults
from mlmkit.vocab.draft import Draft
from mlmkit.vocab.encoder import TextEncoder
from mlmkit.words import WordBoundaryDetector

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Run = tuple[int, ...]
_SHOWN = 15


@dataclass(frozen=True)
class SplitWord:
    word: str
    pieces: list[str]
    count: int


@dataclass(frozen=True)
class CorpusReport:
    characters: int
    tokens: int
    unknown_rate: float
    """The share of tokens that are the unknown token."""
    characters_lost: int
    """Characters, other than white space, that vanish or become the unknown token."""
    most_lost: dict[str, int]
    tokens_per_word: float | None
    """None if the tokenizer's words cannot be told apart."""
    most_split: list[SplitWord]
    """The words that cost the most extra tokens over the whole corpus."""


def measure_corpus(
    tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str], shipped: Draft | None = None
) -> CorpusReport:
    """Measure in one pass. If `tokenizer` is a mended copy, `shipped` is the one whose losses to count."""
    encoder = TextEncoder(shipped or tokenizer)
    detector = None if any(word_faults(tokenizer)) else WordBoundaryDetector(tokenizer)
    characters: Counter[str] = Counter()
    split: Counter[Run] = Counter()
    tokens = unknown = words = 0
    for batch in batches(texts):
        ids, bounds = encoder.encode(batch)
        characters.update("".join(batch))
        tokens += len(ids)
        unknown += int(np.count_nonzero(ids == tokenizer.unk_token_id))
        if detector:
            starts = detector.word_starts(ids, bounds)
            words += int(np.count_nonzero(starts))
            split.update(long_runs(ids, starts, bounds))
    if not characters:
        raise MlmkitError("the corpus holds no text")
    lost = Counter({letter: characters[letter] for letter in _lost(tokenizer, encoder, characters)})
    most_split = [
        SplitWord(tokenizer.decode(run).strip(), tokenizer.convert_ids_to_tokens(list(run)), split[run])
        for run in by_saving(split)[:_SHOWN]
    ]
    return CorpusReport(
        characters=characters.total(),
        tokens=tokens,
        unknown_rate=unknown / max(tokens, 1),
        characters_lost=lost.total(),
        most_lost=dict(lost.most_common(_SHOWN)),
        tokens_per_word=tokens / words if words else None,
        most_split=most_split,
    )


def batches(texts: Iterable[str], size: int = 512) -> Iterator[list[str]]:
    remaining = iter(texts)
    while batch := list(islice(remaining, size)):
        yield batch


def long_runs(ids: NDArray[np.int32], starts: NDArray[np.bool_], bounds: NDArray[np.int64]) -> Iterator[Run]:
    """The runs of two or more ids between one start, or one text's bound, and the next."""
    cuts = np.union1d(np.flatnonzero(starts), bounds)
    long = np.flatnonzero(np.diff(cuts) > 1)
    flat = ids.tolist()
    return (
        tuple(flat[begin:end])
        for begin, end in zip(cuts[long].tolist(), cuts[long + 1].tolist(), strict=True)
    )


def by_saving(runs: Counter[Run]) -> list[Run]:
    """The runs, first those that would save the most tokens by becoming one."""
    return sorted(runs, key=lambda run: (-runs[run] * (len(run) - 1), run))


def _lost(
    tokenizer: "PreTrainedTokenizerBase", encoder: TextEncoder, letters: Iterable[str]
) -> Iterator[str]:
    visible = [letter for letter in letters if not letter.isspace()]
    ids, bounds = encoder.encode(visible)
    for letter, row in zip(visible, np.split(ids, bounds[1:-1]), strict=False):
        back = tokenizer.decode(row.tolist())
        # A character that loses only some of its bytes comes back as U+FFFD.
        if (
            tokenizer.unk_token_id in row.tolist()
            or not back.strip()
            or ("\ufffd" in back and back != letter)
        ):
            yield letter
