"""Opening a file as bytes or as text, with every failure turned into a message that names the place."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from mlmkit.errors import MlmkitError, first_line

BLOCK = 1 << 18
MAX_RECORD = 64 << 20


def _open_zstd(path: Path) -> BinaryIO:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, decompressed if its name says so."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, error) from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with every line ending as `\\n`."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with open_bytes(path) as stream:
            start = stream.read(BLOCK)
        # Both are valid in the stated encoding, so decoding alone would pass them on as nonsense.
        if start.startswith(codecs.BOM_UTF8) and codec != "utf-8-sig":
            raise MlmkitError(f"{path} is marked as UTF-8, not {encoding}; set encoding: utf-8 for it")
        if codecs.getincrementaldecoder(codec)().decode(start).count("\0") > 2 + len(start) // 100:
            raise MlmkitError(
                f"{path} is full of NUL bytes, so it is not {encoding} text; "
                "convert it to text, or set data.encoding (to utf-16-le, say)"
            )
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding=codec)
    except UnicodeError:
        raise MlmkitError(
            f"{path}, line {_undecodable_line(path, codec)}: the bytes are not {encoding} text; "
            "save the file as UTF-8, or set data.encoding (to cp1252, utf-16 or gb18030, say)"
        ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines, with their endings, of a file in which a line is at most one record."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_long(f"{path}, line {number}")
            yield line.removeprefix("\ufeff")  # files that were concatenated keep their marks


def too_long(place: str) -> MlmkitError:
    return MlmkitError(
        f"{place}: the record is over the limit of {MAX_RECORD >> 20} MB; "
        "split it, or save it as plain text, which has no limit"
    )


def unreadable(name: object, error: Exception) -> MlmkitError:
    return MlmkitError(
        f"{name} cannot be read ({first_line(error)}); check that it is complete and is what its name says"
    )


def _undecodable_line(path: Path, codec: str) -> int:
    """A text stream decodes ahead of its reader, so its error does not tell the line."""
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    with open_bytes(path) as stream:
        try:
            while block := stream.read(BLOCK):
                line += decoder.decode(block).count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
    return line
