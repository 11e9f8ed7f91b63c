import functools
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of real corpora and gold word boundaries."""
    if "MLMKIT_DATA" not in os.environ:
        pytest.skip("set MLMKIT_DATA to run the tests on real corpora")
    return Path(os.environ["MLMKIT_DATA"])


@pytest.fixture(scope="session")
def hub_tokenizer():
    """Loads a tokenizer by name, once. Copy it before you change it."""
    from transformers import AutoTokenizer

    return functools.cache(AutoTokenizer.from_pretrained)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLMKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
