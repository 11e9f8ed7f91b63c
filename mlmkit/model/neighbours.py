"""Moving new tokens' rows towards those of known tokens that the text uses in the same way.

This is FOCUS (Dobler and de Melo, 2023), with counted contexts in place of fastText. Alone it is no better than the
mean of a token's pieces, but the two err differently, so a row starts half way between them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from mlmkit.model.contexts import context_vectors
from mlmkit.model.new_weights import new_weights
from mlmkit.model.resizing import sized_by

_DIMENSIONS, _MOST_NEIGHBOURS = 200, 32
_AT_ONCE = 1024


def guessed_tokens(model: PreTrainedModel) -> list[int]:
    """The ids whose rows `grow_embeddings` has made from several pieces, or from none."""
    return getattr(model, "guessed_tokens", [])


@torch.no_grad()
def move_towards_neighbours(model: PreTrainedModel, ids: NDArray[np.integer], special_ids: list[int]) -> None:
    """Change the rows of those `guessed_tokens` that occur often enough in `ids`, a sample of the text."""
    table = model.get_input_embeddings().weight
    is_new = next(mask for name, mask in new_weights(model).items() if model.get_parameter(name) is table).flatten()
    common, vectors = context_vectors(ids, special_ids, _DIMENSIONS)
    is_guessed, is_known = torch.isin(common, torch.tensor(guessed_tokens(model))), ~is_new[common]
    guessed, known = common[is_guessed], common[is_known]
    if not len(guessed) or len(known) < _MOST_NEIGHBOURS:
        return
    anchors = vectors[is_known].T
    nearest = [(part @ anchors).topk(_MOST_NEIGHBOURS) for part in vectors[is_guessed].split(_AT_ONCE)]
    cosines, places = (torch.cat(each) for each in zip(*nearest, strict=True))
    guessed, neighbours, shares = (each.to(table.device) for each in (guessed, known[places], _sparsemax(cosines)))
    for tensor, axis in sized_by(model, "vocab_size").items():
        if tensor.ndim == 2:
            rows = tensor.movedim(axis, 0)
            mixed = F.embedding_bag(neighbours, rows.contiguous(), per_sample_weights=shares, mode="sum")
            rows[guessed] = (rows[guessed] + mixed) / 2


def _sparsemax(falling: Tensor) -> Tensor:
    """For each row of sorted scores, the nearest shares that add up to 1."""
    sums = falling.cumsum(1)
    kept = (1 + torch.arange(1, falling.shape[1] + 1) * falling > sums).sum(1, keepdim=True)
    return (falling - (sums.gather(1, kept - 1) - 1) / kept).clamp(min=0)
