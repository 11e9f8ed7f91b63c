"""Choosing words. Rows are only counts of words here, and every word of a row has the same chance."""

import numpy as np

from mlmkit.recipe.schema import Spans
from mlmkit.words.rows import Bools, Ints, offsets, ranges


def quotas(sizes: Ints, rate: float, rng: np.random.Generator) -> Ints:
    """How many words each row hides: rate × its words, randomly rounded, and at least one in all."""
    counts = np.minimum((sizes * rate + rng.random(len(sizes))).astype(np.int64), sizes)
    if not counts.any() and sizes.any():
        counts[rng.choice(len(sizes), p=sizes / sizes.sum())] = 1
    return counts


def scattered(sizes: Ints, counts: Ints, rng: np.random.Generator) -> Bools:
    """Choose `counts[i]` of the `sizes[i]` items of each row, all subsets being equally likely."""
    # One sort shuffles every row: a key is the row, then random bits, then the item that it names.
    total = int(sizes.sum())
    item_bits, row_shift = total.bit_length(), 63 - len(sizes).bit_length()
    keys = rng.integers(1 << (row_shift - item_bits), size=total) << item_bits
    keys |= (np.arange(len(sizes)) << row_shift).repeat(sizes) | np.arange(total)
    keys.sort()
    chosen = np.zeros(total, bool)
    chosen[keys[ranges(offsets(sizes)[:-1], counts)] & ((1 << item_bits) - 1)] = True
    return chosen


def span_length_shares(spans: Spans) -> np.ndarray:
    """The probabilities of spans of 1, 2, ... words."""
    if spans.geometric is None:
        weights = np.array(spans.weights)
    else:
        weights = (1 - spans.geometric) ** np.arange(spans.max_words)
    return weights / weights.sum()


def in_spans(sizes: Ints, counts: Ints, shares: np.ndarray, rng: np.random.Generator) -> Bools:
    """Choose `counts[i]` of the `sizes[i]` words of each row, in runs whose lengths follow `shares`."""
    lengths, span_counts = _span_lengths(counts, shares, rng)
    # Where a row has room, each span takes a visible word along, so that no two of them merge.
    gaps = (span_counts <= sizes - counts).astype(np.int64)
    item_counts = sizes - counts + span_counts * (1 - gaps)
    is_span = scattered(item_counts, span_counts, rng)
    widths = np.ones(len(is_span), np.int64)
    widths[is_span] = lengths + gaps.repeat(span_counts)
    hidden = ranges(offsets(widths)[:-1][is_span], lengths)

    # Words near a row's ends lie in fewer spans. Turning the row like a ring evens that out.
    first, size = offsets(sizes)[:-1].repeat(counts), sizes.repeat(counts)
    turn = rng.integers(np.maximum(sizes, 1)).repeat(counts)
    chosen = np.zeros(sizes.sum(), bool)
    chosen[first + (hidden - first + turn) % size] = True
    return chosen


def _span_lengths(counts: Ints, shares: np.ndarray, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Lengths that add up to each row's count, the last being cut to fit; and how many each row has."""
    bounds = offsets(counts)
    drawn = rng.choice(len(shares), bounds[-1], p=shares) + 1  # A row needs at most one span a word.
    ends = offsets(drawn)
    room = (counts + ends[bounds[:-1]]).repeat(counts) - ends[:-1]
    used = room > 0
    return np.minimum(drawn, room)[used], np.diff(offsets(used)[bounds])
