"""Faults in which entries a vocabulary has, and in their ids."""

import re
from collections import Counter
from collections.abc import Iterator

from tokenizers.pre_tokenizers import ByteLevel

from mlmkit.vocab.checks.specials import name_for
from mlmkit.vocab.draft import Draft
from mlmkit.vocab.faults import Fault, MendedBy, inseparable_words, listing
from mlmkit.vocab.pipeline import pre_tokens, skeleton

FALLBACK_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# No UTF-8 text holds these, and sound vocabularies such as ModernBERT's leave them out.
_NEVER_IN_TEXT = (0xC0, 0xC1, *range(0xF5, 0x100))
_NEEDLESS = {spelling for byte in _NEVER_IN_TEXT for spelling in (chr(byte), FALLBACK_BYTES[byte])}


def unknown_token(draft: Draft) -> Iterator[Fault]:
    token = draft.model.get("unk_token")
    if token in draft.vocab or (not token and draft.model["type"] == "BPE" and byte_entries(draft)):
        return
    silent = not token and draft.model["type"] == "BPE"
    name = draft.roles.get("unk_token") or name_for(draft, "unk_token")
    draft.assign("unk_token", name)
    draft.vocab.setdefault(name, draft.added[name]["id"])
    draft.model["unk_token"] = name
    yield Fault(
        "no-unknown-token",
        f"the model's unknown token {token!r} is not in its vocabulary" if token else "the model has no unknown token",
        f"a character outside the vocabulary {'silently vanishes' if silent else 'makes encoding fail'}",
        f"use {name!r} (id {draft.vocab[name]}) for such characters",
        "loading",
    )


def conflicting_ids(draft: Draft) -> Iterator[Fault]:
    wrong = [token for token, entry in draft.added.items() if draft.vocab.get(token, entry["id"]) != entry["id"]]
    for token in wrong:
        draft.added[token]["id"] = draft.vocab[token]
    if wrong:
        yield Fault(
            "conflicting-ids",
            f"the added tokens {listing(wrong)} are listed under other ids than the vocabulary gives them",
            "programs that read the list disagree with those that encode",
            "list them under the vocabulary's ids, which are the ones that encoding gives",
            "loading",
        )


def duplicate_ids(draft: Draft) -> Iterator[Fault]:
    ids = draft.ids
    if len(set(ids.values())) == len(ids):
        return
    shared = {number for number, count in Counter(ids.values()).items() if count > 1}
    unknown = draft.roles.get("unk_token") or draft.model.get("unk_token")
    sharers = [token for token in draft.vocab | ids if ids[token] in shared]
    # The model's own entries have the best claim, and among them the special ones.
    sharers.sort(key=lambda token: (token not in draft.vocab, token != unknown, token not in draft.added))
    owners = {ids[token]: token for token in reversed(sharers)}
    moved = [token for token in sharers if owners[ids[token]] != token]
    # Text that encoded as a special token was lost already; any other id may have trained weights.
    harmless = all(owners[ids[token]] in draft.roles.values() or owners[ids[token]] == unknown for token in moved)
    first = draft.next_id()
    for number, token in enumerate(moved, first):
        if token in draft.vocab:
            draft.vocab[token] = number
        if token in draft.added:
            draft.added[token]["id"] = number
    keepers = listing(owners.values(), 4)
    yield Fault(
        "duplicate-ids",
        f"the tokens {listing(moved, 4)} share ids ({listing(sorted(shared), 4)}) with {keepers}",
        "the model cannot tell them apart, and saving the tokenizer drops all but one",
        f"leave the ids to {keepers}, and give the others new ids from {first}",
        "loading" if harmless else "repair",
    )


def byte_entries(draft: Draft) -> list[str]:
    """The entries by which this tokenizer spells any text, if it has such a way."""
    if draft.model.get("byte_fallback"):
        return FALLBACK_BYTES
    if not draft.byte_level or draft.model["type"] not in ("BPE", "Unigram"):
        return []
    prefix, suffix = draft.affixes
    forms = dict.fromkeys((start, end) for start in ("", prefix) for end in ("", suffix))
    return [start + letter + end for start, end in forms for letter in sorted(ByteLevel.alphabet())]


def missing_bytes(draft: Draft) -> Iterator[Fault]:
    missing = [token for token in byte_entries(draft) if token not in draft.vocab]
    if _NEEDLESS.issuperset(missing):
        return
    first = draft.next_id()
    draft.vocab |= {token: draft.added[token]["id"] for token in missing if token in draft.added}
    draft.append([token for token in missing if token not in draft.added])
    yield Fault(
        "missing-bytes",
        f"the vocabulary lacks {len(missing)} of its byte tokens",
        "characters that need them " + ("become unknown" if draft.model.get("unk_token") else "silently vanish"),
        f"add the bytes, under new ids from {first}",
        "loading",
    )


def holes(draft: Draft) -> Iterator[Fault]:
    used = set(draft.ids.values())
    if max(used) >= len(used):
        draft.vocab |= {f"[unused_id{number}]": number for number in _gaps(used)}
        yield id_holes(used, "fill the holes with unused tokens", "loading")


def id_holes(used: set[int], cure: str, mended_by: MendedBy) -> Fault:
    return Fault(
        "id-holes",
        f"no token has the ids {listing(_gaps(used))}, as happens when a vocabulary repeats a line",
        f"len(tokenizer) is {len(used)} while the highest id is {max(used)}, and a model sized by it crashes",
        cure,
        mended_by,
    )


def _gaps(used: set[int]) -> list[int]:
    return [number for number in range(max(used)) if number not in used]


def spanning_tokens(draft: Draft) -> Iterator[Fault]:
    space = "Ġ" if draft.byte_level else " ▁"
    inner = re.compile(rf"[^\WĠĊĉč][{space}]+[^\WĠĊĉč]")
    spanning = [token for token in filter(inner.search, draft.vocab) if token not in draft.added]
    # Behind a pre-tokenizer that cuts at spaces, such entries are merely unused.
    if spanning and len(pre_tokens(skeleton(draft.pipeline), "one two")) == 1:
        yield inseparable_words(f"tokens such as {listing(spanning, 4)} span several words")
