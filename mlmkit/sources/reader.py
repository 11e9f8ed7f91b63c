"""A source as one stream of documents."""

from collections.abc import Iterator
from pathlib import Path

from mlmkit.recipe.schema import Source
from mlmkit.sources.arrow import read_arrow
from mlmkit.sources.delimited import read_delimited
from mlmkit.sources.documents import Document, Record, file_documents
from mlmkit.sources.files import PYTHON_DOCS, file_format, list_files
from mlmkit.sources.hub import dataset_name, read_dataset
from mlmkit.sources.json_files import read_json, read_json_lines
from mlmkit.sources.text import read_python_docs, read_text
from mlmkit.sources.word_refs import with_word_refs

_READERS = {
    "text": read_text,
    "jsonl": read_json_lines,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": read_arrow,
    "arrow": read_arrow,
}


def source_name(source: Source) -> str:
    return source.path or dataset_name(source)


def read_documents(source: Source) -> Iterator[Document]:
    """The source's documents, in order. One of over about 65,000 characters comes in pieces.

    >>> [document.text for document in read_documents(Source(path="two-paragraphs.txt"))]
    ['The first.', 'The second.']
    """
    return (document for document in read_all(source) if document.text)


def read_all(source: Source) -> Iterator[Document]:
    """Like `read_documents`, with an empty document for each row that has no text."""
    documents = (document for records in _files(source) for document in file_documents(records))
    return with_word_refs(documents, Path(source.word_refs).expanduser()) if source.word_refs else documents


def _files(source: Source) -> Iterator[Iterator[Record]]:
    if source.dataset is not None:
        yield read_dataset(source)
    elif source.path == PYTHON_DOCS:
        yield read_python_docs()
    for path in list_files(source).files:
        yield _READERS[file_format(path)](path, source)
