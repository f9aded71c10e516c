"""The inner loop of every product, attention's too: a few rows times one panel, in registers.

A panel is some of a matrix's outputs, stored as [depth, outputs]. Each output is one chain of fused
multiply-adds from depth 0 up, whatever the size of the tile that it is in.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from engine_worker.torch_engine.compiled.compiling import FEATURES, Floats, compiled, numba_type
from engine_worker.torch_engine.compiled.vectors import (
    LANES,
    call_llvm,
    emit_prefetch,
    instruction,
    repeated,
    shuffled,
)

# A tile's sums take 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of NEON's 32.
PANEL = 4 * LANES if "avx512f" in FEATURES else LANES
# What a product does to its output, as the argument `adds`.
OVERWRITE, ADD = False, True
_TILE_ROWS = 6
_CACHE_LINE = 64
_PREFETCH_BYTES = 8192

_INDEX = ir.IntType(64)
_POINTER = types.CPointer(types.float32)


class Rows(NamedTuple):
    values: Floats
    stride: int  # a product writes whole panels, so its rows need room for them


class Memory(NamedTuple):
    address: int
    size: int  # in bytes


NO_MEMORY = Memory(0, 0)


def rows_of(tensor: Tensor) -> Rows:
    return Rows(tensor, tensor.stride(0))


@compiled
def moved(rows: Rows, row: int, column: int) -> Rows:
    """From this row and column on."""
    return Rows(rows.values + row * rows.stride + column, rows.stride)


class _Float32:
    """How a panel's values become float32. That is exact for each type."""

    size = 4

    def load(self, builder: ir.IRBuilder, address: ir.Value, width: int) -> ir.Value:
        return _load(builder, address, ir.VectorType(ir.FloatType(), width))

    def in_order(self, builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return sums


class _Float16(_Float32):
    size = 2

    def load(self, builder: ir.IRBuilder, address: ir.Value, width: int) -> ir.Value:
        halves = _load(builder, address, ir.VectorType(ir.HalfType(), width))
        return builder.fpext(halves, ir.VectorType(ir.FloatType(), width))


class _Bfloat16(_Float32):
    """A word holds two outputs. A shift widens the even ones, and a mask the odd ones."""

    size = 2

    def load(self, builder: ir.IRBuilder, address: ir.Value, width: int) -> ir.Value:
        words = ir.VectorType(ir.IntType(32), width // 2)
        pairs = _load(builder, address, words)
        even = builder.shl(pairs, words([16] * words.count))
        odd = builder.and_(pairs, words([-1 << 16] * words.count))
        every_lane = ir.VectorType(ir.IntType(32), width)(list(range(width)))
        both = builder.shuffle_vector(even, odd, every_lane)
        return builder.bitcast(both, ir.VectorType(ir.FloatType(), width))

    def in_order(self, builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        half = sums.type.count // 2
        return shuffled(builder, sums, [lane // 2 + lane % 2 * half for lane in range(2 * half)])


def _load(builder: ir.IRBuilder, address: ir.Value, vector_type: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=2)


def _emit_tile(
    builder: ir.IRBuilder,
    values: _Float32,
    width: int,
    inputs: list[ir.Value],
    panel: ir.Value,
    depth: ir.Value,
    wanted: ir.Value,
) -> list[ir.Value]:
    """The sums for each of the rows `inputs`.

    It prefetches the panel, or, if `wanted` is an address, `depth` cache lines from there.
    """
    floats = ir.VectorType(ir.FloatType(), width)
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in inputs]
    panel = builder.bitcast(panel, cgutils.voidptr_t)
    line_bytes = width * values.size
    is_wanted = cgutils.is_not_null(builder, wanted)
    in_panel = builder.gep(panel, [_INDEX(_PREFETCH_BYTES)])
    ahead = builder.select(is_wanted, builder.inttoptr(wanted, panel.type), in_panel)
    pace = builder.select(is_wanted, _INDEX(_CACHE_LINE), _INDEX(line_bytes))
    with cgutils.for_range(builder, depth) as loop:
        next_lines = builder.gep(ahead, [builder.mul(loop.index, pace)])
        for offset in range(0, line_bytes, _CACHE_LINE):
            emit_prefetch(builder, builder.gep(next_lines, [_INDEX(offset)]))
        line = builder.gep(panel, [builder.mul(loop.index, _INDEX(line_bytes))])
        weights = values.load(builder, line, width)
        for row, so_far in zip(inputs, sums, strict=True):
            factor = repeated(builder, builder.load(builder.gep(row, [loop.index])), width)
            terms = factor, weights, builder.load(so_far)
            builder.store(call_llvm(builder, f"llvm.fma.v{width}f32", floats, *terms), so_far)
    return [values.in_order(builder, builder.load(each)) for each in sums]


def _panel_product(values: _Float32, width: int) -> Callable[..., None]:
    rows_type = numba_type(Rows)
    integer = types.int64

    @instruction(
        types.void(rows_type, integer, _POINTER, integer, rows_type, types.boolean, integer)
    )
    def multiply_tile(builder: ir.IRBuilder, *given: ir.Value) -> None:
        """It has code for each number of rows."""
        rows, count, panel, depth, out, adds, wanted = given

        def row_of(some_rows: ir.Value, row: int) -> ir.Value:
            start, stride = cgutils.unpack_tuple(builder, some_rows)
            return builder.gep(start, [builder.mul(stride, _INDEX(row))])

        for size in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", count, _INDEX(size))):
                inputs = [row_of(rows, row) for row in range(size)]
                tile = _emit_tile(builder, values, width, inputs, panel, depth, wanted)
                for row, sums in enumerate(tile):
                    _emit_store(builder, row_of(out, row), sums, adds)

    @compiled
    def multiply_panel(
        rows: Rows, count: int, panel: Floats, depth: int, out: Rows, adds: bool, wanted: Memory
    ) -> None:
        """Write [count, depth] times the panel to `out`, or add it to that.

        Only the first tile waits for the panel to come from memory, so the others fetch `wanted`.
        """
        for row in range(0, count, _TILE_ROWS):
            fetched = (row // _TILE_ROWS - 1) * depth * _CACHE_LINE
            address = wanted.address + fetched if 0 <= fetched < wanted.size else 0
            size = min(_TILE_ROWS, count - row)
            multiply_tile(
                moved(rows, row, 0), size, panel, depth, moved(out, row, 0), adds, address
            )

    return multiply_panel


def _emit_store(builder: ir.IRBuilder, out: ir.Value, sums: ir.Value, adds: ir.Value) -> None:
    target = builder.bitcast(out, sums.type.as_pointer())
    with builder.if_else(adds) as (adding, replacing):
        with adding:
            builder.store(builder.fadd(builder.load(target, align=4), sums), target, align=4)
        with replacing:
            builder.store(sums, target, align=4)


@instruction(types.float32(_POINTER, types.int64))
def float16_at(builder: ir.IRBuilder, values: ir.Value, index: ir.Value) -> ir.Value:
    halves = builder.bitcast(values, ir.HalfType().as_pointer())
    return builder.fpext(builder.load(builder.gep(halves, [index])), ir.FloatType())


@instruction(types.float32(_POINTER, types.int64))
def bfloat16_at(builder: ir.IRBuilder, values: ir.Value, index: ir.Value) -> ir.Value:
    halves = builder.bitcast(values, ir.IntType(16).as_pointer())
    word = builder.zext(builder.load(builder.gep(halves, [index])), ir.IntType(32))
    return builder.bitcast(builder.shl(word, word.type(16)), ir.FloatType())


times_float32 = _panel_product(_Float32(), PANEL)
times_float16 = _panel_product(_Float16(), PANEL)
times_bfloat16 = _panel_product(_Bfloat16(), PANEL)
# For a panel of only LANES outputs.
times_narrow = times_float32 if PANEL == LANES else _panel_product(_Float32(), LANES)
