"""What AutoTokenizer makes of the files: a named class keeps the vocabulary and builds the rest anew."""

import atexit
import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from mlmkit.errors import first_line
from mlmkit.vocab.draft import EXTRA_SPECIALS, GENERIC_CLASS, Draft
from mlmkit.vocab.faults import UnreadableError
from mlmkit.vocab.pipeline import Json, frame, renumber

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GENERIC = (GENERIC_CLASS, "TokenizersBackend", "PreTrainedTokenizer", "PythonBackend")


def named_class(tokenizer_config: Json, model_config: Json) -> str | None:
    """The class that AutoTokenizer would choose, unless that is the generic one."""
    name = tokenizer_config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not name and "model_type" in model_config:
        from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

        name = TOKENIZER_MAPPING_NAMES.get(model_config["model_type"])
    return None if name in _GENERIC else name


def is_python_only(name: str) -> bool:
    """Whether the class does some of its work in Python, where no tokenizer.json can describe it."""
    from transformers import PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    found = tokenizer_class_from_name(name.removesuffix("Fast"))
    # RoFormer's is a fast tokenizer that cuts words with a Python callback.
    return found is not None and (not issubclass(found, PreTrainedTokenizerFast) or "RoFormer" in name)


def auto_tokenizer(origin: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    with _loading(origin):
        return AutoTokenizer.from_pretrained(origin, trust_remote_code=False)


def python_tokenizer(name: str, origin: str) -> "PreTrainedTokenizerBase":
    """Through its class, which AutoTokenizer would ignore beside the config of a model such as ModernBERT."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    with _loading(origin):
        tokenizer = tokenizer_class_from_name(name.removesuffix("Fast")).from_pretrained(origin)
    # Saving reads these files again, and by then a checkpoint that held them may have been pruned.
    copies = tempfile.mkdtemp(prefix="mlmkit-")
    atexit.register(shutil.rmtree, copies, ignore_errors=True)
    for attribute in tokenizer.vocab_files_names:
        if (path := getattr(tokenizer, attribute, None)) and Path(path).is_file():
            setattr(tokenizer, attribute, shutil.copy(path, copies))
    return tokenizer


@contextmanager
def _loading(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each class fails in a way of its own.
        raise UnreadableError(f"transformers cannot load {origin}: {first_line(error)}") from error


def rebuilt(draft: Draft) -> Draft | None:
    """The pipeline, roles and options that the draft's class would give it, or None if the class fails.

    None of these depends on the ordinary entries, so the class is given a miniature. That takes
    milliseconds, and works on vocabularies that are too damaged to load.
    """
    ids = draft.ids
    specials = [token for token, entry in draft.added.items() if entry["special"]]
    named = [*draft.roles.values(), *draft.settings.get(EXTRA_SPECIALS, []), draft.model.get("unk_token")]
    # Some classes take their unknown token by its position, so the first entries stay in place.
    kept = dict.fromkeys([*islice(draft.vocab, 16), *specials, *(token for token in named if token in ids)])
    vocab = {token: number for number, token in enumerate(kept)}
    added = {token: draft.added[token] | {"id": vocab[token]} for token in specials}
    miniature = Draft(vocab, draft.model, copy.deepcopy(draft.pipeline), added=added)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(miniature.to_json(), encoding="utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(draft.settings), encoding="utf-8")
        try:
            twin = Draft.of(auto_tokenizer(folder))
        except UnreadableError:
            return None
    renumber(twin.pipeline["post_processor"], ids)
    return twin


def model_options(draft: Draft) -> Json:
    """The options that are set, since files spell an unset one as null, false, "" or not at all."""
    unused = {"unk_token", "fuse_unk"} if draft.byte_level else set()
    return {key: value for key, value in draft.model.items() if value and key not in unused}


def is_faithful(draft: Draft) -> bool:
    """Whether the draft's class would rebuild exactly this tokenizer."""
    twin = rebuilt(draft)
    return (
        twin is not None
        and all(twin.pipeline[key] == draft.pipeline[key] for key in ("normalizer", "pre_tokenizer", "decoder"))
        and all(frame(twin.pipeline, pair) == frame(draft.pipeline, pair) for pair in (False, True))
        and model_options(twin) == model_options(draft)
        and twin.roles == draft.roles
        and all(entry | {"id": 0} == draft.added.get(token, {}) | {"id": 0} for token, entry in twin.added.items())
    )
