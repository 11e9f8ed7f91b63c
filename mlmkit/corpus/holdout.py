"""Choosing what to hold out, by hashes of content, so that order and copies make no difference."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlmkit.recipe.schema import Data

_KEYS = 1 << 32
_MOST_CANDIDATES = 1 << 22

KeysAndTokens = tuple[np.ndarray, np.ndarray]


class Candidates(NamedTuple):
    """The lowest keys in order, the tokens under each, and the tokens under all keys."""

    keys: np.ndarray
    tokens: np.ndarray
    total: int


def find_candidates(sources: Iterable[Iterable[KeysAndTokens]], data: Data) -> Candidates:
    """One pass in bounded memory: a hold-out of n tokens has at most n keys, and they are the lowest."""
    room = min(data.holdout_tokens + 1024, _MOST_CANDIDATES)
    keys, tokens, total, highest = np.empty(0, np.uint32), np.empty(0, np.int64), 0, []
    for source in sources:
        highest.append(0)
        for new_keys, new_tokens in source:
            total += int(new_tokens.sum())
            wanted = new_tokens > 0
            highest[-1] = max(highest[-1], int(new_keys[wanted].max(initial=0)))
            if len(keys) == room:
                wanted &= new_keys <= keys[-1]
            keys, inverse = np.unique(np.append(keys, new_keys[wanted]), return_inverse=True)
            tokens = np.bincount(inverse, np.append(tokens, new_tokens[wanted])).astype(np.int64)
            keys, tokens = keys[:room], tokens[:room]
    # Each source of a mixture keeps one key, or a small one could vanish from training.
    free = ~np.isin(keys, highest if len(highest) > 1 else [])
    return Candidates(keys[free], tokens[free], total)


def can_fill_holdout(candidates: Candidates, data: Data) -> bool:
    """False if nearly all the text is under keys that are too large to hold out."""
    cap = _cap(candidates, data)
    return candidates.tokens[candidates.tokens <= cap].sum() >= min(cap, data.holdout * candidates.total)


def choose_keys(candidates: Candidates, data: Data) -> np.ndarray:
    """The keys under the `holdout` share of all hashes, as far as the cap allows; at least one if possible."""
    cap = _cap(candidates, data)
    fits = candidates.tokens <= cap
    keys, tokens = candidates.keys[fits], candidates.tokens[fits]
    if len(keys):
        return keys[: max(1, np.count_nonzero((keys < data.holdout * _KEYS) & (np.cumsum(tokens) <= cap)))]
    # A group is never divided, so the smallest goes whole, however far over the cap.
    smallest = np.argsort(candidates.tokens, kind="stable")[:1]
    return candidates.keys[smallest][candidates.tokens[smallest] < candidates.total]


def _cap(candidates: Candidates, data: Data) -> int:
    return min(data.holdout_tokens, candidates.total // 2)
