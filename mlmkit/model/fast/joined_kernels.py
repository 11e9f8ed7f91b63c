"""The kernels of `joined_grads`, on contiguous tensors. Importing this module needs Triton."""

import triton
import triton.language as tl


@triton.jit
def _turn_back(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> None:
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, first * cos + second * sin, inside)
    tl.store(target + HALF, second * cos - first * sin, inside)


@triton.jit
def qkv_grad(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    joined: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = SIZE // 2
    rows, half = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, HALF)[None, :]
    tokens, inside = (rows // HEADS).to(tl.int64), rows < count
    source, target = rows.to(tl.int64) * SIZE + half, joined + (rows + 2 * HEADS * tokens) * SIZE + half
    c, s = tl.load(cos + tokens * SIZE + half, inside), tl.load(sin + tokens * SIZE + half, inside)
    _turn_back(query + source, target, c, s, inside, HALF)
    _turn_back(key + source, target + HEADS * SIZE, c, s, inside, HALF)
    _turn_back(value + source, target + 2 * HEADS * SIZE, 1.0, 0.0, inside, HALF)


@triton.jit
def gated_grad(
    grad: tl.tensor, joined: tl.tensor, result: tl.tensor, count: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    at = (places // WIDTH).to(tl.int64) * WIDTH + places
    g = tl.load(grad + places, inside).to(tl.float32)
    x, gate = tl.load(joined + at, inside).to(tl.float32), tl.load(joined + at + WIDTH, inside).to(tl.float32)
    # The GELU is x·Φ(x). The constants are 1/√2 and 1/√(2π).
    below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    tl.store(result + at, g * gate * (below + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)), inside)
    tl.store(result + at + WIDTH, g * x * below, inside)
