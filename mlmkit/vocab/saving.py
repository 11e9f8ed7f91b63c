"""Writing a tokenizer so that AutoTokenizer reads back the same one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mlmkit import atomic
from mlmkit.errors import MlmkitError
from mlmkit.vocab.classes import is_faithful, named_class
from mlmkit.vocab.draft import GENERIC_CLASS, Draft, has_pipeline
from mlmkit.vocab.files import read_json
from mlmkit.vocab.pipeline import Json, frame

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def save_tokenizer(tokenizer: "PreTrainedTokenizerBase | Draft", folder: str | Path) -> None:
    """Write into an existing folder. Save the model there first: its config decides which inputs it gets."""
    folder = Path(folder)
    draft = Draft.of(tokenizer) if not isinstance(tokenizer, Draft) and has_pipeline(tokenizer) else tokenizer
    model_config = read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    if isinstance(draft, Draft):
        settings = _save_draft(draft, folder)
        has_segments = any(slot.type_id for slot in frame(draft.pipeline, pair=True))
        # The generic class leaves segment ids out by default, and a pair of texts would then pass for one.
        if has_segments and (model_config or "model_input_names" not in settings):
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        settings = _save_python_only(tokenizer, folder)
    if model_config and (model_config.get("type_vocab_size") or 0) < 2:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    config = json.dumps(settings, ensure_ascii=False, indent=2, sort_keys=True)
    atomic.write_text(folder / "tokenizer_config.json", config + "\n")


def _save_draft(draft: Draft, folder: Path) -> Json:
    """Write the vocabulary, and return the settings that go with it."""
    atomic.write_text(folder / "tokenizer.json", draft.to_json())
    # A named class is worth keeping, since options such as add_prefix_space work only through it.
    keep_class = named_class(draft.settings, {}) and is_faithful(draft)
    return draft.settings | ({} if keep_class else {"tokenizer_class": GENERIC_CLASS})


def _save_python_only(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> Json:
    """Keep the files that it was read from, since BERTweet's class writes merges that it then misreads."""
    sources = {name: getattr(tokenizer, key, None) for key, name in tokenizer.vocab_files_names.items()}
    originals = {name: Path(path).read_bytes() for name, path in sources.items() if path and Path(path).is_file()}
    tokenizer.save_pretrained(folder)
    for name, content in originals.items():
        (folder / name).write_bytes(content)
    return read_json(folder / "tokenizer_config.json")


@contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """Yield a folder that becomes `path` if the block succeeds. Refuses, at once, one that holds anything."""
    target = Path(path).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise MlmkitError(f"{path} already exists and is not an empty folder; choose another output")
    with atomic.staged_folder(target) as staging:
        yield staging
