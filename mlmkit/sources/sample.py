"""A bounded sample of a corpus, to train a tokenizer on."""

from collections.abc import Iterator, Sequence

from mlmkit.recipe.schema import Source
from mlmkit.sources.reader import read_documents

_CHARACTERS_A_TOKEN = 4  # `max_tokens` has to mean something before there is a tokenizer


def sample_texts(sources: Sequence[Source], max_characters: int) -> Iterator[str]:
    """All the text if it fits in `max_characters`, or else documents at even intervals through each source.

    The sources are read through once beforehand: the size of compressed or streamed text is not known
    otherwise, and a reservoir would hold the whole sample in memory.
    """
    sizes = [sum(map(len, _texts(source))) for source in sources]
    total = max(sum(sizes), max_characters)
    for source, size in zip(sources, sizes, strict=True):
        budget, seen, taken = size * max_characters // total, 0, 0
        for text in _texts(source):
            if taken * size <= seen * budget and taken < budget:
                yield text[: budget - taken]
                taken += len(text)
            seen += len(text)


def _texts(source: Source) -> Iterator[str]:
    characters = 0
    for document in read_documents(source):
        yield document.text
        characters += len(document.text)
        if source.max_tokens and characters >= source.max_tokens * _CHARACTERS_A_TOKEN:
            return
