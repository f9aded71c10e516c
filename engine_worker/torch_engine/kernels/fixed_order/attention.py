"""Attention that takes the same sums for a row in a prefill as in a decode.

A context is cut at absolute positions into stripes, which are dealt in turn to a fixed number of
lanes. Each lane is a softmax of its own, and the lanes are then folded together in order. A prefill
does all that in one program. A decode shares its lanes among its tiles, and `merge` folds them. So
the batch decides only which program takes a sum.

A row of a prefill also meets keys and lanes that only its neighbours see. Those multiply its sums
by exactly one, and add zero.

The compiler decides which threads share a sum, and may decide otherwise for each variant of a
kernel. So prefills and decodes run one compiled `attend`, which branches as it runs. The compiler
might also fuse a product with a sum in `attend` and not in `merge`, so both must be launched with
`enable_fp_fusion=False`.

kernel_batch.py describes the tiles and merges.
"""

import triton
import triton.language as tl

from engine_worker.torch_engine.kernels.cuda.attention_kernels import (
    BLOCK_SIZE,
    LOG2_E,
    MERGE_FIELDS,
    NO_SCORE,
    TILE_FIELDS,
)

# With more lanes, more programs could share a long decode, but each decode would take more memory.
LANES = 8
STRIPE = 256  # positions; a whole number of passes


@triton.jit(do_not_specialize=["partial"])
def attend(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, DIM]
    cache: tl.tensor,  # [slots, 2 * KV_HEADS, DIM]
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIM]
    averages: tl.tensor,  # float32 [tiles, LANES, HEADS, DIM], by a decode's first tile
    log_masses: tl.tensor,  # [tiles, LANES, HEADS], likewise
    partial: tl.tensor,  # 1 for decodes, which write those two in place of `out`
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 is none
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,  # per program: every head of the group, for each of the tile's rows
    KEYS: tl.constexpr,  # per pass
    LANES: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Each program computes one tile for one key head."""
    kv_head = tl.program_id(0) % KV_HEADS
    tile_index = tl.program_id(0) // KV_HEADS
    fields = tiles + tile_index * TILE_FIELDS
    first_position = tl.load(fields + 2).to(tl.int32)
    end = first_position + tl.load(fields + 1).to(tl.int32)
    segment = tl.load(fields + 4).to(tl.int32)
    segments = tl.load(fields + 5).to(tl.int32)
    lane_count = _lanes_in_use(end, LANES, STRIPE)
    if segment >= lane_count:
        return  # a padding tile, or a decode with more tiles than lanes

    GROUP: tl.constexpr = HEADS // KV_HEADS
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    positions = first_position + tl.arange(0, QUERIES) // GROUP
    rows = tl.load(fields) + (positions - first_position)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    mask = (positions < end)[:, None] & (dims < DIM)
    query_offsets = (rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims
    queries = tl.load(qkv + query_offsets, mask, other=0.0)

    start = 0
    if WINDOW:
        start = tl.maximum(first_position + 1 - WINDOW, 0)
    best = tl.full([QUERIES, 1], NO_SCORE, tl.float32)
    mass = tl.zeros([QUERIES, 1], tl.float32)
    total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for lane in range(segment, lane_count, segments):
        log_mass, average = _attend_to_lane(
            queries=queries,
            positions=positions,
            head_cache=cache + kv_head * DIM,
            block_table=blocks + tl.load(fields + 3),
            lane=lane,
            start=start,
            end=end,
            SCALE=SCALE,
            WINDOW=WINDOW,
            KV_HEADS=KV_HEADS,
            DIM=DIM,
            KEYS=KEYS,
            LANES=LANES,
            STRIPE=STRIPE,
        )
        if partial:
            targets = ((tile_index - segment).to(tl.int64) * LANES + lane) * HEADS + heads
            tl.store(log_masses + targets, log_mass, positions < end)
            tl.store(averages + targets[:, None] * DIM + dims, average, mask)
        else:
            best, mass, total = _fold(best, mass, total, log_mass[:, None], average)
    if partial == 0:
        tl.store(out + (rows * HEADS + heads)[:, None] * DIM + dims, total / mass, mask)


@triton.jit
def merge(
    averages: tl.tensor,  # [tiles, LANES, HEADS, DIM]
    log_masses: tl.tensor,  # [tiles, LANES, HEADS]
    merges: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LANES: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Each program folds the lanes of one head of one decode. A padding row gets zeros."""
    fields = merges + tl.program_id(0) * MERGE_FIELDS
    row = tl.load(fields)
    first_tile = tl.load(fields + 1)
    is_padding = tl.load(fields + 2) == 0
    end = tl.where(is_padding, 0, tl.load(positions + row).to(tl.int32) + 1)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)

    best = tl.full([], NO_SCORE, tl.float32)
    mass = tl.zeros([], tl.float32)
    total = tl.zeros([PADDED_DIM], tl.float32)
    for lane in range(_lanes_in_use(end, LANES, STRIPE)):
        index = (first_tile * LANES + lane) * HEADS + head
        average = tl.load(averages + index * DIM + dims, dims < DIM, other=0.0)
        best, mass, total = _fold(best, mass, total, tl.load(log_masses + index), average)
    mass = tl.where(is_padding, 1.0, mass)
    tl.store(out + (row * HEADS + head) * DIM + dims, total / mass, dims < DIM)


