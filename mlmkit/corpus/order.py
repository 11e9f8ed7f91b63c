"""The order of training as a function of position and seed, so that any step is found without replay."""

import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 6


def shuffled(positions: np.ndarray, size: int, seed: int, stream: int = 0) -> np.ndarray:
    """What lies at these positions when `range(size)` is repeated for ever, shuffled anew each time.

    A Feistel network permutes a rectangle just larger than `size`. What lands outside is sent through it
    again, which must lead back inside, and keeps the map one to one.
    """
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(size))
    keys = _scramble(_scramble(_scramble(np.array([seed], np.uint64)) + np.uint64(stream)) + epochs)
    width = math.isqrt(size - 1) + 1
    height = -(-size // width)
    outside = np.arange(len(values))
    while len(outside):
        key = keys[outside]
        row, column = np.divmod(values[outside], width)
        for _ in range(_ROUNDS):
            key = _scramble(key)
            row = (row + _scramble(key + column) % height) % height
            column = (column + _scramble(key - row - 1) % width) % width
        values[outside] = row * width + column
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def mixed(positions: np.ndarray, sizes: Sequence[int], shares: Sequence[float], seed: int) -> np.ndarray:
    """Like `shuffled`, for sources that lie end to end and each go through epochs of their own.

    A source takes its share of the positions at even intervals, as a line is drawn on pixels, so its count
    of draws before any position is known. The positions that it leaves are renumbered for the next.
    """
    indices, slots = np.empty(len(positions), np.int64), np.arange(len(positions))
    # Smallest first: a rate of at most a half cannot be rounded into two draws at one position.
    queue = sorted(range(len(sizes)), key=shares.__getitem__)
    for place, source in enumerate(queue):
        rate = shares[source] / math.fsum(shares[other] for other in queue[place:])
        drawn = (positions * rate).astype(np.int64)
        takes = ((positions + 1) * rate).astype(np.int64) > drawn
        indices[slots[takes]] = sum(sizes[:source]) + shuffled(drawn[takes], sizes[source], seed, source)
        positions, slots = (positions - drawn)[~takes], slots[~takes]
    return indices


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64. NumPy's generators promise no fixed stream, and a resumed run needs one."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
