"""Adapters in the form that the compiled step reads."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import numpy.typing as npt
import torch

from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Term
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.compiled.compiling import address_of, table
from engine_worker.torch_engine.compiled.decoder import MATRICES
from engine_worker.torch_engine.compiled.products import (
    BLOCK_ROWS,
    NOT_ADAPTED,
    PAIRS_PER_MATRIX,
    Adapted,
    Pair,
    Run,
)
from engine_worker.torch_engine.compiled.tiles import PANEL
from engine_worker.torch_engine.compiled.vectors import LANES

_NO_PAIR = Pair(down=0, up=0, rank=0, first_panel=0, end_panel=0)


class PanelAdapter:
    def __init__(self, loaded: LoadedAdapter, layer_count: int) -> None:
        self._pairs: list[Pair] = []  # they keep alive what the table points to
        for layer, matrix in itertools.product(range(layer_count), MATRICES):
            terms = loaded.terms.get(f"model.layers.{layer}.{matrix}", ())
            self._pairs += map(_pair_of, terms)
            self._pairs += [_NO_PAIR] * (PAIRS_PER_MATRIX - len(terms))
        self._table = table(self._pairs)
        self.address = address_of(self._table)
        self.rank = loaded.rank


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
                runs.append(Run(first_row, size, adapter.address))
                most_rank = max(most_rank, adapter.rank + -adapter.rank % LANES)
            first_row += size
    if not runs:
        return NOT_ADAPTED
    narrowed = torch.empty(len(adapters), PAIRS_PER_MATRIX, most_rank)
    return Adapted(table(runs), len(runs), narrowed, most_rank)


def _pair_of(term: Term) -> Pair:
    first_panel, skipped = divmod(term.columns.start, PANEL)
    down = _in_panels(term.a.numpy(), LANES, skipped=0)
    up = _in_panels(term.b.numpy() * np.float32(term.scale), PANEL, skipped)
    return Pair(down, up, len(term.a), first_panel, first_panel + len(up))


def _in_panels(matrix: npt.NDArray[np.float32], width: int, skipped: int) -> torch.Tensor:
    """[panels, inputs, width], with zeros for the first `skipped` outputs and after the last."""
    padding = -(skipped + len(matrix)) % width
    if skipped or padding:
        matrix = np.pad(matrix, ((skipped, padding), (0, 0)))
    panels = matrix.reshape(-1, width, matrix.shape[1]).transpose(0, 2, 1)
    aligned = torch.empty(panels.shape)
    aligned.numpy()[:] = panels  # on this thread alone, where torch's copy would start others
    return aligned
