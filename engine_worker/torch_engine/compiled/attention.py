"""Attention over the pool, for decodes and prefills alike.

A context is cut at every multiple of SEGMENT positions. A query takes the segments in order, and
keeps its highest score, its weights' sum and its weighted values so far. A position that it doesn't
see has a weight of exactly 0. So its sums are the same whichever rows share its job.

A block of the pool has a page of keys for each head, [head_dim, BLOCK_SIZE], and then a page of
values for each, [BLOCK_SIZE, head_dim].
"""

import math
from typing import Annotated, Any, NamedTuple

from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.compiled.compiling import Floats, Integers, compiled, pointer_to
from engine_worker.torch_engine.compiled.threads import Thread, jobs
from engine_worker.torch_engine.compiled.tiles import (
    ADD,
    NO_MEMORY,
    OVERWRITE,
    PANEL,
    Rows,
    times_float32,
)
from engine_worker.torch_engine.compiled.vectors import (
    LANES,
    copy,
    exp,
    is_given,
    keep_lanes,
    larger,
    largest,
    load,
    load_first,
    multiply_add,
    prefetch,
    store,
    store_first,
    total,
    vector_of,
)

SEGMENT = 128
PIECE_ROWS = 32  # they share one copy of each segment
_LOWEST_SCORE = -1e38
assert BLOCK_SIZE == LANES


class Layer(NamedTuple):
    cache: Floats
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    softcap: float  # or 0
    sinks: Floats  # [heads], or null


class Piece(NamedTuple):
    """Up to PIECE_ROWS rows of one chunk."""

    first_row: int
    size: int
    first_position: int
    blocks: Integers


class Contexts(NamedTuple):
    """What a step's rows see in the layers with one window."""

    pieces: Annotated[Any, pointer_to(Piece)]
    piece_count: int
    ends: Integers  # for each row, the position after the last that it sees


class _Sums(NamedTuple):
    """A job's working memory. It has a query for each of its rows, and each head of its group."""

    size: int
    width: int  # head_dim, in whole panels
    queries: Floats  # [size, width]
    weighted: Floats  # [size, width]
    highest: Floats  # [size, LANES], the same in each lane
    mass: Floats  # [size, LANES], to be added up
    weights: Floats  # [size, SEGMENT]: one segment's scores, and then their weights
    panels: Floats  # one segment's keys, and then its values


def scratch_size(heads: int, kv_heads: int, head_dim: int) -> int:
    """How many floats each thread needs."""
    width = head_dim + -head_dim % PANEL
    return PIECE_ROWS * heads // kv_heads * (2 * width + 2 * LANES + SEGMENT) + SEGMENT * width


@compiled
def store_row(layer: Layer, piece: Piece, row: int, qkv: Rows) -> None:
    """Put the keys and values of one of the piece's rows in the pool."""
    head_dim = layer.head_dim
    position = piece.first_position + row
    slot = position % BLOCK_SIZE
    keys = qkv.values + (piece.first_row + row) * qkv.stride + layer.heads * head_dim
    key_pages = _page(layer, piece, position, 0)
    for component in range(layer.kv_heads * head_dim):
        key_pages[component * BLOCK_SIZE + slot] = keys[component]
    for head in range(layer.kv_heads, 2 * layer.kv_heads):
        page = _page(layer, piece, position, head)
        copy(page + slot * head_dim, keys + head * head_dim, head_dim)


@compiled
def attend(
    thread: Thread, layer: Layer, contexts: Contexts, qkv: Rows, out: Rows, scratch: Rows
) -> None:
    """One stage. `scratch` has a row for each thread."""
    memory = scratch.values + thread.number * scratch.stride
    for job in jobs(thread, layer.kv_heads * contexts.piece_count):
        kv_head, number = divmod(job, contexts.piece_count)
        piece = contexts.pieces[number]
        ends = contexts.ends + piece.first_row
        sums = _begin(layer, piece, kv_head, qkv, memory)
        first = max(0, piece.first_position + 1 - layer.window)
        end = ends[piece.size - 1]
        for segment in range(first - first % SEGMENT, end, SEGMENT):
            start = max(first, segment)
            stop = min(end, segment + SEGMENT)
            _score(layer, piece, kv_head, sums, start, stop)
            _weigh(layer, piece, ends, sums, start, stop)
            _add_values(layer, piece, kv_head, sums, start, stop, end)
        _finish(layer, piece, kv_head, sums, out)