@triton.jit
def _attend_to_lane(
    queries: tl.tensor,  # [QUERIES, PADDED_DIM]
    positions: tl.tensor,  # of the queries
    head_cache: tl.tensor,  # the key head's values in the first slot
    block_table: tl.tensor,
    lane: tl.tensor,
    start: tl.tensor,  # of the positions that any of the queries sees
    end: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    STRIPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each query, log2 of the softmax's denominator, and the average of the values.

    A query that sees none of the lane gets NO_SCORE and zeros.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full(positions.shape, NO_SCORE, tl.float32)
    mass = tl.zeros(positions.shape, tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    # These count along the lane. A pass starts at a multiple of KEYS, wherever the window does.
    lane_start = _keys_before(start, lane, LANES, STRIPE) // KEYS * KEYS
    lane_end = _keys_before(end, lane, LANES, STRIPE)
    for offset in range(lane_start, lane_end, KEYS):
        stripe = offset // STRIPE * LANES + lane
        key_positions = stripe * STRIPE + offset % STRIPE + tl.arange(0, KEYS)
        # Any other slot may hold a NaN, which a weight of zero would not hide.
        is_needed = (start <= key_positions) & (key_positions < end)
        key_blocks = tl.load(block_table + key_positions // BLOCK_SIZE, is_needed, other=0)
        slots = key_blocks * BLOCK_SIZE + key_positions % BLOCK_SIZE
        pointers = head_cache + slots[:, None] * (2 * KV_HEADS * DIM) + dims
        mask = is_needed[:, None] & (dims < DIM)
        keys = tl.load(pointers, mask, other=0.0)
        values = tl.load(pointers + KV_HEADS * DIM, mask, other=0.0)

        distances = positions[:, None] - key_positions[None, :]
        is_seen = distances >= 0
        if WINDOW:
            is_seen &= distances < WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (SCALE * LOG2_E)
        scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        decay = tl.exp2(best - new_best)
        weights = tl.exp2(scores - new_best[:, None])
        best = new_best
        mass = mass * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)
    return best + tl.log2(mass), total / mass[:, None]


@triton.jit
def _fold(
    best: tl.tensor, mass: tl.tensor, total: tl.tensor, log_mass: tl.tensor, average: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of an online softmax over the lanes, whose scores are their log masses."""
    new_best = tl.maximum(best, log_mass)
    decay = tl.exp2(best - new_best)
    weight = tl.exp2(log_mass - new_best)
    return new_best, mass * decay + weight, total * decay + average * weight


@triton.jit
def _lanes_in_use(end: tl.tensor, LANES: tl.constexpr, STRIPE: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.cdiv(end, STRIPE), LANES)


@triton.jit
def _keys_before(
    position: tl.tensor, lane: tl.tensor, LANES: tl.constexpr, STRIPE: tl.constexpr
) -> tl.tensor:
    """How many of a lane's keys lie before `position`."""
    whole_rounds = position // (LANES * STRIPE)
    into_stripe = position % (LANES * STRIPE) - lane * STRIPE
    return whole_rounds * STRIPE + tl.minimum(tl.maximum(into_stripe, 0), STRIPE)
