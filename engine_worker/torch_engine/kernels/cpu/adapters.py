"""Adapters in the form that the compiled step reads."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Term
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
        self.table = table(self._pairs)
        self.address = address_of(self.table)
        self.rank = max(pair.rank for pair in self._pairs)


def adapted_rows(adapters: Sequence[PanelAdapter | None]) -> Adapted:
    """`adapters` has each row's, and must outlive the result."""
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
    runs.sort(key=lambda run: run.pairs)  # so that an adapter's later runs find it in the cache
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
