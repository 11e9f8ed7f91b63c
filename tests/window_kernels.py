"""Hold the sliding-window kernels against dense attention: `TRITON_INTERPRET=1 python -m tests.window_kernels`.

Triton reads that variable as it is imported, so without a GPU this needs a process of its own.
"""

from types import SimpleNamespace

import numpy as np
import torch

from mlmkit.model.fast.batch import Segments
from mlmkit.model.fast.compiling import compiled
from mlmkit.model.fast.cpu_attention import grouped_attention
from mlmkit.model.fast.joined_grads import GatedGelu, RotatedQkv
from mlmkit.model.fast.window_attention import window_attention


def largest_error(lengths, window, size, dtype, device, attention=window_attention):
    """The relative error of the output or of a gradient."""
    torch.manual_seed(0)
    states = torch.randn(sum(lengths), 3, 2, size, device=device).to(dtype).requires_grad_()
    upstream = torch.randn(sum(lengths), 2, size, device=device)
    segments = Segments(torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device), max(lengths))
    ours = attention(*states.unbind(1), *segments, 0.2, window)[0].float()
    exact = grouped_attention(*states.float().unbind(1), segments, segments, 0.2, 0.0, window)
    results = ((out, *torch.autograd.grad(out, states, upstream)[0].float().unbind(1)) for out in (ours, exact))
    return torch.stack([torch.dist(got, wanted) / wanted.norm() for got, wanted in zip(*results, strict=True)]).max()


def joined_grad_errors():
    """Each hand-written gradient against autograd's, of the same forward pass."""
    angles = torch.randn(7, 8).repeat(1, 2)
    context = SimpleNamespace(save_for_backward=lambda *_: None)
    for function, shape, more in ((RotatedQkv, (7, 3, 3, 16), (angles.cos(), angles.sin())), (GatedGelu, (30, 96), ())):
        joined = torch.randn(shape, requires_grad=True)
        outputs = (
            torch.cat([*out]) for out in (function.apply(joined, *more), function.forward(context, joined, *more))
        )
        got, wanted = (torch.autograd.grad(out.sin().sum(), joined)[0] for out in outputs)
        yield torch.dist(got, wanted) / wanted.norm()


if __name__ == "__main__":
    traced = compiled(lambda *arguments: window_attention(*arguments), backend="aot_eager", fullgraph=True)
    cases = ([200, 1, 64, 7], 64, 16), ([130, 65], 3, 32), ([150], 100, 16), ([130, 3], None, 16)
    errors = [largest_error(*case, torch.float16, "cpu") for case in cases]
    errors.append(largest_error(*cases[1], torch.float16, "cpu", traced))
    errors.extend(joined_grad_errors())
    print(f"largest error: {torch.stack(errors).max():.6f}")
