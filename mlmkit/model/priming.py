"""Starting weights that spare a new model from learning what every language model learns first."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from mlmkit.model.contexts import ContextVectors

# How far an attention logit falls one position to either side of a head's aim.
_SHARPNESS = 1.5
# Rotary pairs that turn more slowly than this, in radians a position, stay free to match content.
_SLOWEST_TURN = 0.02
_OUTPUT_GAIN = 3
# Counted embeddings start this many times as long as random ones, or the first updates would wash them out.
_EMBEDDING_GAIN = 3


def start_at_frequencies(model: PreTrainedModel, token_counts: NDArray[np.int64]) -> None:
    """Set the output bias to the log frequencies of the tokens."""
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None and len(bias) >= len(token_counts):
        log_counts = np.log1p(np.pad(token_counts, (0, len(bias) - len(token_counts))))
        with torch.no_grad():
            bias.copy_(torch.from_numpy(log_counts - log_counts.mean()))


@torch.no_grad()
def prime(model: Any) -> None:
    """Start a ModernBERT with attention biases as a model that reads its neighbours and copies from afar.

    With random weights a masked position sees only the average of its context, and the loss stays near that of
    the token frequencies until the heads have found the words next door.
    """
    copying = []
    for index, (layer, kind) in enumerate(zip(model.model.layers, model.config.layer_types, strict=True)):
        if index == 0 or kind == "sliding_attention":
            _aim_at_neighbours(layer.attn, getattr(model.model.rotary_emb, f"{kind}_inv_freq"))
        else:
            copying.append(layer.attn)
    # With tied embeddings, a value that reaches the output unchanged votes for the token that it came from.
    for attention in copying:
        nn.init.eye_(attention.Wqkv.weight.chunk(3)[2])
        # Each adds the sequence's mean at first, which at full strength would make all positions alike.
        nn.init.eye_(attention.Wo.weight).div_(len(copying))
    nn.init.eye_(model.head.dense.weight)


@torch.no_grad()
def prime_embeddings(model: Any, counted: ContextVectors) -> None:
    """Give a new ModernBERT's tokens the likenesses that it would take many epochs to learn for the rarer ones."""
    length = _EMBEDDING_GAIN * model.config.initializer_range * math.sqrt(model.config.hidden_size)
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        # The random part stays, to tell apart tokens whose contexts are the same.
        table[counted.ids.to(table.device)] += length * counted.vectors.to(table.device)
    model.head.norm.weight.div_(_EMBEDDING_GAIN)


def _aim_at_neighbours(attention: Any, turns: Tensor) -> None:
    """Aim the heads at the offsets −1, 1, −2, 2 and so on, within the sliding window.

    Rotary embeddings treat coordinates i and i + size / 2 as a point, and turn it by `turns[i]` for each position.
    A constant query that is turned `offset` positions ahead of a constant key lines up with it at just that offset.
    """
    size, width = attention.head_dim, attention.Wqkv.in_features
    window = max(1, attention.config.sliding_window)
    turns = turns[turns > _SLOWEST_TURN]
    # By query, key or value; head; coordinate of the point; and point.
    weight = attention.Wqkv.weight.view(3, -1, 2, size // 2, width)[:, :, :, : len(turns)]
    query, key, _ = attention.Wqkv.bias.view(3, -1, 2, size // 2)[..., : len(turns)]
    offsets = torch.tensor([(head // 2 % window + 1) * (1 if head % 2 else -1) for head in range(len(query))])
    angles = offsets[:, None] * turns
    length = math.sqrt(_SHARPNESS * math.sqrt(size) / (1 - turns.cos()).sum())
    query.copy_(length * torch.stack([angles.cos(), angles.sin()], 1))
    key[:, 0] = length
    weight[:2] = 0  # Multiplied by such long biases, random weights would drown the aim.
    attention.Wo.weight.mul_(_OUTPUT_GAIN)
