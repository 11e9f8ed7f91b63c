"""Faults in the steps before and after the model."""

from collections.abc import Iterator

from tokenizers import decoders

from mlmkit.vocab.checks.specials import name_for
from mlmkit.vocab.classes import model_options, named_class, rebuilt
from mlmkit.vocab.draft import GENERIC_CLASS, Draft
from mlmkit.vocab.faults import Fault, listing
from mlmkit.vocab.layouts import is_cased
from mlmkit.vocab.pipeline import as_json, frame, pre_tokens, renumber, skeleton, standard_frame, steps

_ORDINARY = (
    "The Quick fox", "don't re-use it (e.g. 12345.67%)!", "Zoë Ångström café",
    "中文 がぎ 한국어 हिन्दी", "€5 🙂",
)  # fmt: skip
_UNUSUAL = ("  two  spaces ", "a\tb\n\nc\u00a0d", "ﬁ ² Ａ e\u0301", "``a'' “b”", "a\x00b\u200bc")


def class_disagrees(draft: Draft) -> Iterator[Fault]:
    name = named_class(draft.settings, {})
    if not name:
        return
    twin = rebuilt(draft)
    serious = _difference(draft, twin) if twin else None
    slight = _slight_difference(draft, twin) if twin else "it cannot load this tokenizer"
    if serious or slight:
        draft.settings["tokenizer_class"] = GENERIC_CLASS
        yield Fault(
            "class-overrides-file",
            f"the class {name} builds another pipeline than tokenizer.json describes ({serious or slight})",
            "AutoTokenizer and the file disagree, and a model has learnt the ids of only one of them",
            f"name the class {GENERIC_CLASS}, which follows the file",
            "repair" if serious else "loading",
        )


def _difference(draft: Draft, twin: Draft) -> str | None:
    """A difference that shows on everyday text."""
    ours, theirs = model_options(draft), model_options(twin)
    for key in ("type", "continuing_subword_prefix", "end_of_word_suffix"):
        if ours.get(key) != theirs.get(key):
            return f"its model's {key} is {theirs.get(key)!r}, not {ours.get(key)!r}"
    return _cut_differently(draft, twin, _ORDINARY)


def _slight_difference(draft: Draft, twin: Draft) -> str | None:
    ours, theirs = model_options(draft), model_options(twin)
    if options := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        return f"its model differs in {listing(options)}"
    around, around_twin = ([slot.token or "text" for slot in frame(one.pipeline)] for one in (draft, twin))
    if len(around) > 1 and around != around_twin:
        return f"it gives {' '.join(around_twin)}, not {' '.join(around)}"
    # No sample of text can be trusted to meet a rule of the user's own.
    rules, kept = (list(steps(one.pipeline["normalizer"], one.pipeline["pre_tokenizer"])) for one in (draft, twin))
    if dropped := [step["pattern"] for step in rules if "pattern" in step and step not in kept]:
        return f"it drops the rules for {listing([text for pattern in dropped for text in pattern.values()])}"
    return _cut_differently(draft, twin, _UNUSUAL)


def _cut_differently(draft: Draft, twin: Draft, texts: tuple[str, ...]) -> str | None:
    ours, theirs = skeleton(draft.pipeline), skeleton(twin.pipeline)
    for text in texts:
        if (expected := pre_tokens(ours, text)) != (found := pre_tokens(theirs, text)):
            return f"it cuts {text!r} into {found}, not {expected}"
    return None


def post_processor(draft: Draft) -> Iterator[Fault]:
    ids = draft.ids
    single = [slot for slot in frame(draft.pipeline) if slot.token]
    emitted = {(slot.token, slot.id) for slot in single + frame(draft.pipeline, pair=True) if slot.token}
    foreign = sorted((token, number) for token, number in emitted if ids.get(token) != number)
    if single and not foreign:
        return
    if single and all(token in ids for token, _ in foreign):
        renumber(draft.pipeline["post_processor"], ids)
    else:
        for role, other in (("cls_token", "bos_token"), ("sep_token", "eos_token")):
            draft.assign(role, draft.roles.get(role) or draft.roles.get(other) or name_for(draft, role))
        first, last = draft.roles["cls_token"], draft.roles["sep_token"]
        draft.pipeline["post_processor"] = standard_frame(first, last, draft.ids)
    around = " and ".join(f"{slot.token!r} (id {slot.id})" for slot in frame(draft.pipeline) if slot.token)
    if foreign:
        wrong = ", ".join(f"{number} for {token!r}" for token, number in foreign)
        kind, problem = "foreign-post-processor", f"the post-processor has another vocabulary's ids ({wrong})"
        effect = "every sequence starts or ends with the wrong token"
    else:
        kind, problem = "no-post-processor", "no post-processor puts special tokens around a sequence"
        effect = "the model has no first token to classify from, and no separator"
    yield Fault(kind, problem, effect, f"put {around} around each sequence", "loading")


def decoder(draft: Draft) -> Iterator[Fault]:
    present = {step["type"] for step in steps(draft.pipeline["decoder"])}
    prefix, suffix = draft.affixes
    metaspace = [step for step in steps(draft.pipeline["pre_tokenizer"]) if step["type"] == "Metaspace"]
    if draft.byte_level and "ByteLevel" not in present:
        needed = as_json(decoders.ByteLevel())
    elif present or not (metaspace or prefix or suffix):
        return
    elif metaspace:
        needed = metaspace[0]
    else:
        needed = as_json(decoders.WordPiece(prefix) if prefix else decoders.BPEDecoder(suffix))
    draft.pipeline["decoder"] = needed
    yield Fault(
        "no-decoder",
        "no decoder undoes the marks in the tokens",
        "decoded text is full of Ġ, ▁ or ##",
        f"add a {needed['type']} decoder",
        "loading",
    )


def lost_capitals(draft: Draft) -> Iterator[Fault]:
    for step in steps(draft.pipeline["normalizer"]):
        folds = step["type"] == "BertNormalizer" and step["lowercase"] and draft.model["type"] == "WordPiece"
        if folds and is_cased(draft.vocab.keys() - draft.added.keys()):
            step["lowercase"] = draft.settings["do_lower_case"] = False
            yield Fault(
                "lost-capitals",
                "the vocabulary is cased, but the text is lowercased (BertTokenizer's default)",
                "no entry with a capital is ever used",
                "switch lowercasing off",
                "repair",
            )
