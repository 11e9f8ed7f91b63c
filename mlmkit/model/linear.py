"""fp32 matrix products for AMD processors with AVX-512.

torch sends these to MKL, which runs them at half the speed of oneDNN, a library that torch also ships.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD has this extension.
)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, outside autograd."""
    if PREFER_ONEDNN and rows.is_cpu and rows.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # The compiler chooses kernels itself.
            return super().forward(input)
        # Reshaped out here, since a view made inside a Function cannot be changed in place, as some models do.
        rows = _Linear.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return rows.view(*input.shape[:-1], self.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return product(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        bias_slope = slope.sum(0) if ctx.needs_input_grad[2] else None
        return product(slope, weight.T), product(slope.T, input.T), bias_slope
