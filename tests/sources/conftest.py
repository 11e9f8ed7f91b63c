import pytest

from mlmkit.recipe.schema import Source
from mlmkit.sources import read_documents


@pytest.fixture
def read(tmp_path):
    """Saves a file, unless `content` is None, and gives the texts that are read from it."""

    def read(name, content=None, **settings):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [document.text for document in read_documents(Source(path=str(path), **settings))]

    return read
