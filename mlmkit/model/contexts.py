"""Token vectors from counts alone: tokens that the text uses in the same contexts get similar ones."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_LEAST_COUNT = 5
# These bound the table of counts at 800 MB, whatever the vocabulary.
_MOST_TOKENS, _MOST_CONTEXTS = 65536, 1024
# Weights by offset. The tokens just before and just after tell a token's syntax, and those around it its topic.
_WINDOWS = ({-1: 1.0, -2: 0.5}, {1: 1.0, 2: 0.5}, dict.fromkeys((-4, -3, -2, -1, 1, 2, 3, 4), 1.0))
# As in word2vec, this keeps rare contexts from seeming the most telling.
_SMOOTHING = 0.75


class ContextVectors(NamedTuple):
    ids: Tensor
    """Of the ordinary tokens that occur often enough."""
    vectors: Tensor
    """A row of length 1 for each."""


def context_vectors(text: NDArray[np.integer], special_ids: list[int], width: int) -> ContextVectors:
    """Vectors for the ids in `text`, from a low-rank SVD of how much likelier than chance each context is."""
    tokens = torch.from_numpy(text.astype(np.int64))
    counts = tokens.bincount(minlength=max(special_ids, default=0) + 1)
    counts[special_ids] = 0
    by_count = counts.argsort(descending=True, stable=True)
    ids = by_count[: min(_MOST_TOKENS, int((counts >= _LEAST_COUNT).sum()))]
    if not len(ids):
        return ContextVectors(ids, torch.empty(0, width))
    ranks, columns = by_count.argsort()[tokens], min(len(ids), _MOST_CONTEXTS)
    table = torch.cat([_associations(ranks, len(ids), columns, window) for window in _WINDOWS], 1)
    F.normalize(table, out=table).sub_(table.mean(0))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        left, scales, right = torch.svd_lowrank(table, min(width, len(ids)))
        # This rotation spreads the variance over all coordinates, and undoes the SVD's arbitrary signs.
        turn = torch.linalg.svd(right.T @ torch.randn(len(right), width), full_matrices=False)
    return ContextVectors(ids, F.normalize(left * scales.sqrt() @ turn.U @ turn.Vh))


def _associations(ranks: Tensor, rows: int, columns: int, window: dict[int, float]) -> Tensor:
    """log(1 + count ÷ expected count), of the `rows` commonest tokens with the `columns` commonest in their window."""
    # All rarer tokens fall in one more row and column.
    starts, contexts = ranks.clamp(max=rows) * (columns + 1), ranks.clamp(max=columns)
    counts = torch.zeros((rows + 1) * (columns + 1))
    for offset, weight in window.items():
        cells = starts[:-offset] + contexts[offset:] if offset > 0 else starts[-offset:] + contexts[:offset]
        counts.index_add_(0, cells, counts.new_tensor(weight).expand(len(cells)))
    counts = counts.view(rows + 1, -1)[:-1, :-1]
    shares = F.normalize(counts.sum(0) ** _SMOOTHING, p=1, dim=0)
    return (counts / torch.outer(counts.sum(1), shares)).nan_to_num_(0).log1p_()
