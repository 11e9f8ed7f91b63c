"""Files and data sets, read as a stream of documents."""

from mlmkit.sources.documents import CONTEXT, Document
from mlmkit.sources.files import list_files
from mlmkit.sources.identity import fingerprint
from mlmkit.sources.reader import read_all, read_documents, source_name
from mlmkit.sources.sample import sample_texts

__all__ = [
    "CONTEXT",
    "Document",
    "fingerprint",
    "list_files",
    "read_all",
    "read_documents",
    "sample_texts",
    "source_name",
]
