"""Triton kernels for attention within a sliding window, if there is one. Importing this module needs Triton.

Each program takes one head of one tile of one sequence, and visits only the tiles that its window covers.
Tensors are (tokens, heads, head size), with each token's heads side by side. Logarithms are to base 2.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(head: tl.tensor, stride: int, places: tl.tensor, length: int, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(head + places[:, None] * stride + tl.arange(0, SIZE), places[:, None] < length, 0.0)


@triton.jit
def _store(head: tl.tensor, stride: int, places: tl.tensor, length: int, rows: tl.tensor) -> None:
    pointers = head + places[:, None] * stride + tl.arange(0, rows.shape[1])
    tl.store(pointers, rows.to(head.dtype.element_ty), places[:, None] < length)


@triton.jit
def _reach(first: int, length: int, TILE: tl.constexpr, WINDOW: tl.constexpr) -> tuple[int, int]:
    """The places that a tile sees."""
    lowest, limit = 0, length
    if WINDOW is not None:
        lowest, limit = tl.maximum(first - WINDOW, 0), tl.minimum(first + TILE + WINDOW, length)
    return lowest, limit


@triton.jit
def _scores(
    own: tl.tensor,
    others: tl.tensor,
    places: tl.tensor,
    near: tl.tensor,
    length: int,
    scale: float,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    visible = near[None, :] < length
    if WINDOW is not None:
        visible = visible & (tl.abs(places[:, None] - near[None, :]) <= WINDOW)
    return tl.where(visible, tl.dot(own, tl.trans(others)) * (scale * _LOG2_E), -float("inf"))


@triton.jit(do_not_specialize=["tokens"])
def forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    value_stride: int,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Fill `output`, and `log_sums` (heads, tokens) with the log of each query's softmax denominator."""
    head, first, sequence = tl.program_id(0), tl.program_id(1) * TILE, tl.program_id(2)
    begin = tl.load(bounds + sequence)
    length = tl.load(bounds + sequence + 1) - begin
    if first >= length:
        return
    stride: tl.constexpr = HEADS * SIZE
    start = begin.to(tl.int64) * stride + head * SIZE
    value += begin.to(tl.int64) * value_stride + head * SIZE
    places = first + tl.arange(0, TILE)
    q = _load(query + start, stride, places, length, SIZE)
    # Finite, since a query may see nothing in the first tile.
    highest = tl.full([TILE], -1e30, tl.float32)
    total, context = tl.zeros([TILE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    lowest, limit = _reach(first, length, TILE, WINDOW)
    for low in range(lowest, limit, STEP):
        near = low + tl.arange(0, STEP)
        k, v = _load(key + start, stride, near, length, SIZE), _load(value, value_stride, near, length, SIZE)
        scores = _scores(q, k, places, near, length, scale, WINDOW)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        context = tl.dot(weights.to(v.dtype), v, context * fade[:, None])
        highest, total = higher, total * fade + tl.sum(weights, 1)
    _store(output + start, stride, places, length, context / total[:, None])
    tl.store(log_sums + head * tokens + begin + places, highest + tl.log2(total), places < length)


@triton.jit(do_not_specialize=["tokens"])
def backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    grad_sums: tl.tensor,
    log_sums: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    value_stride: int,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Fill the three gradients. `grad_sums` (heads, tokens) has the dot product of each output with its `grad`.

    A tile is taken once as keys and once as queries, so no two programs add to one row, and results repeat exactly.
    """
    head, first, sequence = tl.program_id(0), tl.program_id(1) * TILE, tl.program_id(2)
    begin = tl.load(bounds + sequence)
    length = tl.load(bounds + sequence + 1) - begin
    if first >= length:
        return
    stride: tl.constexpr = HEADS * SIZE
    start = begin.to(tl.int64) * stride + head * SIZE
    value += begin.to(tl.int64) * value_stride + head * SIZE
    log_sums += head * tokens + begin
    grad_sums += head * tokens + begin
    places = first + tl.arange(0, TILE)
    lowest, limit = _reach(first, length, TILE, WINDOW)

    own_k, own_v = _load(key + start, stride, places, length, SIZE), _load(value, value_stride, places, length, SIZE)
    k_grad, v_grad = tl.zeros([TILE, SIZE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    for low in range(lowest, limit, STEP):
        near = low + tl.arange(0, STEP)
        q, g = _load(query + start, stride, near, length, SIZE), _load(grad + start, stride, near, length, SIZE)
        scores = _scores(own_k, q, places, near, length, scale, WINDOW)
        weights = tl.exp2(scores - tl.load(log_sums + near, near < length, 0.0)[None, :])
        v_grad = tl.dot(weights.to(g.dtype), g, v_grad)
        score_grad = weights * (tl.dot(own_v, tl.trans(g)) - tl.load(grad_sums + near, near < length, 0.0)[None, :])
        k_grad = tl.dot(score_grad.to(q.dtype), q, k_grad)
    _store(key_grad + start, stride, places, length, k_grad * scale)
    _store(value_grad + start, stride, places, length, v_grad)

    own_q, own_g = _load(query + start, stride, places, length, SIZE), _load(grad + start, stride, places, length, SIZE)
    log_sum = tl.load(log_sums + places, places < length, 0.0)[:, None]
    grad_sum = tl.load(grad_sums + places, places < length, 0.0)[:, None]
    q_grad = tl.zeros([TILE, SIZE], tl.float32)
    for low in range(lowest, limit, STEP):
        near = low + tl.arange(0, STEP)
        k, v = _load(key + start, stride, near, length, SIZE), _load(value, value_stride, near, length, SIZE)
        weights = tl.exp2(_scores(own_q, k, places, near, length, scale, WINDOW) - log_sum)
        q_grad = tl.dot((weights * (tl.dot(own_g, tl.trans(v)) - grad_sum)).to(k.dtype), k, q_grad)
    _store(query_grad + start, stride, places, length, q_grad * scale)
