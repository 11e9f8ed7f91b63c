"""Two parts of a compiled ModernBERT layer that split a product's output, with Triton kernels for their gradients.

The compiler joins such gradients by computing every part for each element, which is several times slower.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmkit.model.fast.rotary import rotate

_ROWS, _BLOCK = 32, 1024


class RotatedQkv(torch.autograd.Function):
    """Splits (tokens, 3, heads, head size) into rotated queries, rotated keys and values."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        query, key, value = joined.unbind(1)
        return rotate(query, cos, sin), rotate(key, cos, sin), value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _qkv_grad(*grads, *ctx.saved_tensors), None, None


class GatedGelu(torch.autograd.Function):
    """The GELU of each row's first half, times its second half."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        input, gate = joined.chunk(2, -1)
        return F.gelu(input) * gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _gated_grad(grad, *ctx.saved_tensors)


@torch.library.custom_op("mlmkit::qkv_grad", mutates_args=())
def _qkv_grad(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from mlmkit.model.fast import joined_kernels

    tokens, heads, size = query.shape
    joined = _new_qkv_grad(query)
    inputs = (tensor.contiguous() for tensor in (query, key, value, cos, sin))
    joined_kernels.qkv_grad[(math.ceil(tokens * heads / _ROWS),)](*inputs, joined, tokens * heads, heads, size, _ROWS)
    return joined


@torch.library.custom_op("mlmkit::gated_grad", mutates_args=())
def _gated_grad(grad: Tensor, joined: Tensor) -> Tensor:
    from mlmkit.model.fast import joined_kernels

    result = _new_gated_grad(grad, joined)
    tensors = grad.contiguous(), joined.contiguous(), result
    joined_kernels.gated_grad[(math.ceil(grad.numel() / _BLOCK),)](*tensors, grad.numel(), grad.shape[1], _BLOCK)
    return result


@_qkv_grad.register_fake
def _new_qkv_grad(query: Tensor, *_: Tensor) -> Tensor:
    return query.new_empty(query.shape[0], 3, *query.shape[1:])


@_gated_grad.register_fake
def _new_gated_grad(grad: Tensor, joined: Tensor) -> Tensor:
    return joined.new_empty(joined.shape)
