"""Files and data sets, read as a stream of documents."""

from mlmkit.sources.documents import CONTEXT, Document
from mlmkit.sources.files import list_files
from mlmkit.sources.identity import fingerprint
from mlmkit.sources.reader import Part, read_documents, source_name, split_source
from mlmkit.sources.sample import sample_texts

__all__ = [
    "CONTEXT",
    "Document",
    "Part",
    "fingerprint",
    "list_files",
    "read_documents",
    "sample_texts",
    "source_name",
    "split_source",
]
