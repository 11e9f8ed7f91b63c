"""The steps around a tokenizer's model, in the form that `tokenizer.json` gives them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from mlmkit.recipe.schema import TokenizerKind

Json = dict[str, Any]

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SEQUENCES = ("normalizers", "pretokenizers", "processors", "decoders")


def as_json(component: Any) -> Json:
    return json.loads(component.__getstate__())


def steps(*components: Json | None) -> Iterator[Json]:
    """The steps of some stages, with nested sequences flattened."""
    for component in filter(None, components):
        if component["type"] == "Sequence":
            yield from steps(*next(component[key] for key in _SEQUENCES if key in component))
        else:
            yield component


def skeleton(pipeline: Mapping[str, Json | None]) -> Tokenizer:
    """The pipeline around a model that makes one token of each piece, so that it is built in no time."""
    model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
    return Tokenizer.from_str(json.dumps({**pipeline, "model": model}))


def pre_tokens(backend: Tokenizer, text: str) -> list[str]:
    """The pieces that the model is given for `text`."""
    if backend.normalizer:
        text = backend.normalizer.normalize_str(text)
    if not backend.pre_tokenizer:
        return [text]
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def standard_pipeline(kind: TokenizerKind, lowercase: bool = False, strip_accents: bool = False) -> Json:
    """The usual steps for a kind of vocabulary, with no post-processor yet."""
    splitter: pre_tokenizers.PreTokenizer
    decoder: decoders.Decoder
    if kind == "wordpiece":
        # Left unset, strip_accents would follow lowercase, and turn が into か.
        normalizer = as_json(normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents))
        splitter, decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "byte-bpe":
        normalizer = folding(None, lowercase, strip_accents)
        splitter, decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        normalizer = folding({"type": "NFC"}, lowercase, strip_accents)
        # Without this last cut, pieces such as `▁end.` would tie a word to its punctuation.
        words = pre_tokenizers.Split(Regex(r"▁?[\p{L}\p{M}\p{N}]+"), "isolated")
        splitter = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), words])
        decoder = decoders.Metaspace()
    return dict(zip(STAGES, (normalizer, as_json(splitter), None, as_json(decoder)), strict=True))


def folding(normalizer: Json | None, lowercase: bool, strip_accents: bool) -> Any:
    """`normalizer`, followed by the removal of case and accents where asked."""
    names = ["Lowercase"] * lowercase + ["NFD", "StripAccents", "NFC"] * strip_accents
    if not names:
        return normalizer
    return {"type": "Sequence", "normalizers": [*steps(normalizer), *({"type": name} for name in names)]}


class Slot(NamedTuple):
    """One position of a post-processor's output. `token` is None where the text goes."""

    token: str | None
    id: int
    type_id: int


def frame(pipeline: Mapping[str, Json | None], pair: bool = False) -> list[Slot]:
    """What the post-processor makes of one sequence, or of two."""
    encoding = skeleton({"post_processor": pipeline["post_processor"]}).encode("a", "b" if pair else None)
    columns = encoding.tokens, encoding.ids, encoding.type_ids, encoding.special_tokens_mask
    return [
        Slot(token if special else None, number, type_id)
        for token, number, type_id, special in zip(*columns, strict=True)
    ]


def standard_frame(first: str, last: str, ids: Mapping[str, int]) -> Json:
    """BERT's post-processor for `[CLS]`, and RoBERTa's, which has no segment ids, for anything else."""
    ends = {"cls": [first, ids[first]], "sep": [last, ids[last]]}
    if first == "[CLS]":
        return {"type": "BertProcessing", **ends}
    return {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False}


def renumber(post_processor: Json | None, ids: Mapping[str, int]) -> None:
    """Give the post-processor's tokens their ids in `ids`, where they have one."""
    for step in steps(post_processor):
        for end in step.keys() & {"cls", "sep"}:
            token, number = step[end]
            step[end] = [token, ids.get(token, number)]
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = [ids.get(*pair) for pair in zip(entry["tokens"], entry["ids"], strict=True)]
