"""Faults in a BPE model's merges."""

from collections.abc import Iterator

from mlmkit.vocab.draft import Draft
from mlmkit.vocab.faults import Fault, listing


def unsplit_merges(draft: Draft) -> Iterator[Fault]:
    """Turn `"a b"` strings into pairs. Where tokens hold spaces, the vocabulary tells which one divides."""
    spaced, ambiguous = [], []
    for rank, merge in enumerate(draft.merges):
        if not isinstance(merge, str):
            continue
        draft.merges[rank] = merge.split(" ")
        if len(draft.merges[rank]) == 2:
            continue
        if fitting := _splits(draft, merge):
            spaced.append(merge)
            # A trainer numbers tokens as it makes them, so both halves are older than what they make.
            draft.merges[rank] = min(fitting, key=lambda pair: _age(draft, pair))
        if len(fitting) > 1:
            ambiguous.append(merge)
    if spaced:
        yield Fault(
            "merges-with-spaces",
            f"merges are stored as strings that do not hold exactly one space ({listing(spaced, 4)})",
            "the tokenizers library cannot load the file",
            "store each merge as a pair, divided where the vocabulary has both halves",
            "loading",
        )
    if ambiguous:
        yield Fault(
            "ambiguous-merges",
            f"the vocabulary allows more than one split of the merges {listing(ambiguous, 20)}",
            "some text may be cut into other tokens than when the tokenizer was trained",
            "the split into the older tokens is taken; only the original training can tell for certain",
            None,
        )


def foreign_merges(draft: Draft) -> Iterator[Fault]:
    if foreign := [" ".join(pair) for pair in draft.merges if not _fits(draft, pair)]:
        draft.merges = [pair for pair in draft.merges if _fits(draft, pair)]
        yield Fault(
            "foreign-merges",
            f"the merges {listing(foreign, 4)} use or make tokens that the vocabulary lacks",
            "the tokenizers library cannot load the file",
            "drop those merges (if they are many, they are another vocabulary's: find the right ones)",
            "repair",
        )


def dropout(draft: Draft) -> Iterator[Fault]:
    if rate := draft.model.get("dropout"):
        draft.model["dropout"] = None
        yield Fault(
            "dropout",
            f"BPE dropout of {rate} was saved with the tokenizer",
            "the same text gets other ids each time",
            "switch dropout off",
            "loading",
        )


def _splits(draft: Draft, merge: str) -> list[list[str]]:
    exact = [[merge[:cut], merge[cut + 1 :]] for cut, letter in enumerate(merge) if letter == " "]
    # If none of these fits, the extra spaces may be an editor's, and part of no token.
    for pairs in (exact, [merge.split()]):
        if fitting := [pair for pair in pairs if _fits(draft, pair)]:
            return fitting
    return []


def _fits(draft: Draft, pair: list[str]) -> bool:
    vocab = draft.vocab
    return len(pair) == 2 and pair[0] in vocab and pair[1] in vocab and draft.merged(*pair) in vocab


def _age(draft: Draft, pair: list[str]) -> int:
    return max(draft.vocab[half] for half in pair) - draft.vocab[draft.merged(*pair)]
