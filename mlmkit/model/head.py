"""The output projection and its loss in one pass, holding the logits of only a few targets at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlmkit.model.batch import IGNORED
from mlmkit.model.linear import product

# Tensor cores run at a fraction of their speed on a vocabulary of 30,522 or 50,265.
_ALIGNMENT = 64


class FusedHead(nn.Module):
    def __init__(self, decoder: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder = decoder
        self.dtype = dtype
        self.loss_and_slope: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = loss_and_slope

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy of (targets, width) states, summed over the labels that are not `IGNORED`."""
        with torch.autocast(hidden.device.type, enabled=False):  # The launcher's precision may not be ours.
            return _ProjectedLoss.apply(hidden, self.decoder.weight, self.decoder.bias, labels, self)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        """The logits, a few rows at a time."""
        weight, bias = self.operands()
        for rows in hidden.to(self.dtype).split(self.rows_at_once):
            yield product(rows, weight, bias)[:, : len(self.decoder.weight)]

    @property
    def rows_at_once(self) -> int:
        weight = self.decoder.weight
        return max(256, (2**27 if weight.is_cuda else 2**23) // len(weight) // _ALIGNMENT * _ALIGNMENT)

    def operands(self) -> tuple[Tensor, Tensor]:
        """The weight and bias in the working precision. Rows added for alignment get no probability."""
        weight, bias = self.decoder.weight, self.decoder.bias
        if bias is None:
            bias = weight.new_zeros(len(weight))
        if weight.dtype == self.dtype:
            return weight, bias
        spare = -len(weight) % _ALIGNMENT
        return F.pad(weight.to(self.dtype), (0, 0, 0, spare)), F.pad(bias.to(self.dtype), (0, spare), value=-torch.inf)


def loss_and_slope(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy, and its gradient by the logits: softmax − one-hot. May overwrite `logits`."""
    if torch.compiler.is_compiling() or logits.dtype != torch.float32:
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    else:
        log_probabilities = torch.log_softmax(logits, -1, out=logits)
    loss = F.nll_loss(log_probabilities, labels, ignore_index=IGNORED, reduction="sum")
    slope = log_probabilities.exp_()
    if torch.compiler.is_compiling():
        # The compiler fuses a comparison into the softmax, but not a scatter.
        slope = slope - (torch.arange(logits.shape[1], device=labels.device) == labels[:, None]).float()
    else:
        slope.scatter_add_(1, labels.clamp(min=0)[:, None], slope.new_full((len(labels), 1), -1.0))
    return loss, slope.mul_((labels != IGNORED)[:, None]).to(logits.dtype)


class _ProjectedLoss(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that logits are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: FusedHead
    ) -> Tensor:
        matrix, offset = head.operands()
        size = len(weight)
        loss, bias_slope = weight.new_zeros(()), weight.new_zeros(size)
        hidden_slopes, weight_slope = [], None
        chunks = hidden.to(head.dtype).split(head.rows_at_once), labels.split(head.rows_at_once)
        for rows, row_labels in zip(*chunks, strict=True):
            rows_loss, slope = head.loss_and_slope(product(rows, matrix, offset), row_labels)
            loss += rows_loss
            hidden_slopes.append(product(slope, matrix.T))
            bias_slope += slope.sum(0, dtype=torch.float32)[:size]
            part = product(slope.T, rows.T)
            weight_slope = part.float() if weight_slope is None else weight_slope.add_(part)
        if weight_slope is not None and len(weight_slope) > size:  # Autograd would copy even a whole-tensor view.
            weight_slope = weight_slope[:size]
        ctx.slopes = torch.cat(hidden_slopes).float(), weight_slope, None if bias is None else bias_slope
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Handing over the only reference lets autograd keep the vocabulary-sized tensor without a copy.
        slopes, ctx.slopes = ctx.slopes, None
        return *(slope if slope is None else slope.mul_(scale) for slope in slopes), None, None
