"""Faults of the files themselves, which reading them into a draft leaves behind."""

import codecs
from collections.abc import Iterator

from mlmkit.vocab.faults import Fault
from mlmkit.vocab.files import Files


def file_faults(files: Files) -> Iterator[Fault]:
    for path in filter(None, (files.vocabulary, files.merges, *files.configs.values())):
        if path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8):
            yield Fault(
                "byte-order-mark",
                f"{path.name} starts with a byte-order mark",
                "transformers refuses the file or misreads its first entry",
                "drop the mark",
                "loading",
            )
    if "auto_map" in files.config("tokenizer_config.json"):
        described = files.vocabulary is not None and files.vocabulary.name == "tokenizer.json"
        yield Fault(
            "remote-code",
            "tokenizer_config.json names code of its own, which mlmkit never runs",
            "whatever that code does to the text is left out",
            "go by the vocabulary files alone",
            "loading" if described else "repair",
        )
