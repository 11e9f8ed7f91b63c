"""Arithmetic on rows that lie end to end in one flat array."""

import numpy as np


def bounds_of(lengths: np.ndarray) -> np.ndarray:
    """The n + 1 offsets of n rows."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=bounds[1:])
    return bounds


def positions(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each row, joined."""
    bounds = bounds_of(lengths)
    return np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])
