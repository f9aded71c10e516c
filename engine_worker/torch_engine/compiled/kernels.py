"""The three kernels that Python calls. Importing this compiles them, or reads them from a cache."""

from typing import Any, NamedTuple

from engine_worker.torch_engine.compiled.attention import Contexts, Layer, attend, store_row
from engine_worker.torch_engine.compiled.compiling import Integers
from engine_worker.torch_engine.compiled.decoder import Step, run_decoder
from engine_worker.torch_engine.compiled.products import Adapted, Matrix, multiply
from engine_worker.torch_engine.compiled.threads import Kernel, jobs, join
from engine_worker.torch_engine.compiled.tiles import OVERWRITE, Rows, moved


class Product(NamedTuple):
    """A stack of matrices, such as a layer's experts, each with its own run of the rows."""

    rows: Rows
    first_matrix: Matrix
    matrix_count: int
    matrix_words: int  # how far apart they lie, in units of 4 bytes
    ends: Integers  # the end of each one's rows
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
    team, (rows, first_matrix, matrix_count, matrix_words, ends, out, adapted) = call[0]
    thread = join(team)
    start = 0
    for number in range(matrix_count):
        if ends[number] > start:
            matrix = Matrix(first_matrix.panels + number * matrix_words, *first_matrix[1:])
            inputs = moved(rows, start, 0)
            outputs = moved(out, start, 0)
            multiply(thread, inputs, ends[number] - start, matrix, outputs, OVERWRITE, adapted, 0)
            start = ends[number]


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
