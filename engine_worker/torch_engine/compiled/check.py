"""The kernels prove themselves on this processor before a worker relies on them."""

import functools
from array import array

import torch
import torch.nn.functional as F

from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.torch_engine.compiled.attention import Contexts, Layer, Piece, scratch_size
from engine_worker.torch_engine.compiled.compiling import table
from engine_worker.torch_engine.compiled.kernels import ATTENTION, Attention
from engine_worker.torch_engine.compiled.matrices import PanelMatrix
from engine_worker.torch_engine.compiled.tiles import rows_of


@functools.cache
def check_kernels() -> None:
    """Raises RuntimeError."""
    _check_products()
    _check_attention()


def _check_products() -> None:
    # Small multiples of a quarter, so that every product and sum is exact.
    weight = (torch.arange(70.0 * 24).reshape(70, 24) % 17 - 8) / 4
    rows = (torch.arange(7.0 * 24).reshape(7, 24) % 5 - 2) / 2
    bias = torch.arange(70.0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        matrix = PanelMatrix.taking(weight.to(dtype, copy=True))
        if not F.linear(rows, matrix, bias).equal(F.linear(rows, weight, bias)):
            raise RuntimeError(f"the product with a matrix of {dtype} is wrong")


def _check_attention() -> None:
    count = 20
    head_dim = 24
    qkv = torch.randn(count, 3 * head_dim, generator=torch.Generator().manual_seed(0))
    cache = torch.empty(2 * BLOCK_SIZE, 2, head_dim)
    blocks = array("q", [1, 0])
    attended = torch.empty(count, head_dim)
    task = Attention(
        layer=Layer(cache, 1, 1, head_dim, head_dim**-0.5, window=count, softcap=0, sinks=0),
        stores=1,
        contexts=Contexts(table([Piece(0, count, 0, blocks)]), 1, torch.arange(count) + 1),
        qkv=rows_of(qkv),
        out=rows_of(attended),
        scratch=rows_of(torch.empty(1, scratch_size(1, 1, head_dim))),
    )
    ATTENTION.run(task, stages=2, threads=1)
    queries, keys, values = qkv.chunk(3, 1)
    expected = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    if not torch.allclose(attended, expected, atol=1e-5):
        raise RuntimeError("attention is wrong")
