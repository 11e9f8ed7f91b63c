"""The last layer, computed only at the positions that are predicted: nothing reads its other outputs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mlmkit.model.attention import KERNELS
from mlmkit.model.batch import Spans


def _bert(
    layer: Any, hidden: Tensor, *_: Any, targets: Tensor, token_spans: Spans, target_spans: Spans, **__: Any
) -> Tensor:
    attention = layer.attention.self
    picked = hidden.index_select(1, targets)
    query, key, value = (
        states.view(-1, attention.num_attention_heads, attention.attention_head_size)
        for states in (attention.query(picked), attention.key(hidden), attention.value(hidden))
    )
    dropout = attention.dropout.p if layer.training else 0.0
    kernel = KERNELS[attention.config._attn_implementation]
    context = kernel(query, key, value, target_spans, token_spans, attention.scaling, dropout, None)
    return layer.feed_forward_chunk(layer.attention.output(context.reshape(picked.shape), picked))


def _modernbert(layer: Any, hidden: Tensor, *, targets: Tensor, **arguments: Any) -> Tensor:
    # Its queries stay whole: they share a matrix with the keys, and a window needs their positions.
    hidden = (hidden + layer.attn(layer.attn_norm(hidden), **arguments)[0]).index_select(1, targets)
    return hidden + layer.mlp(layer.mlp_norm(hidden))


LAST_LAYERS: dict[str, Callable[..., Tensor]] = {
    "bert": _bert,
    "camembert": _bert,
    "electra": _bert,
    "roberta": _bert,
    "xlm-roberta": _bert,
    "modernbert": _modernbert,
}
