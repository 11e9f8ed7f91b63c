"""Files and data sets, read as a stream of documents."""

from mlmkit.sources.documents import CONTEXT, Document, Row, Unparsed, parsed
from mlmkit.sources.files import Listing, list_files
from mlmkit.sources.identity import fingerprint
from mlmkit.sources.names import public_names, source_name
from mlmkit.sources.reader import Part, read_documents
from mlmkit.sources.sample import guess_tokens, sample_documents, sample_texts
from mlmkit.sources.table import read_table

__all__ = [
    "CONTEXT",
    "Document",
    "Listing",
    "Part",
    "Row",
    "Unparsed",
    "fingerprint",
    "guess_tokens",
    "list_files",
    "parsed",
    "public_names",
    "read_documents",
    "read_table",
    "sample_documents",
    "sample_texts",
    "source_name",
]
