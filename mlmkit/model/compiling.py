"""`torch.compile`, set up so that one graph serves every batch."""

from functools import partial
from typing import Any

import torch
from torch.fx.experimental import _config as shapes

from mlmkit.model.forward import Compiler

# ModernBERT's three kinds of layer, in training and in evaluation, come close to the default of 8.
_GRAPHS_A_FUNCTION = 32
# Without it, the compiler builds a second graph for batches on the other side of a size threshold.
_ANY_SIZE = "triton.mix_order_reduction_non_strict_mode"


def layer_compiler(**arguments: Any) -> Compiler:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _GRAPHS_A_FUNCTION)
    # It splits graphs at DDP's buckets, which a graph for each layer has already done.
    config.optimize_ddp = False
    # Otherwise two sizes that happen to be equal in the first batch are taken to be so in all.
    shapes.use_duck_shape = False
    if "backend" not in arguments and _ANY_SIZE in torch._inductor.list_options():
        arguments["options"] = {_ANY_SIZE: True}
    return partial(torch.compile, dynamic=True, **arguments)
