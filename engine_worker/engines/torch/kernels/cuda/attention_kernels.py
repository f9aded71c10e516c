"""Causal attention straight from the paged pool, for tiles of any mix of chunks (see plan.py)."""

import triton
import triton.language as tl

from engine_worker.engines.torch.kernels.cuda import kernel_batch as plan
from engine_worker.scheduling import step

BLOCK_SIZE = tl.constexpr(step.BLOCK_SIZE)
TILE_FIELDS = tl.constexpr(plan.TILE_FIELDS)
MERGE_FIELDS = tl.constexpr(plan.MERGE_FIELDS)
MOST_PARTS = tl.constexpr(plan.MOST_PARTS)
# Finite, so that a query with no visible key yet gives zeros and not NaNs.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def attend(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, DIM]
    cache: tl.tensor,  # [slots, 2 * KV_HEADS, DIM]
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIM], or with PARTIAL float32 [tiles, HEADS, DIM]
    masses: tl.tensor,  # with PARTIAL, [tiles, HEADS]: log2 of each part's softmax denominator
    SCALE: tl.constexpr,  # includes log2(e)
    WINDOW: tl.constexpr,  # 0 is none
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> None:
    index = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tiles + index * TILE_FIELDS
    count = tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    first_position = tl.load(tile + 2).to(tl.int32)
    table = blocks + tl.load(tile + 3)

    # The queries are each row's heads that share this key head, so its keys are read once for all.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    within = tl.arange(0, QUERIES) // GROUP
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    rows = tl.load(tile) + within
    positions = first_position + within
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (within < count)[:, None] & (dims < DIM)
    queries = tl.load(
        qkv + (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims, real, other=0.0
    )

    low = 0
    high = first_position + count
    if WINDOW:
        low = tl.maximum(first_position + 1 - WINDOW, 0)
    if PARTIAL:
        length = tl.cdiv(tl.cdiv(high - low, tl.load(tile + 5).to(tl.int32)), KEYS) * KEYS
        low += tl.load(tile + 4).to(tl.int32) * length
        high = tl.minimum(high, low + length)

    best = tl.full([QUERIES], NO_SCORE, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        slots = tl.load(table + at // BLOCK_SIZE, at < high, other=0) * BLOCK_SIZE + at % BLOCK_SIZE
        cells = cache + (slots * (2 * KV_HEADS) + kv_head)[:, None] * DIM + dims
        # Slots past the end are never loaded: they may hold another sequence's NaNs.
        written = (at < high)[:, None] & (dims < DIM)
        keys = tl.load(cells, written, other=0.0)
        values = tl.load(cells + KV_HEADS * DIM, written, other=0.0)
        # Parts are whole multiples of KEYS, so only the last runs past `high`, where this hides it.
        visible = at[None, :] <= positions[:, None]
        if WINDOW:
            visible &= at[None, :] > positions[:, None] - WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(
            weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee"
        )
        best = new_best

    mass = tl.where(mass == 0, 1.0, mass)
    if PARTIAL:
        targets = index * HEADS + heads
        tl.store(masses + targets, best + tl.log2(mass), within < count)
    else:
        targets = rows * HEADS + heads
    tl.store(out + targets[:, None] * DIM + dims, total / mass[:, None], real)


@triton.jit
def merge(
    partials: tl.tensor,
    masses: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Weigh the parts of one head of one decoding row by their mass. A row with no parts gets zeros."""
    entry = merges + tl.program_id(0) * MERGE_FIELDS
    head = tl.program_id(1)
    first = tl.load(entry + 1) * HEADS + head
    count = tl.load(entry + 2).to(tl.int32)
    every = tl.arange(0, MOST_PARTS)
    logs = tl.load(masses + first + every * HEADS, every < count, other=NO_SCORE)
    best = tl.max(logs, 0)
    dims = tl.arange(0, PADDED_DIM)
    total = tl.zeros([PADDED_DIM], tl.float32)
    for start in range(0, count, 16):
        parts = start + tl.arange(0, 16)
        cells = first + parts * HEADS
        weights = tl.exp2(tl.load(masses + cells, parts < count, other=NO_SCORE) - best)
        real = (parts < count)[:, None] & (dims < DIM)[None, :]
        values = tl.load(partials + cells[:, None] * DIM + dims[None, :], real, other=0.0)
        total += tl.sum(values * weights[:, None], 0)
    total /= tl.sum(tl.exp2(logs - best), 0)
    tl.store(out + (tl.load(entry) * HEADS + head) * DIM + dims, total, dims < DIM)
