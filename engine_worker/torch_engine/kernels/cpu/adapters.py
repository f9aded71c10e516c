"""Adapters in the form that the compiled step reads."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Term
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.compiled.compiling import table
from engine_worker.torch_engine.compiled.decoder import MATRICES
from engine_worker.torch_engine.compiled.products import (
    BLOCK_ROWS,
    NOT_ADAPTED,
    PAIRS_PER_MATRIX,
    Adapted,
    Pair,
    Run,
)
from engine_worker.torch_engine.compiled.tiles import NO_MEMORY, PANEL, Memory
from engine_worker.torch_engine.compiled.vectors import LANES

_Floats = npt.NDArray[np.float32]
_NO_PAIR = Pair(down=0, up=0, rank=0, first_panel=0, end_panel=0)


class PanelAdapter:
    def __init__(self, loaded: LoadedAdapter, layer_count: int) -> None:
        self._tensors: list[Tensor] = []  # one for each matrix's pairs
        pairs = []
        for layer, matrix in itertools.product(range(layer_count), MATRICES):
            terms = loaded.terms.get(f"model.layers.{layer}.{matrix}", ())
            pairs += self._store(terms)
            pairs += [_NO_PAIR] * (PAIRS_PER_MATRIX - len(terms))
        self.pairs = table(pairs)
        stored = [Memory(tensor.data_ptr(), tensor.nbytes) for tensor in self._tensors]
        self.memory = table([*stored, NO_MEMORY])
        self.rank = loaded.rank

    def _store(self, terms: tuple[Term, ...]) -> list[Pair]:
        downs = [_in_panels(term.a.numpy(), LANES, skipped=0) for term in terms]
        ups = [_up_panels(term) for term in terms]
        tensor = torch.empty(sum(panels.size for panels in downs + ups))
        self._tensors.append(tensor)
        addresses = _copy_end_to_end(downs + ups, tensor)

        pairs = []
        for number, (term, up) in enumerate(zip(terms, ups, strict=True)):
            first = term.columns.start // PANEL
            down_address, up_address = addresses[number :: len(terms)]
            pairs.append(Pair(down_address, up_address, len(term.a), first, first + len(up)))
        return pairs


def grouped_by_adapter(batch: Batch) -> Batch:
    """The same outputs, from rows in an order that has each adapter read only once."""
    in_order = sorted(batch.chunk_rows(), key=lambda each: id(each[0].adapter))
    rows = np.concatenate([np.arange(rows.start, rows.stop) for _, rows in in_order])
    chunks = [chunk for chunk, _ in in_order]
    return replace(
        batch,
        chunks=chunks,
        offsets=[0, *itertools.accumulate(chunk.end - chunk.start for chunk in chunks)],
        tokens=batch.tokens[rows],
        positions=batch.positions[rows],
        outputs=np.argsort(rows)[batch.outputs],
    )


def adapted_step(batch: Batch) -> tuple[Adapted, Adapted]:
    """For all rows, and for the output rows. The batch must outlive them."""
    of_rows: list[PanelAdapter | None] = []
    for chunk in batch.chunks:
        weights = cast("PanelAdapter", chunk.adapter.weights) if chunk.adapter else None
        of_rows += [weights] * (chunk.end - chunk.start)
    return _adapted_rows(of_rows), _adapted_rows([of_rows[row] for row in batch.outputs])


def _adapted_rows(adapters: Sequence[PanelAdapter | None]) -> Adapted:
    runs = []
    most_rank = 0
    for block in range(0, len(adapters), BLOCK_ROWS):
        first_row = block
        for adapter, rows in itertools.groupby(adapters[block : block + BLOCK_ROWS]):
            size = len(list(rows))
            if adapter:
                runs.append(Run(first_row, size, adapter.pairs, adapter.memory))
                most_rank = max(most_rank, adapter.rank + -adapter.rank % LANES)
            first_row += size
    if not runs:
        return NOT_ADAPTED
    narrowed = torch.empty(len(adapters), PAIRS_PER_MATRIX, most_rank)
    return Adapted(table(runs), len(runs), narrowed, most_rank)


def _up_panels(term: Term) -> _Floats:
    scaled = term.b.numpy() * np.float32(term.scale)
    return _in_panels(scaled, PANEL, skipped=term.columns.start % PANEL)


def _in_panels(matrix: _Floats, width: int, skipped: int) -> _Floats:
    """[panels, inputs, width], with zeros for the first `skipped` outputs and after the last."""
    padding = -(skipped + len(matrix)) % width
    if skipped or padding:
        matrix = np.pad(matrix, ((skipped, padding), (0, 0)))
    return matrix.reshape(-1, width, matrix.shape[1]).transpose(0, 2, 1)


def _copy_end_to_end(arrays: list[_Floats], target: Tensor) -> list[int]:
    """Returns their addresses. Numpy copies on this thread, where torch would start others."""
    values = target.numpy()
    addresses = []
    start = 0
    for array in arrays:
        values[start : start + array.size].reshape(array.shape)[:] = array
        addresses.append(target.data_ptr() + start * values.itemsize)
        start += array.size
    return addresses
