"""Attention on a GPU, within a sliding window or a whole sequence. Its tiles are narrower than the flash kernel's."""

import math
from typing import Any

import torch
from torch import Tensor

HEAD_SIZES = (16, 32, 64)
# The fastest of the tilings that were timed on an H100.
_FORWARD = {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}
_BACKWARD = {"TILE": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
_WINDOW_BACKWARD = _BACKWARD | {"num_stages": 2}


def uses_triton(tensor: Tensor) -> bool:
    """Triton needs a C compiler, as `torch.compile` does, so an uncompiled run does without it."""
    return tensor.is_cuda and torch.compiler.is_compiling()


@torch.library.custom_op("mlmkit::window_attention", mutates_args=())
def window_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The result of `flash_attention` without dropout, and what the backward pass needs of the softmax."""
    from mlmkit.model.fast import window_kernels

    results = _new_results(query)
    _launch(window_kernels.forward, _FORWARD, query, key, value, results, bounds, longest, scale, window)
    return results


@torch.library.custom_op("mlmkit::window_attention_backward", mutates_args=())
def _grads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad: Tensor,
    grad_sums: Tensor,
    log_sums: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from mlmkit.model.fast import window_kernels

    grads = _new_grads(query)
    tensors = grad.contiguous(), *grads, grad_sums.contiguous(), log_sums.contiguous()
    tiling = _BACKWARD if window is None else _WINDOW_BACKWARD
    _launch(window_kernels.backward, tiling, query, key, value, tensors, bounds, longest, scale, window)
    return grads


def _launch(
    kernel: Any,
    tiling: dict[str, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    others: tuple[Tensor, ...],
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> None:
    tokens, heads, size = query.shape
    # The values are a slice of the QKV product, which is read where it lies.
    value = value if value.stride()[1:] == (size, 1) else value.contiguous()
    tensors = query.contiguous(), key.contiguous(), value, *others, bounds
    grid = heads, math.ceil(longest / tiling["TILE"]), len(bounds) - 1
    kernel[grid](*tensors, tokens, value.stride(0), scale, window, heads, size, **tiling)


@window_attention.register_fake
def _new_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_grads.register_fake
def _new_grads(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, bounds, output, log_sums = ctx.saved_tensors
    grad_sums = (grad.float() * output).sum(-1).T.contiguous()
    return *_grads(query, key, value, grad, grad_sums, log_sums, bounds, *ctx.settings), None, None, None, None


window_attention.register_autograd(_backward, setup_context=_keep)
