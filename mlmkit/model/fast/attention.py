"""Attention over sequences laid end to end, none of which sees another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from mlmkit.model.fast.batch import Segments
from mlmkit.model.fast.cpu_attention import grouped_attention
from mlmkit.model.fast.window_attention import HEAD_SIZES, uses_triton, window_attention

PACKED = "mlmkit_packed"

Kernel = Callable[[Tensor, Tensor, Tensor, Segments, Segments, float, float, int | None], Tensor]


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Segments,
    keys: Segments,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """CUDA's variable-length kernel.

    Args:
        query: (queries, heads, head size), which is also the shape of the result.
        key, value: (keys, heads, head size).
        queries, keys: Where each sequence's queries and keys lie.
        window: How far a token sees to each side, or None for its whole sequence.
    """
    # The public `varlen_attn` wraps this operator but has no dropout, which BERT and RoBERTa train with.
    return torch.ops.aten._flash_attention_forward(
        query.to(value.dtype),
        key.to(value.dtype),
        value,
        queries.bounds,
        keys.bounds,
        queries.longest,
        keys.longest,
        dropout,
        False,
        False,
        scale=scale,
        window_size_left=window,
        window_size_right=window,
    )[0]


KERNELS: dict[str, Kernel] = {"cuda": flash_attention, "cpu": grouped_attention}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Segments,
    keys: Segments,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """Packed attention by the device's kernel. The arguments are those of `flash_attention`."""
    if uses_triton(value) and queries.bounds is keys.bounds and not dropout and value.shape[2] in HEAD_SIZES:
        return window_attention(query.to(value.dtype), key.to(value.dtype), value, *keys, scale, window)[0]
    return KERNELS[value.device.type](query, key, value, queries, keys, scale, dropout, window)


def _for_transformers(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    token_segments: Segments,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # (1, heads, tokens, head size) -> (tokens, heads, head size). Unlike indexing, it copies nothing backward.
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    # transformers counts the token itself in the window.
    window = None if sliding_window is None else sliding_window - 1
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(q, k, v, token_segments, token_segments, scale, dropout, window).unsqueeze(0), None


AttentionInterface.register(PACKED, _for_transformers)
