"""Word boundaries given in a file, as `run_mlm_wwm.py` takes them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlmkit.errors import MlmkitError
from mlmkit.sources.documents import PIECE, Document, WordRefs
from mlmkit.sources.streams import read_lines


def with_word_refs(documents: Iterable[Document], path: Path) -> Iterator[Document]:
    """Pair each document that has text with the next list in the file."""
    lists, count = _read(path), 0
    for document in documents:
        if not document.text:
            yield document
            continue
        count += 1
        refs = next(lists, None)
        if refs is None:
            raise MlmkitError(f"{path} has no list for document {count}; it needs one for each non-empty line")
        if document.after:
            raise MlmkitError(f"{refs.place}: its document is over {PIECE:,} characters long; split the line")
        yield document._replace(word_refs=refs)
    if extra := next(lists, None):
        raise MlmkitError(f"{extra.place}: a list too many for {count} documents; make the file from this text")


def _read(path: Path) -> Iterator[WordRefs]:
    for number, line in enumerate(read_lines(path, "utf-8"), 1):
        if not line.strip():
            continue
        try:
            positions = json.loads(line)
        except json.JSONDecodeError:
            positions = None
        if not isinstance(positions, list) or any(type(position) is not int for position in positions):
            raise MlmkitError(f"{path}, line {number}: not a list of token positions; write one such as [2, 3]")
        yield WordRefs(positions, f"{path}, line {number}")
