"""One matrix product for one row and for many.

cuBLAS picks its tile by the number of rows, and may share a sum among programs. Here one program
takes each sum from its first term to its last, in a tile that follows from the matrix alone. A long
prompt may take a larger tile, once start-up has found that it gives the same bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 64  # those of one of Hopper's matrix instructions
# A decode streams the matrix, and needs about a program for each of a large GPU's processors.
_FEWEST_PROGRAMS = 128
# So many tiles of rows go through the matrix together, so that both stay in the cache.
_TILES_PER_BAND = 16
# For 16-bit types. These are the sizes of vLLM's batch-invariant product, and take 96 KiB.
_LARGE_TILE = {"TILE_ROWS": 128, "TILE_OUTPUTS": 128, "SPAN": 64, "num_warps": 8, "num_stages": 3}


def multiply(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    large_tile: bool = False,
) -> Tensor:
    """As `F.linear`. The sums are float32, and are rounded once, to `dtype`."""
    row_count = len(rows)
    outputs, width = weight.shape
    out = rows.new_empty((row_count, outputs), dtype=dtype)
    tile = _LARGE_TILE if large_tile else _small_tile(outputs, weight.dtype)
    row_tiles = math.ceil(row_count / tile["TILE_ROWS"])
    grid = (
        min(row_tiles, _TILES_PER_BAND),
        math.ceil(outputs / tile["TILE_OUTPUTS"]),
        math.ceil(row_tiles / _TILES_PER_BAND),
    )
    multiply_tiles[grid](
        rows=rows.contiguous(),
        weight=weight,
        bias=bias,
        out=out,
        row_count=row_count,
        OUTPUTS=outputs,
        WIDTH=width,
        **tile,
    )
    return out


def _small_tile(outputs: int, dtype: torch.dtype) -> dict[str, int]:
    """The widest tile that makes enough programs. Four passes of it fit in 96 KiB."""
    tile_outputs = 128
    while tile_outputs > 32 and outputs < tile_outputs * _FEWEST_PROGRAMS:
        tile_outputs //= 2
    span_bytes = 256 if tile_outputs == 32 else 128
    return {
        "TILE_ROWS": _TILE_ROWS,
        "TILE_OUTPUTS": tile_outputs,
        "SPAN": span_bytes // dtype.itemsize,
        "num_warps": 4,
        "num_stages": 4,
    }


# Triton would compile one kernel for a single row, one for multiples of 16, and one for the rest.
@triton.jit(do_not_specialize=["row_count"])
def multiply_tiles(
    rows: tl.tensor,  # [row_count, WIDTH]
    weight: tl.tensor,  # [OUTPUTS, WIDTH]
    bias: tl.tensor,  # or None
    out: tl.tensor,  # [row_count, OUTPUTS]
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,  # columns per pass of the loop
) -> None:
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_ROWS
    if first_row >= row_count:
        return
    row_indices = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[None, :]
    row_mask = row_indices < row_count
    output_mask = outputs < OUTPUTS

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)
        input_pointers = rows + row_indices * WIDTH + columns[None, :]
        inputs = tl.load(input_pointers, row_mask & (columns < WIDTH)[None, :], other=0.0)
        weight_pointers = weight + outputs * WIDTH + columns[:, None]
        weights = tl.load(weight_pointers, output_mask & (columns < WIDTH)[:, None], other=0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, output_mask, other=0.0).to(tl.float32)
    tl.store(out + row_indices * OUTPUTS + outputs, sums, row_mask & output_mask)
