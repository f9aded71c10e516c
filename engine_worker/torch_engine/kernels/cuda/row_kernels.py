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
    SPAN: tl.constexpr,  # columns per pass of the loop
) -> None:
    """A matrix times a single row. It streams the matrix faster than cuBLAS's tiled kernels do."""
    outputs = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    output_mask = outputs < OUTPUTS
    sums = tl.zeros([PER_PROGRAM, SPAN], tl.float32)
    for start in range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)[None, :]
        pointers = weight + outputs[:, None] * WIDTH + columns
        column_mask = columns < WIDTH
        mask = output_mask[:, None] & column_mask
        weights = tl.load(pointers, mask, other=0.0, eviction_policy="evict_first").to(tl.float32)
        inputs = tl.load(row + columns, column_mask, other=0.0).to(tl.float32)
        sums += weights * inputs
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + outputs, output_mask, other=0.0).to(tl.float32)
    tl.store(out + outputs, total, output_mask)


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
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, mask, other=0.0).to(tl.float32)
    row = tl.load(residual + offsets, mask, other=0.0)
    if update is not None:
        row += tl.load(update + offsets, mask, other=0.0)
        tl.store(residual + offsets, row, mask)
    exact = row.to(tl.float32)
    out_pointers = out + offsets
    mean_square = tl.sum(exact * exact, 0) / WIDTH
    tl.store(out_pointers, exact * tl.rsqrt(mean_square + EPS) * gains, mask)


@triton.jit
def activate(
    gate_up: tl.tensor,  # [rows, 2 * WIDTH]
    out: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,  # columns per program
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    mask = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def store(
    qkv: tl.tensor,  # [rows, QUERY_WIDTH + KV_WIDTH]
    cache: tl.tensor,  # [slots, KV_WIDTH]
    slots: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    SPAN: tl.constexpr,  # columns per program
) -> None:
    """Store the keys and values in the pool as they are."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    slot = tl.load(slots + row + tl.zeros_like(columns))
    # A padding row has the slot -1, and stores nothing.
    mask = (columns < KV_WIDTH) & (slot >= 0)
    values = tl.load(qkv + row * (QUERY_WIDTH + KV_WIDTH) + QUERY_WIDTH + columns, mask)
    tl.store(cache + slot * KV_WIDTH + columns, values, mask)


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
    """Norm and rotate the queries and keys, and store the keys and values in the pool."""
    # RoPE pairs each value in a head's front half with one in its back half, so the halves are
    # loaded apart. Each is [SPAN, PADDED_DIM / 2].
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * SPAN + tl.arange(0, SPAN))[:, None]
    dims = tl.arange(0, PADDED_DIM // 2)[None, :]
    dim_mask = dims < HALF
    mask = (heads < HEADS + 2 * KV_HEADS) & dim_mask
    is_query = heads < HEADS
    pointers = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    slot = tl.load(slots + row + tl.zeros_like(heads))
    given_front = tl.load(pointers, mask, other=0.0).to(tl.float32)
    given_back = tl.load(pointers + HALF, mask, other=0.0).to(tl.float32)
    cos = tl.load(cosines + row * HALF + dims, dim_mask, other=0.0)
    sin = tl.load(sines + row * HALF + dims, dim_mask, other=0.0)

    front = given_front
    back = given_back
    if query_norm is not None:
        mean_square = tl.sum(front * front + back * back, 1) / DIM
        scale = tl.rsqrt(mean_square + EPS)[:, None]
        front *= scale * _gains(query_norm + dims, key_norm + dims, dim_mask, is_query)
        back *= scale * _gains(query_norm + HALF + dims, key_norm + HALF + dims, dim_mask, is_query)
    is_query_or_key = heads < HEADS + KV_HEADS
    new_front = tl.where(is_query_or_key, front * cos - back * sin, given_front)
    new_back = tl.where(is_query_or_key, back * cos + front * sin, given_back)

    tl.store(pointers, new_front, mask & is_query)
    tl.store(pointers + HALF, new_back, mask & is_query)
    cache_pointers = cache + (slot * (2 * KV_HEADS) + heads - HEADS) * DIM + dims
    # A padding row has the slot -1, and stores nothing.
    cache_mask = mask & (heads >= HEADS) & (slot >= 0)
    tl.store(cache_pointers, new_front, cache_mask)
    tl.store(cache_pointers + HALF, new_back, cache_mask)


@triton.jit
def _gains(
    query_pointers: tl.tensor, key_pointers: tl.tensor, mask: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    """The query norm's weights for the query heads, and the key norm's for the others."""
    query_gains = tl.load(query_pointers, mask, other=0.0)
    key_gains = tl.load(key_pointers, mask, other=0.0)
    return tl.where(is_query, query_gains, key_gains).to(tl.float32)
