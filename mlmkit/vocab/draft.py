"""A tokenizer as plain data, which can hold what the libraries refuse to load or would silently change."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mlmkit.vocab.pipeline import STAGES, Json, skeleton, steps

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The one class that takes tokenizer.json as it is, under the name that transformers 4 knows too.
GENERIC_CLASS = "PreTrainedTokenizerFast"
EXTRA_SPECIALS = "additional_special_tokens"

# Each role, with the names that it usually goes by.
ROLES = {
    "cls_token": ("[CLS]", "<s>", "<cls>", "<bos>", "[BOS]"),
    "pad_token": ("[PAD]", "<pad>", "<PAD>", "<|padding|>"),
    "sep_token": ("[SEP]", "</s>", "<sep>", "<eos>", "[EOS]"),
    "unk_token": ("[UNK]", "<unk>", "<UNK>"),
    "mask_token": ("[MASK]", "<mask>", "<MASK>"),
    "bos_token": ("<s>", "<bos>", "[BOS]"),
    "eos_token": ("</s>", "<eos>", "[EOS]"),
}

# Settings that repeat tokenizer.json, name other code, or describe one load or one call.
_NOT_KEPT = {
    "add_bos_token", "add_eos_token", "added_tokens_decoder", "auto_map", "backend", "extra_special_tokens",
    "is_local", "local_files_only", "max_length", "merges", "model_specific_special_tokens", "name_or_path",
    "pad_to_multiple_of", "stride", "truncation_strategy", "vocab", EXTRA_SPECIALS,
}  # fmt: skip


@dataclass
class Draft:
    vocab: dict[str, int]
    """The model's entries. Ids may repeat or be missing."""
    model: Json
    """The model's type and options. A Unigram's unknown token is named too, as `unk_token`."""
    pipeline: Json
    merges: list[Any] = field(default_factory=list)
    """BPE only: pairs, or `"a b"` strings as older files have them."""
    scores: dict[str, float] = field(default_factory=dict)
    """Unigram only."""
    added: dict[str, Json] = field(default_factory=dict)
    """The tokens that are matched before the model runs, by their text."""
    settings: Json = field(default_factory=dict)
    """What goes into tokenizer_config.json."""

    @classmethod
    def parse(cls, spec: Json) -> Self:
        """From the contents of a tokenizer.json."""
        model = dict(spec["model"])
        entries, merges = model.pop("vocab"), model.pop("merges", [])
        model.setdefault("type", _model_type(spec["model"]))
        # The round trip validates the steps, and brings older spellings up to date.
        current = json.loads(skeleton({stage: spec.get(stage) for stage in STAGES}).to_str())
        draft = cls(entries, model, {stage: current[stage] for stage in STAGES}, merges)
        if model["type"] == "Unigram":
            draft.scores = dict(entries)
            draft.vocab = {token: number for number, (token, _) in enumerate(entries)}
            unknown = model.pop("unk_id", None)
            model["unk_token"] = entries[unknown][0] if unknown in range(len(entries)) else None
        for entry in spec.get("added_tokens") or []:
            draft.set_added(entry)
        return draft

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> Self:
        """An independent copy of a tokenizer for which `has_pipeline` holds."""
        draft = cls.parse(json.loads(tokenizer.backend_tokenizer.to_str()))
        draft.configure(
            {"tokenizer_class": type(tokenizer).__name__}
            | tokenizer.init_kwargs
            | {role: getattr(tokenizer, role) for role in ROLES}
            | {key: getattr(tokenizer, key) for key in ("model_max_length", "model_input_names")}
            | {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
            | {"extra_special_tokens": tokenizer.extra_special_tokens}
        )
        return draft

    def configure(self, config: Json) -> None:
        """Take the settings of a tokenizer_config.json, of any version."""
        for key, value in config.items():
            if key.endswith("_token") and value and not isinstance(value, bool):
                value = _content(value)
            plain = isinstance(value, str | int | float | list)
            if plain and key not in _NOT_KEPT and not key.endswith("_file"):
                self.settings[key] = value
        if extra := config.get("extra_special_tokens") or config.get(EXTRA_SPECIALS):
            tokens = extra.values() if isinstance(extra, dict) else extra
            self.settings[EXTRA_SPECIALS] = [_content(token) for token in tokens]

    @property
    def ids(self) -> dict[str, int]:
        """Every token's id. As in the tokenizers library, the model's entry outranks an added token's."""
        return {token: entry["id"] for token, entry in self.added.items()} | self.vocab

    @property
    def roles(self) -> dict[str, str]:
        return {role: self.settings[role] for role in ROLES if self.settings.get(role)}

    @property
    def byte_level(self) -> bool:
        found = steps(self.pipeline["normalizer"], self.pipeline["pre_tokenizer"])
        return any(step["type"] == "ByteLevel" for step in found)

    @property
    def affixes(self) -> tuple[str, str]:
        """What the model puts before a word's later pieces, and after its last."""
        return self.model.get("continuing_subword_prefix") or "", self.model.get("end_of_word_suffix") or ""

    def __contains__(self, token: str) -> bool:
        return token in self.vocab or token in self.added

    def merged(self, left: str, right: str) -> str:
        return left + right.removeprefix(self.affixes[0])

    def usual_name(self, role: str) -> str | None:
        """The token that by its name should have this role."""
        return next((name for name in ROLES[role] if name in self), None)

    def next_id(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    def append(self, tokens: list[str]) -> None:
        """Give the model these entries, under new ids at the end."""
        self.vocab.update({token: number for number, token in enumerate(tokens, self.next_id())})

    def set_added(self, entry: Json) -> None:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        self.added[entry["content"]] = {"id": entry["id"], "content": entry["content"]} | {
            flag: entry.get(flag, default) for flag, default in flags.items()
        }

    def make_special(self, token: str, **flags: bool) -> None:
        """Have `token` matched whole. It keeps its id, or gets the next one."""
        known = self.added.get(token) or {"id": self.vocab[token] if token in self else self.next_id()}
        self.set_added(known | {"content": token, "special": True} | flags)

    def assign(self, role: str, token: str) -> None:
        self.settings[role] = token
        self.make_special(token, **({"lstrip": True} if role == "mask_token" else {}))

    def to_json(self) -> str:
        """The text of tokenizer.json."""
        # The library numbers added tokens on from the model's size, whatever the file says, so any that
        # lie below the model's last id keep theirs only as entries of the model.
        last = max(self.vocab.values(), default=-1)
        vocab = {token: entry["id"] for token, entry in self.added.items() if entry["id"] < last} | self.vocab
        model = dict(self.model)
        if model["type"] == "Unigram":
            rare = min(self.scores.values(), default=0.0)
            tokens = sorted(vocab, key=vocab.__getitem__)
            unknown = model.pop("unk_token")
            model["unk_id"] = tokens.index(unknown) if unknown in vocab else None
            model["vocab"] = [(token, self.scores.get(token, rare)) for token in tokens]
        else:
            model["vocab"] = vocab
        if model["type"] == "BPE":
            model["merges"] = self.merges
        added = sorted(self.added.values(), key=lambda entry: entry["id"])
        spec = {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added}
        return json.dumps(spec | self.pipeline | {"model": model}, ensure_ascii=False)

    def build(self) -> "PreTrainedTokenizerBase":
        from transformers import PreTrainedTokenizerFast

        # Given an object and not a file, transformers would build the vocabulary a second time.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_text(self.to_json(), encoding="utf-8")
            return PreTrainedTokenizerFast(tokenizer_file=str(path), **self.settings)


def has_pipeline(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether tokenizer.json can describe it, and none of its steps is Python code."""
    if not tokenizer.is_fast:
        return False
    try:
        for stage in filter(None, (getattr(tokenizer.backend_tokenizer, name) for name in STAGES)):
            stage.__getstate__()
    except Exception:  # The tokenizers library raises nothing more specific.
        return False
    return True


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else str(token)


def _model_type(model: Json) -> str:
    """Early files do not name it."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"
