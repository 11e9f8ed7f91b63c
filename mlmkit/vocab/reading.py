"""From a tokenizer's files, in any layout, to a draft that still has all their faults."""

from pathlib import Path

from mlmkit.errors import MlmkitError, first_line
from mlmkit.vocab import layouts
from mlmkit.vocab.classes import auto_tokenizer, named_class, rebuilt
from mlmkit.vocab.draft import EXTRA_SPECIALS, GENERIC_CLASS, ROLES, Draft
from mlmkit.vocab.faults import UnreadableError
from mlmkit.vocab.files import VOCABULARIES, Files, read_json
from mlmkit.vocab.pipeline import standard_frame

_HIGHEST_ID = 10_000_000


def read_draft(files: Files) -> Draft:
    path = files.vocabulary
    if path is None:
        raise MlmkitError(
            f"{files.origin} holds no tokenizer: expected {', '.join(VOCABULARIES[:3])} or a SentencePiece "
            ".model. If it is a model that was saved without one, name the tokenizer it was trained with"
        )
    config = files.config("tokenizer_config.json")
    class_name = named_class(config, files.config("config.json"))
    if path.suffix == ".model" and class_name and path.name in VOCABULARIES:
        # Only the class knows its numbering: those that come from fairseq move every id by one.
        return Draft.of(auto_tokenizer(files.origin))
    try:
        draft, complete = _read_vocabulary(files, path)
        _read_configs(draft, files)
        _check_numbering(draft, path)
    except (MlmkitError, OSError):
        raise
    except Exception as error:  # JSON of any wrong shape ends here, as do the tokenizers library's refusals.
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UnreadableError(f"{path} or a config beside it is not a tokenizer's file ({reason})") from error

    draft.settings["tokenizer_class"] = class_name or GENERIC_CLASS
    if class_name:
        _take_class_defaults(draft, complete)
    elif not (complete and config):
        _take_usual_names(draft, complete)
    for token in (*draft.roles.values(), *draft.settings.get(EXTRA_SPECIALS, [])):
        if token in draft:
            draft.make_special(token)
    return draft


def _read_vocabulary(files: Files, path: Path) -> tuple[Draft, bool]:
    """The draft, and whether its pipeline is the file's own."""
    if path.suffix == ".model":
        return layouts.from_sentencepiece(path), False
    if path.suffix == ".txt":
        return layouts.from_vocab_txt(path), False
    if path.suffix != ".json":
        raise MlmkitError(f"{path} is not a tokenizer: give a folder, or a .json, .txt or .model vocabulary")
    content = read_json(path)
    if files.merges and not isinstance(content.get("model"), dict):
        return layouts.from_vocab_and_merges(content, files.merges), False
    return Draft.parse(content), True


def _check_numbering(draft: Draft, path: Path) -> None:
    if not draft.vocab:
        raise UnreadableError(f"{path} has no entries; restore it from its source")
    for token, number in draft.ids.items():
        if type(number) is not int or not 0 <= number <= _HIGHEST_ID:
            raise UnreadableError(
                f"{path} gives {token!r} the id {number!r}; ids are integers from 0 to {_HIGHEST_ID:,}"
            )


def _read_configs(draft: Draft, files: Files) -> None:
    """Apply the configs in the order in which transformers does."""
    config = files.config("tokenizer_config.json")
    draft.configure(config)
    for number, entry in config.get("added_tokens_decoder", {}).items():
        draft.set_added(entry | {"id": int(number)})
    if "added_tokens_decoder" in config:
        return
    special_tokens = files.config("special_tokens_map.json")
    draft.configure(special_tokens)
    named = {*draft.roles.values(), *draft.settings.get(EXTRA_SPECIALS, [])}
    for token, number in files.config("added_tokens.json").items():
        if token not in draft.added:
            draft.set_added({"id": number, "content": token, "normalized": token not in named})
    for entry in (config | special_tokens).values():
        token = entry.get("content", "") if isinstance(entry, dict) else ""
        if token in draft.vocab and token not in draft.added:
            draft.set_added(entry | {"id": draft.vocab[token]})


def _take_class_defaults(draft: Draft, complete: bool) -> None:
    twin = rebuilt(draft)
    if twin is None:
        return
    draft.settings = twin.roles | {"model_input_names": twin.settings["model_input_names"]} | draft.settings
    for token, entry in twin.added.items():
        if token in draft.vocab and token not in draft.added:
            draft.set_added(entry | {"id": draft.vocab[token]})
    if not complete and twin.model["type"] == draft.model["type"]:
        draft.pipeline, draft.model = twin.pipeline, twin.model


def _take_usual_names(draft: Draft, complete: bool) -> None:
    """A bare file has no place to name its special tokens, so it is no fault that it does not."""
    for role in ROLES:
        if role not in draft.roles and (token := draft.usual_name(role)):
            draft.settings[role] = token
            if token not in draft.added or not complete:
                draft.assign(role, token)
    first, last = draft.roles.get("cls_token", ""), draft.roles.get("sep_token", "")
    if not complete and first in draft and last in draft:
        draft.pipeline["post_processor"] = standard_frame(first, last, draft.ids)
