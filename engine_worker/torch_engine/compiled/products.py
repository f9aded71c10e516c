"""Rows times a matrix, plus its bias, plus the two small products of each row's adapter."""

from typing import Annotated, Any, NamedTuple

from engine_worker.torch_engine.compiled.compiling import Floats, compiled, pointer_to
from engine_worker.torch_engine.compiled.threads import Thread, jobs
from engine_worker.torch_engine.compiled.tiles import (
    ADD,
    NO_MEMORY,
    OVERWRITE,
    PANEL,
    Memory,
    Rows,
    bfloat16_at,
    float16_at,
    moved,
    times_bfloat16,
    times_float16,
    times_float32,
    times_narrow,
)
from engine_worker.torch_engine.compiled.vectors import LANES, is_given, load, load_first, store

FLOAT32, FLOAT16, BFLOAT16 = range(3)
# This many rows stay in a core's cache while the panels pass by.
BLOCK_ROWS = 66
STAGES_PER_PRODUCT = 2  # the first only with adapters
PAIRS_PER_MATRIX = 3  # a fused matrix has the queries, keys and values


class Matrix(NamedTuple):
    panels: Floats  # [panel_count, depth, PANEL] of `value_type`
    value_type: int
    panel_count: int
    depth: int
    bias: Floats  # [outputs], or null
    outputs: int


class Pair(NamedTuple):
    """An adapter's two matrices for some of a matrix's panels. Its rank is 0 if it has none."""

    down: Floats  # [rank / LANES, depth, LANES]
    up: Floats  # [panels, rank, PANEL], scaled
    rank: int
    first_panel: int
    end_panel: int


class Run(NamedTuple):
    """Neighbouring rows with one adapter, all in one block."""

    first_row: int
    size: int
    pairs: Annotated[Any, pointer_to(Pair)]  # [the model's matrices, PAIRS_PER_MATRIX]
    memory: Annotated[Any, pointer_to(Memory)]  # where each matrix's pairs lie, and then NO_MEMORY


class Adapted(NamedTuple):
    runs: Annotated[Any, pointer_to(Run)]
    run_count: int
    narrowed: Floats  # [rows, PAIRS_PER_MATRIX, most_rank], between the two products
    most_rank: int  # a multiple of LANES


NOT_ADAPTED = Adapted(runs=0, run_count=0, narrowed=0, most_rank=0)


@compiled
def multiply(
    thread: Thread,
    rows: Rows,
    count: int,
    matrix: Matrix,
    out: Rows,
    adds: bool,
    adapted: Adapted,
    matrix_number: int,
) -> None:
    """Write the product to `out`, or add it to that."""
    first_pair = matrix_number * PAIRS_PER_MATRIX
    if adapted.run_count:
        for job in jobs(thread, adapted.run_count * PAIRS_PER_MATRIX):
            run, part = divmod(job, PAIRS_PER_MATRIX)
            _narrow(rows, matrix.depth, adapted, adapted.runs[run], first_pair, part)

    blocks = -(-count // BLOCK_ROWS)
    for job in jobs(thread, blocks * matrix.panel_count):
        block, panel = divmod(job, matrix.panel_count)
        first = block * BLOCK_ROWS
        size = min(BLOCK_ROWS, count - first)
        wanted = NO_MEMORY
        if adapted.run_count and blocks == 1:
            wanted = _share_to_fetch(adapted, matrix_number + 1, panel, matrix.panel_count)
        outputs = moved(out, first, panel * PANEL)
        _multiply_panel(moved(rows, first, 0), size, matrix, panel, outputs, adds, wanted)
        for run in range(adapted.run_count):
            if first <= adapted.runs[run].first_row < first + size:
                _widen(adapted, adapted.runs[run], first_pair, panel, out)


@compiled
def look_up(matrix: Matrix, output: int, out: Floats) -> None:
    """The weights of one output, which in an embedding is a token."""
    panel, column = divmod(output, PANEL)
    for index in range(matrix.depth):
        at = (panel * matrix.depth + index) * PANEL + column
        if matrix.value_type == FLOAT32:
            out[index] = matrix.panels[at]
        elif matrix.value_type == FLOAT16:
            out[index] = float16_at(matrix.panels, at)
        else:
            out[index] = bfloat16_at(matrix.panels, at)


@compiled
def _share_to_fetch(adapted: Adapted, matrix_number: int, panel: int, panel_count: int) -> Memory:
    """With few rows each, adapters mostly wait for memory. So the product before fetches them."""
    turn, run = divmod(panel, adapted.run_count)
    turns = -(-(panel_count - run) // adapted.run_count)
    memory = adapted.runs[run].memory[matrix_number]
    share = memory.size // turns
    return Memory(memory.address + turn * share, share)


@compiled
def _multiply_panel(
    rows: Rows, count: int, matrix: Matrix, panel: int, out: Rows, adds: bool, wanted: Memory
) -> None:
    depth = matrix.depth
    start = panel * depth * PANEL
    if matrix.value_type == FLOAT32:
        times_float32(rows, count, matrix.panels + start, depth, out, adds, wanted)
    elif matrix.value_type == FLOAT16:
        times_float16(rows, count, matrix.panels + start // 2, depth, out, adds, wanted)
    else:
        times_bfloat16(rows, count, matrix.panels + start // 2, depth, out, adds, wanted)

    if is_given(matrix.bias):
        for column in range(0, PANEL, LANES):
            output = panel * PANEL + column
            bias = load_first(matrix.bias + output, matrix.outputs - output)
            for row in range(count):
                sums = out.values + row * out.stride + column
                store(sums, load(sums) + bias)


@compiled
def _narrow(rows: Rows, depth: int, adapted: Adapted, run: Run, first_pair: int, part: int) -> None:
    pair = run.pairs[first_pair + part]
    inputs = moved(rows, run.first_row, 0)
    for column in range(0, pair.rank, LANES):
        out = moved(_narrowed(adapted, run, part), 0, column)
        times_narrow(inputs, run.size, pair.down + column * depth, depth, out, OVERWRITE, NO_MEMORY)


@compiled
def _widen(adapted: Adapted, run: Run, first_pair: int, panel: int, out: Rows) -> None:
    outputs = moved(out, run.first_row, panel * PANEL)
    for part in range(PAIRS_PER_MATRIX):
        pair = run.pairs[first_pair + part]
        if pair.first_panel <= panel < pair.end_panel:
            inputs = _narrowed(adapted, run, part)
            up = pair.up + (panel - pair.first_panel) * pair.rank * PANEL
            times_float32(inputs, run.size, up, pair.rank, outputs, ADD, NO_MEMORY)


@compiled
def _narrowed(adapted: Adapted, run: Run, part: int) -> Rows:
    every = Rows(adapted.narrowed, PAIRS_PER_MATRIX * adapted.most_rank)
    return moved(every, run.first_row, part * adapted.most_rank)
