"""Causal attention straight from the paged pool, for any mix of prefills and decodes.

kernel_batch.py describes the tiles and merges that these kernels work on.
"""

import math

import triton
import triton.language as tl

from engine_worker.scheduling import step
from engine_worker.torch_engine.kernels.cuda import kernel_batch

BLOCK_SIZE = tl.constexpr(step.BLOCK_SIZE)
TILE_FIELDS = tl.constexpr(kernel_batch.TILE_FIELDS)
MERGE_FIELDS = tl.constexpr(kernel_batch.MERGE_FIELDS)
MOST_SEGMENTS = tl.constexpr(kernel_batch.MOST_SEGMENTS)
# With minus infinity here, a query that has seen no key yet would subtract infinities and get NaNs.
# A finite value gives it zeros.
NO_SCORE = tl.constexpr(-1e30)
# Scores are multiplied by this, since powers of two are quicker than those of e.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def attend(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, DIM]
    cache: tl.tensor,  # [slots, 2 * KV_HEADS, DIM]
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIM], or with PARTIAL float32 [tiles, HEADS, DIM]
    log_masses: tl.tensor,  # with PARTIAL, [tiles, HEADS]: log2 of each softmax denominator
    sinks: tl.tensor,  # [HEADS], or None
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,  # 0 is none
    WINDOW: tl.constexpr,  # 0 is none
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,  # per program
    KEYS: tl.constexpr,  # per pass of the loop
    PARTIAL: tl.constexpr,  # whether each tile covers only a segment of its context
) -> None:
    """Each program computes one tile for one key head."""
    tile_index = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tiles + tile_index * TILE_FIELDS
    row_count = tl.load(tile + 1).to(tl.int32)
    if row_count == 0:
        return
    first_position = tl.load(tile + 2).to(tl.int32)
    block_table = blocks + tl.load(tile + 3)

    # GROUP query heads share this key head. The program takes all of them for each of its rows, so
    # that the keys are read once.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row_in_tile = tl.arange(0, QUERIES) // GROUP
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    rows = tl.load(tile) + row_in_tile
    positions = first_position + row_in_tile
    dims = tl.arange(0, PADDED_DIM)[None, :]
    query_mask = (row_in_tile < row_count)[:, None] & (dims < DIM)
    query_indices = rows * (HEADS + 2 * KV_HEADS) + heads
    queries = tl.load(qkv + query_indices[:, None] * DIM + dims, query_mask, other=0.0)

    # The program reads the keys at the positions from `low` up to `high`.
    low = 0
    high = first_position + row_count
    if WINDOW:
        low = tl.maximum(first_position + 1 - WINDOW, 0)
    if PARTIAL:
        context_length = high - low
        segments = tl.load(tile + 5).to(tl.int32)
        segment_length = tl.cdiv(tl.cdiv(context_length, segments), KEYS) * KEYS
        segment = tl.load(tile + 4).to(tl.int32)
        low += segment * segment_length
        high = tl.minimum(high, low + segment_length)

    # An online softmax. `mass` is its denominator and `total` its weighted sum of values, both
    # relative to the best score so far. Each pass scales them down if it finds a better score.
    best = tl.full([QUERIES], NO_SCORE, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    if sinks is not None:
        # A sink is a first score without a value. Only a context's first segment counts it.
        has_sink = tl.load(tile + 4) == 0
        best = tl.where(has_sink, tl.load(sinks + heads).to(tl.float32) * LOG2_E, best)
        mass += has_sink.to(tl.float32)
    for start in range(low, high, KEYS):
        key_positions = start + tl.arange(0, KEYS)
        block_pointers = block_table + key_positions // BLOCK_SIZE
        key_blocks = tl.load(block_pointers, key_positions < high, other=0)
        slots = key_blocks * BLOCK_SIZE + key_positions % BLOCK_SIZE
        key_pointers = cache + (slots * (2 * KV_HEADS) + kv_head)[:, None] * DIM + dims
        # Slots past the end may hold another sequence's NaNs, so they are never loaded.
        key_mask = (key_positions < high)[:, None] & (dims < DIM)
        keys = tl.load(key_pointers, key_mask, other=0.0)
        values = tl.load(key_pointers + KV_HEADS * DIM, key_mask, other=0.0)

        # The scores of keys past `high` must be hidden too. A segment is a whole number of passes,
        # so only the context's last pass has such keys, and the causal mask covers those.
        visible = key_positions[None, :] <= positions[:, None]
        if WINDOW:
            visible &= key_positions[None, :] > positions[:, None] - WINDOW
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")  # [QUERIES, KEYS]
        if SOFTCAP > 0:
            tanh = 2 * tl.sigmoid(products * (2 * SCALE / SOFTCAP)) - 1
            scores = tanh * (SOFTCAP * LOG2_E)
        else:
            scores = products * (SCALE * LOG2_E)
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        mass = mass * decay + tl.sum(weights, 1)
        rounded_weights = weights.to(values.dtype)
        total = tl.dot(rounded_weights, values, total * decay[:, None], input_precision="ieee")
        best = new_best

    # A query that saw no key would divide zero by zero.
    mass = tl.where(mass == 0, 1.0, mass)
    if PARTIAL:
        targets = tile_index * HEADS + heads
        tl.store(log_masses + targets, best + tl.log2(mass), row_in_tile < row_count)
    else:
        targets = rows * HEADS + heads
    tl.store(out + targets[:, None] * DIM + dims, total / mass[:, None], query_mask)


@triton.jit
def merge(
    partials: tl.tensor,  # [tiles, HEADS, DIM]
    log_masses: tl.tensor,  # [tiles, HEADS]
    merges: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Each program averages the segments of one head of one decode, weighted by their masses.

    A padding row has no segments, and gets zeros.
    """
    entry = merges + tl.program_id(0) * MERGE_FIELDS
    head = tl.program_id(1)
    first_index = tl.load(entry + 1) * HEADS + head
    segment_count = tl.load(entry + 2).to(tl.int32)

    all_segments = tl.arange(0, MOST_SEGMENTS)
    mass_pointers = log_masses + first_index + all_segments * HEADS
    all_log_masses = tl.load(mass_pointers, all_segments < segment_count, other=NO_SCORE)
    best = tl.max(all_log_masses, 0)

    dims = tl.arange(0, PADDED_DIM)
    total = tl.zeros([PADDED_DIM], tl.float32)
    for start in range(0, segment_count, 16):
        segments = start + tl.arange(0, 16)
        indices = first_index + segments * HEADS
        segment_log_masses = tl.load(log_masses + indices, segments < segment_count, other=NO_SCORE)
        weights = tl.exp2(segment_log_masses - best)
        mask = (segments < segment_count)[:, None] & (dims < DIM)[None, :]
        values = tl.load(partials + indices[:, None] * DIM + dims[None, :], mask, other=0.0)
        total += tl.sum(values * weights[:, None], 0)
    total /= tl.sum(tl.exp2(all_log_masses - best), 0)

    row = tl.load(entry)
    tl.store(out + (row * HEADS + head) * DIM + dims, total, dims < DIM)
