"""Kernels that treat each row by itself. All compute in float32."""

import triton
import triton.language as tl


@triton.jit
def project(
    row: tl.tensor,
    weight: tl.tensor,  # [OUTPUTS, WIDTH]
    bias: tl.tensor,  # or None
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A matrix times a single row. This streams the matrix faster than cuBLAS's tiled kernels do."""
    outputs = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    real = outputs < OUTPUTS
    sums = tl.zeros([PER_PROGRAM, SPAN], tl.float32)
    for start in range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)[None, :]
        cells, inside = weight + outputs[:, None] * WIDTH + columns, columns < WIDTH
        weights = tl.load(cells, real[:, None] & inside, other=0.0, eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(row + columns, inside, other=0.0).to(tl.float32)
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + outputs, real, other=0.0).to(tl.float32)
    tl.store(out + outputs, total, real)


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    real = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, real, other=0.0).to(tl.float32)
    row = tl.load(residual + cells, real, other=0.0)
    if update is not None:
        row += tl.load(update + cells, real, other=0.0)
        tl.store(residual + cells, row, real)
    exact = row.to(tl.float32)
    tl.store(out + cells, exact * tl.rsqrt(tl.sum(exact * exact, 0) / WIDTH + EPS) * gains, real)


@triton.jit
def activate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    real = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, real, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, real, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, DIM]; its queries are rewritten
    cache: tl.tensor,  # [slots, 2 * KV_HEADS, DIM]
    slots: tl.tensor,
    cosines: tl.tensor,  # [rows, DIM / 2]
    sines: tl.tensor,
    query_norm: tl.tensor,  # or None
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPAN: tl.constexpr,  # heads per program
) -> None:
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * SPAN + tl.arange(0, SPAN))[:, None]
    dims = tl.arange(0, PADDED_DIM // 2)[None, :]
    inside = dims < HALF
    real = (heads < HEADS + 2 * KV_HEADS) & inside
    is_query = heads < HEADS
    cells = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    slot = tl.load(slots + row + tl.zeros_like(heads))
    given_front = tl.load(cells, real, other=0.0).to(tl.float32)
    given_back = tl.load(cells + HALF, real, other=0.0).to(tl.float32)
    cos = tl.load(cosines + row * HALF + dims, inside, other=0.0)
    sin = tl.load(sines + row * HALF + dims, inside, other=0.0)

    front, back = given_front, given_back
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(front * front + back * back, 1) / DIM + EPS)[:, None]
        front *= scale * _gains(query_norm + dims, key_norm + dims, inside, is_query)
        back *= scale * _gains(query_norm + HALF + dims, key_norm + HALF + dims, inside, is_query)
    turns = heads < HEADS + KV_HEADS
    new_front = tl.where(turns, front * cos - back * sin, given_front)
    new_back = tl.where(turns, back * cos + front * sin, given_back)

    tl.store(cells, new_front, real & is_query)
    tl.store(cells + HALF, new_back, real & is_query)
    stored = cache + (slot * (2 * KV_HEADS) + heads - HEADS) * DIM + dims
    stores = real & (heads >= HEADS) & (slot >= 0)
    tl.store(stored, new_front, stores)
    tl.store(stored + HALF, new_back, stores)


@triton.jit
def _gains(
    of_queries: tl.tensor, of_keys: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    gains = tl.where(
        is_query, tl.load(of_queries, inside, other=0.0), tl.load(of_keys, inside, other=0.0)
    )
    return gains.to(tl.float32)
