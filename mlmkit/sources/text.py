"""Plain text, read in blocks so that no line or paragraph has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlmkit.errors import MlmkitError
from mlmkit.recipe.schema import DocumentUnit, Source
from mlmkit.sources.documents import Record
from mlmkit.sources.streams import BLOCK, open_text

_BETWEEN_DOCUMENTS = {"line": re.compile(r"\n"), "paragraph": re.compile(r"\n\s*\n"), "file": None}


def read_text(path: Path, source: Source) -> Iterator[Record]:
    if source.group_by is not None:
        raise MlmkitError(f"{path} is plain text, with no column to group by; set group_by on tables only")
    # A file of word references has one list for each line.
    unit = "line" if source.word_refs else source.document
    with open_text(path, source.encoding) as stream:
        yield from _split(iter(lambda: stream.read(BLOCK), ""), unit)


def read_python_docs() -> Iterator[Record]:
    """The language reference that ships with Python. Its topics overlap, so each paragraph comes once."""
    from pydoc_data.topics import topics

    text = "\n\n".join(topics[name] for name in sorted(topics))
    return map(
        Record, dict.fromkeys(paragraph.strip() for paragraph in text.split("\n\n") if paragraph.strip())
    )


def _split(blocks: Iterable[str], unit: DocumentUnit) -> Iterator[Record]:
    """Documents without the white space around them; one that spans blocks comes as several records."""
    between = _BETWEEN_DOCUMENTS[unit]
    held = ""
    for block in blocks:
        text = held + block.replace("\ufeff", "") if held else block.replace("\ufeff", "").lstrip()
        # Only the next block can tell whether the white space at the end of this one ends a document.
        content = text.rstrip()
        if not content:
            continue
        *finished, last = between.split(content) if between else [content]
        for number, part in enumerate(finished):
            if part := part.strip() if number else part.rstrip():
                yield Record(part)
        last = last.lstrip() if finished else last
        yield Record(last[:-1], unfinished=True)
        held = text[len(content) - 1 :]
    if held:
        yield Record(held.rstrip())
