"""A bounded sample of a corpus, to train a tokenizer on, and a guess at its size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlmkit.recipe.data import Source
from mlmkit.sources.files import list_files
from mlmkit.sources.formats import file_format
from mlmkit.sources.hub import is_iterable
from mlmkit.sources.reader import read_documents
from mlmkit.sources.streams import COMPRESSIONS

_PACKED = ("parquet", "arrow")
_PACKING = 3  # about how much smaller such files and compressed ones are than their text
_CHARACTERS_A_TOKEN = 4  # `max_tokens` has to mean something before there is a tokenizer

Keyed = tuple[str, str]


def sample_texts(sources: Sequence[Source], max_characters: int) -> Iterator[str]:
    """The texts of `sample_documents`."""
    return (text for _, text in sample_documents(sources, max_characters))


def sample_documents(sources: Sequence[Source], max_characters: int) -> Iterator[Keyed]:
    """All the text if it fits in `max_characters`, or else documents at even intervals through each source.

    Each text comes with a key, which the pieces of a long document share, as do the rows of a `group_by` group.
    Unless the files' sizes show that it fits, the sources are read through once beforehand to measure them:
    a reservoir would hold the whole sample in memory. Only an `IterableDataset`, which is read once, needs one.
    """
    if sum(map(_most_characters, sources)) <= max_characters:
        for number, source in enumerate(sources):
            yield from _texts(source, number)
        return
    measured = [_measure(source, number, max_characters) for number, source in enumerate(sources)]
    total = max(sum(size for size, _ in measured), max_characters)
    for size, texts in measured:
        budget, seen, taken = size * max_characters // total, 0, 0
        available = _size(texts) if isinstance(texts, list) else size
        for key, text in texts:
            if taken * available <= seen * budget and taken < budget:
                yield key, text[: budget - taken]
                taken += len(text)
            seen += len(text)


def _size(texts: Iterable[Keyed]) -> int:
    return sum(len(text) for _, text in texts)


def _measure(source: Source, place: int, max_characters: int) -> tuple[int, Iterable[Keyed]]:
    """A source's size in characters, and the texts to choose from."""
    if not is_iterable(source):
        return _size(_texts(source, place)), _texts(source, place)
    kept, size, held, interval = [], 0, 0, 1
    for number, (key, text) in enumerate(_texts(source, place)):
        size += len(text)
        if number % interval == 0:
            kept.append((key, text))
            if (held := held + len(text)) > 2 * max_characters:
                kept, interval = kept[::2], 2 * interval
                held = _size(kept)
    return size, kept


def guess_tokens(source: Source) -> float:
    """From the sizes of its files, without reading them. Infinite for a data set that has no `max_tokens`."""
    sizes = [path.stat().st_size * (_PACKING if _is_packed(path, source) else 1) for path in list_files(source).files]
    return min(sum(sizes) / _CHARACTERS_A_TOKEN or math.inf, source.max_tokens or math.inf)


def _most_characters(source: Source) -> float:
    files = list_files(source).files
    if not files or any(_is_packed(path, source) for path in files):
        return math.inf
    return sum(path.stat().st_size for path in files)


def _is_packed(path: Path, source: Source) -> bool:
    return path.suffix.lower() in COMPRESSIONS or file_format(path, source) in _PACKED


def _texts(source: Source, place: int) -> Iterator[Keyed]:
    """`place` is the source's among the others, which keeps their keys apart."""
    characters = number = 0
    for document in read_documents(source):
        number += not document.before
        yield f"{place} {number}" if source.group_by is None else f"group {document.key}", document.text
        characters += len(document.text)
        if source.max_tokens and characters >= source.max_tokens * _CHARACTERS_A_TOKEN:
            return