@compiled
def _page(layer: Layer, piece: Piece, position: int, number: int) -> Floats:
    block = piece.blocks[position // BLOCK_SIZE]
    return layer.cache + (block * 2 * layer.kv_heads + number) * BLOCK_SIZE * layer.head_dim


@compiled
def _begin(layer: Layer, piece: Piece, kv_head: int, qkv: Rows, memory: Floats) -> _Sums:
    group = layer.heads // layer.kv_heads
    count = piece.size * group
    width = layer.head_dim + -layer.head_dim % PANEL
    weighted = memory + count * width
    highest = weighted + count * width
    mass = highest + count * LANES
    weights = mass + count * LANES
    sums = _Sums(count, width, memory, weighted, highest, mass, weights, weights + count * SEGMENT)

    for query in range(count):
        head = kv_head * group + query % group
        given = qkv.values + (piece.first_row + query // group) * qkv.stride + head * layer.head_dim
        for column in range(0, width, LANES):
            scaled = load_first(given + column, layer.head_dim - column) * layer.scale
            store(sums.queries + query * width + column, scaled)
            store(weighted + query * width + column, 0)
        # A sink is a first score, which has no value.
        has_sink = is_given(layer.sinks)
        store(highest + query * LANES, layer.sinks[head] if has_sink else _LOWEST_SCORE)
        store(mass + query * LANES, 1 / LANES if has_sink else 0)
    return sums


@compiled
def _score(layer: Layer, piece: Piece, kv_head: int, sums: _Sums, start: int, stop: int) -> None:
    """The scores from `start` to `stop`. Others in the same panels get any values."""
    depth = layer.head_dim
    queries = Rows(sums.queries, sums.width)
    for first in range(start - start % PANEL, stop, PANEL):
        for position in range(first, first + PANEL, BLOCK_SIZE):
            # Only the blocks from `start` to `stop` are sure to be the sequence's.
            own = min(max(position, start), stop - 1)
            keys = _page(layer, piece, own, kv_head)
            values = _page(layer, piece, own, layer.kv_heads + kv_head)
            target = sums.panels + (position - first)
            for component in range(depth):
                prefetch(values + component * BLOCK_SIZE)
                store(target + component * PANEL, load(keys + component * BLOCK_SIZE))
        scores = Rows(sums.weights + first % SEGMENT, SEGMENT)
        times_float32(queries, sums.size, sums.panels, depth, scores, OVERWRITE, NO_MEMORY)


@compiled
def _weigh(layer: Layer, piece: Piece, ends: Integers, sums: _Sums, start: int, stop: int) -> None:
    """Turn scores into weights, and shrink what came before if one of them is the highest yet."""
    group = layer.heads // layer.kv_heads
    segment = start - start % SEGMENT
    columns = range(start % SEGMENT - start % LANES, stop - segment, LANES)
    for query in range(sums.size):
        row = query // group
        first_seen = max(0, piece.first_position + row + 1 - layer.window - segment)
        end_seen = ends[row] - segment
        weights = sums.weights + query * SEGMENT
        before = load(sums.highest + query * LANES)

        highest = before
        for column in columns:
            scores = load(weights + column)
            if layer.softcap:
                scores = layer.softcap - 2 * layer.softcap / (exp(scores * (2 / layer.softcap)) + 1)
            if column < first_seen or column + LANES > end_seen:
                scores = keep_lanes(scores, first_seen - column, end_seen - column, -math.inf)
            store(weights + column, scores)
            highest = larger(highest, scores)
        highest = vector_of(largest(highest))
        store(sums.highest + query * LANES, highest)

        shrinking = exp(before - highest)
        for column in range(query * sums.width, (query + 1) * sums.width, LANES):
            store(sums.weighted + column, load(sums.weighted + column) * shrinking)
        mass = vector_of(0)
        for column in columns:
            weight = exp(load(weights + column) - highest)
            store(weights + column, weight)
            mass = mass + weight
        so_far = sums.mass + query * LANES
        store(so_far, multiply_add(load(so_far), shrinking, mass))


@compiled
def _add_values(
    layer: Layer, piece: Piece, kv_head: int, sums: _Sums, start: int, stop: int, end: int
) -> None:
    head_dim = layer.head_dim
    weights = Rows(sums.weights + start % SEGMENT, SEGMENT)
    for column in range(0, head_dim, PANEL):
        for position in range(start, stop):
            offset = position % BLOCK_SIZE * head_dim + column
            values = _page(layer, piece, position, layer.kv_heads + kv_head) + offset
            next_keys = _page(layer, piece, min(position + SEGMENT, end - 1), kv_head) + offset
            target = sums.panels + (position - start) * PANEL
            for lane in range(0, PANEL, LANES):
                prefetch(next_keys + lane)
                store(target + lane, load_first(values + lane, head_dim - column - lane))
        weighted = Rows(sums.weighted + column, sums.width)
        times_float32(weights, sums.size, sums.panels, stop - start, weighted, ADD, NO_MEMORY)


@compiled
def _finish(layer: Layer, piece: Piece, kv_head: int, sums: _Sums, out: Rows) -> None:
    group = layer.heads // layer.kv_heads
    for query in range(sums.size):
        head = kv_head * group + query % group
        target = (
            out.values + (piece.first_row + query // group) * out.stride + head * layer.head_dim
        )
        mass = total(load(sums.mass + query * LANES))
        for column in range(0, layer.head_dim, LANES):
            average = load(sums.weighted + query * sums.width + column) / mass
            store_first(target + column, average, layer.head_dim - column)
