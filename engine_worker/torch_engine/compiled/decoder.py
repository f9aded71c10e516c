"""A whole step of the Llama-family decoder. families/llama.py has the same in torch."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from engine_worker.torch_engine.compiled.attention import Contexts, Layer, Piece, attend, store_row
from engine_worker.torch_engine.compiled.compiling import Floats, Integers, compiled, pointer_to
from engine_worker.torch_engine.compiled.products import (
    STAGES_PER_PRODUCT,
    Adapted,
    Matrix,
    look_up,
    multiply,
)
from engine_worker.torch_engine.compiled.threads import Thread, jobs
from engine_worker.torch_engine.compiled.tiles import ADD, OVERWRITE, Rows
from engine_worker.torch_engine.compiled.vectors import (
    LANES,
    copy,
    exp,
    is_given,
    load_first,
    multiply_add,
    store_first,
    total,
    vector_of,
)

# By these names, in this order, each layer's matrices are numbered for adapters.
MATRICES = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
_MATRIX_COUNT = len(MATRICES)


class DecoderLayer(NamedTuple):
    qkv: Matrix
    output: Matrix
    gate_up: Matrix
    down: Matrix
    attention_norm: Floats
    mlp_norm: Floats
    query_norm: Floats  # or null
    key_norm: Floats
    attention: Layer
    contexts: int  # which of the step's


class Decoder(NamedTuple):
    embeddings: Matrix
    layers: Annotated[Any, pointer_to(DecoderLayer)]
    layer_count: int
    width: int
    final_norm: Floats
    eps: float
    frequencies: Floats  # RoPE's
    rope_gain: float


class Buffers(NamedTuple):
    residual: Rows
    kept: Rows  # the residual of the output rows
    normed: Rows
    qkv: Rows
    attended: Rows
    gate_up: Rows
    angles: Rows  # RoPE's cosines, then its sines
    scratch: Rows


class Step(NamedTuple):
    decoder: Decoder
    buffers: Buffers
    row_count: int
    tokens: Integers
    positions: Integers
    contexts: Annotated[Any, pointer_to(Contexts)]
    adapted: Adapted
    outputs: Integers  # the rows whose hidden states are wanted
    output_count: int
    adapted_outputs: Adapted
    hidden: Rows  # where those go


def most_stages(layer_count: int) -> int:
    """Keep it in step with `run_decoder`, which has counters for no more."""
    # Besides its products, a layer norms twice, rotates, attends and activates.
    per_layer = _MATRIX_COUNT * STAGES_PER_PRODUCT + 5
    # A step also embeds, picks the output rows and norms them.
    return layer_count * per_layer + 3


@compiled
def run_decoder(thread: Thread, step: Step) -> None:
    decoder = step.decoder
    residual, kept, normed, qkv, attended, gate_up, angles, scratch = step.buffers
    count = step.row_count
    adapted = step.adapted
    for row in jobs(thread, count):
        look_up(decoder.embeddings, step.tokens[row], residual.values + row * residual.stride)
        _find_angles(decoder, step.positions[row], angles.values + row * angles.stride)
    for number in range(decoder.layer_count):
        layer = decoder.layers[number]
        contexts = step.contexts[layer.contexts]
        matrix = number * _MATRIX_COUNT

        _norm_rows(thread, decoder, residual, count, layer.attention_norm, normed)
        multiply(thread, normed, count, layer.qkv, qkv, OVERWRITE, adapted, matrix)
        for job in jobs(thread, contexts.piece_count):
            _rotate_and_store(layer, contexts.pieces[job], qkv, angles, decoder.eps)
        attend(thread, layer.attention, contexts, qkv, attended, scratch)

        if number == decoder.layer_count - 1:
            # All of the KV is stored by now, so only the output rows need the remaining work.
            count = step.output_count
            for row in jobs(thread, count):
                _copy_row(kept, row, residual, step.outputs[row], decoder.width)
                _copy_row(qkv, row, attended, step.outputs[row], layer.output.depth)
            residual, attended, adapted = kept, qkv, step.adapted_outputs
        multiply(thread, attended, count, layer.output, residual, ADD, adapted, matrix + 1)

        _norm_rows(thread, decoder, residual, count, layer.mlp_norm, normed)
        multiply(thread, normed, count, layer.gate_up, gate_up, OVERWRITE, adapted, matrix + 2)
        for row in jobs(thread, count):
            _activate(gate_up.values + row * gate_up.stride, layer.down.depth)
        multiply(thread, gate_up, count, layer.down, residual, ADD, adapted, matrix + 3)
    _norm_rows(thread, decoder, residual, count, decoder.final_norm, step.hidden)


@compiled
def _find_angles(decoder: Decoder, position: int, out: Floats) -> None:
    """An angle is a float32, as in training. A float32 cosine of it might vary by processor."""
    half = decoder.layers[0].attention.head_dim // 2
    for index in range(half):
        angle = np.float64(np.float32(position) * decoder.frequencies[index])
        out[index] = math.cos(angle) * decoder.rope_gain
        out[half + index] = math.sin(angle) * decoder.rope_gain


@compiled
def _copy_row(target: Rows, target_row: int, source: Rows, source_row: int, width: int) -> None:
    values = source.values + source_row * source.stride
    copy(target.values + target_row * target.stride, values, width)


@compiled
def _norm_rows(
    thread: Thread, decoder: Decoder, rows: Rows, count: int, weight: Floats, out: Rows
) -> None:
    for row in jobs(thread, count):
        values = rows.values + row * rows.stride
        _norm(values, decoder.width, weight, decoder.eps, out.values + row * out.stride)


@compiled
def _norm(values: Floats, width: int, weight: Floats, eps: float, out: Floats) -> None:
    squares = vector_of(0)
    for column in range(0, width, LANES):
        some = load_first(values + column, width - column)
        squares = multiply_add(some, some, squares)
    factor = 1 / math.sqrt(np.float64(total(squares)) / width + eps)
    for column in range(0, width, LANES):
        left = width - column
        normed = load_first(values + column, left) * factor * load_first(weight + column, left)
        store_first(out + column, normed, left)


@compiled
def _rotate_and_store(
    layer: DecoderLayer, piece: Piece, qkv: Rows, angles: Rows, eps: float
) -> None:
    attention = layer.attention
    head_dim = attention.head_dim
    for row in range(piece.first_row, piece.first_row + piece.size):
        for number in range(attention.heads + attention.kv_heads):
            head = qkv.values + row * qkv.stride + number * head_dim
            norm = layer.query_norm if number < attention.heads else layer.key_norm
            if is_given(norm):
                _norm(head, head_dim, norm, eps, head)
            _rotate(head, head_dim // 2, angles.values + row * angles.stride)
        store_row(attention, piece, row - piece.first_row, qkv)


@compiled
def _rotate(head: Floats, half: int, angles: Floats) -> None:
    for column in range(0, half, LANES):
        left = half - column
        first = load_first(head + column, left)
        second = load_first(head + half + column, left)
        cos = load_first(angles + column, left)
        sin = load_first(angles + half + column, left)
        store_first(head + column, first * cos - second * sin, left)
        store_first(head + half + column, second * cos + first * sin, left)


@compiled
def _activate(gate_up: Floats, half: int) -> None:
    """The first half becomes its SiLU, times the second half."""
    for column in range(0, half, LANES):
        left = half - column
        gate = load_first(gate_up + column, left)
        up = load_first(gate_up + half + column, left)
        store_first(gate_up + column, gate / (1 + exp(0 - gate)) * up, left)
