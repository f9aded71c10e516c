"""The three kernels that Python calls. Importing this compiles them, or reads them from a cache."""

from typing import Any, NamedTuple

from engine_worker.torch_engine.compiled.attention import Contexts, Layer, attend, store_row
from engine_worker.torch_engine.compiled.decoder import Step, run_decoder
from engine_worker.torch_engine.compiled.products import Adapted, Matrix, Rows, multiply
from engine_worker.torch_engine.compiled.threads import Kernel, jobs, join


class Product(NamedTuple):
    rows: Rows
    row_count: int
    matrix: Matrix
    out: Rows
    adapted: Adapted


class Attention(NamedTuple):
    layer: Layer
    stores: int  # 0 for a layer that reads an earlier one's keys and values
    contexts: Contexts
    qkv: Rows
    out: Rows
    scratch: Rows


def _product(call: Any) -> None:
    team, (rows, count, matrix, out, adapted) = call[0]
    multiply(join(team), rows, count, matrix, out, False, adapted, 0)


def _attention(call: Any) -> None:
    team, (layer, stores, contexts, qkv, out, scratch) = call[0]
    thread = join(team)
    for job in jobs(thread, contexts.piece_count * stores):
        piece = contexts.pieces[job]
        for row in range(piece.size):
            store_row(layer, piece, row, qkv)
    attend(thread, layer, contexts, qkv, out, scratch)


def _step(call: Any) -> None:
    team, step = call[0]
    run_decoder(join(team), step)


PRODUCT = Kernel(_product, Product)
ATTENTION = Kernel(_attention, Attention)
STEP = Kernel(_step, Step)
