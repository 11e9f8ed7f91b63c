"""The packed forward pass of a BERT layer and of a ModernBERT layer.

Each takes the stock layer for its norms and settings, and working copies in place of its linear layers. Given
`last`, it computes only the rows of the targets, since nothing reads a last layer's other outputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from mlmkit.model.fast.attention import attend
from mlmkit.model.fast.batch import Segments
from mlmkit.model.fast.joined_grads import GatedGelu, RotatedQkv
from mlmkit.model.fast.linear import linear
from mlmkit.model.fast.rotary import rotate
from mlmkit.model.fast.weights import Operands
from mlmkit.model.fast.window_attention import HEAD_SIZES, uses_triton


class Targets(NamedTuple):
    positions: Tensor
    segments: Segments


class Family(NamedTuple):
    products: Callable[[Any], list[list[nn.Linear]]]
    """A layer's linear layers, grouped by their input: attention in and out, then feed-forward in and out."""
    forward: Callable[..., Tensor]


def _bert_products(layer: Any) -> list[list[nn.Linear]]:
    attention = layer.attention.self
    joined = [attention.query, attention.key, attention.value]
    return [joined, [layer.attention.output.dense], [layer.intermediate.dense], [layer.output.dense]]


def _bert(
    layer: Any, operands: list[Operands], hidden: Tensor, tokens: Segments, last: Targets | None, angles: None
) -> Tensor:
    qkv, out, up, down = _fixed(operands)
    attention, after_attention, after_mlp = layer.attention.self, layer.attention.output, layer.output
    query, key, value = _project(hidden, qkv, attention.attention_head_size, last)
    if last:
        hidden = hidden.index_select(0, last.positions)
    dropout = attention.dropout.p if attention.dropout.training else 0.0
    context = attend(query, key, value, last.segments if last else tokens, tokens, attention.scaling, dropout, None)

    def add_and_norm(block: Any, update: Tensor, residual: Tensor) -> Tensor:
        return block.LayerNorm(block.dropout(update) + residual).to(residual.dtype)

    hidden = add_and_norm(after_attention, linear(context.flatten(1), *out), hidden)
    return add_and_norm(after_mlp, linear(layer.intermediate.intermediate_act_fn(linear(hidden, *up)), *down), hidden)


def _modernbert_products(layer: Any) -> list[list[nn.Linear]]:
    return [[layer.attn.Wqkv], [layer.attn.Wo], [layer.mlp.Wi], [layer.mlp.Wo]]


def _modernbert(
    layer: Any,
    operands: list[Operands],
    hidden: Tensor,
    tokens: Segments,
    last: Targets | None,
    angles: tuple[Tensor, Tensor],
) -> Tensor:
    qkv, out, up, down = _fixed(operands)
    attention, mlp = layer.attn, layer.mlp
    # transformers counts the token itself in the window.
    window = None if attention.sliding_window is None else attention.sliding_window - 1
    # A window is measured from a query's place in its sequence, so under one all queries have to stay.
    few = last if window is None else None
    cos, sin = (table.view(-1, attention.head_dim) for table in angles)
    if uses_triton(hidden) and not few and attention.head_dim in HEAD_SIZES:
        joined = linear(layer.attn_norm(hidden), *qkv).unflatten(1, (3, -1, attention.head_dim))
        query, key, value = RotatedQkv.apply(joined, cos, sin)
    else:
        query, key, value = _project(layer.attn_norm(hidden), qkv, attention.head_dim, few)
        key = rotate(key, cos, sin)
        query = rotate(query, cos[few.positions], sin[few.positions]) if few else rotate(query, cos, sin)
    dropout = attention.out_drop.p if attention.attention_dropout and attention.out_drop.training else 0.0
    scale = attention.head_dim**-0.5
    context = attend(query, key, value, few.segments if few else tokens, tokens, scale, dropout, window).flatten(1)
    if last:
        hidden = hidden.index_select(0, last.positions)
        context = context if few else context.index_select(0, last.positions)
    hidden = hidden + attention.out_drop(linear(context, *out))
    return hidden + linear(mlp.drop(_gated(mlp.act, linear(layer.mlp_norm(hidden), *up))), *down)


def _gated(activation: nn.Module, joined: Tensor) -> Tensor:
    if uses_triton(joined) and isinstance(activation, GELUActivation):
        return GatedGelu.apply(joined)
    input, gate = joined.chunk(2, -1)
    return activation(input) * gate


def _project(hidden: Tensor, qkv: Operands, head_size: int, few: Targets | None) -> list[Tensor]:
    """The queries, keys and values, each (rows, heads, head size). With `few`, only the targets have a query."""
    weight, bias = qkv
    width = len(weight) // 3
    if few:
        hidden = hidden.to(weight.dtype)
        weights = weight.split([width, 2 * width])
        biases = (None, None) if bias is None else bias.split([width, 2 * width])
        query = linear(hidden.index_select(0, few.positions), weights[0], biases[0])
        parts = query, *linear(hidden, weights[1], biases[1]).chunk(2, -1)
    else:
        parts = linear(hidden, weight, bias).chunk(3, -1)
    return [part.unflatten(1, (-1, head_size)) for part in parts]


def _fixed(operands: list[Operands]) -> list[Operands]:
    """Tell the compiler that these shapes never vary, as it assumes of parameters."""
    if torch.compiler.is_compiling():
        for weight, _ in operands:
            torch._dynamo.mark_static(weight)
    return operands


_BERT = Family(_bert_products, _bert)
FAMILIES = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT),
    "modernbert": Family(_modernbert_products, _modernbert),
}
