"""Decode steps as CUDA graphs, which launch a whole forward pass at once.

A graph replays fixed addresses: the weights' (a commit copies in place), the pool's, and those of one
static array into which each step's plan is copied, padded to the next size that has a graph.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from engine_worker.engines.torch.batch import Batch, blocks_for
from engine_worker.engines.torch.kernels.cuda.fused import FusedExecutor
from engine_worker.engines.torch.kernels.cuda.kernel_batch import Layout, pack
from engine_worker.engines.torch.transfer import upload

# Past this, a step's arithmetic takes longer than launching its kernels one by one.
_MOST_ROWS = 512

Forward = Callable[[], Tensor]


class GraphExecutor:
    def __init__(
        self,
        eager: FusedExecutor,
        max_num_seqs: int,
        max_model_len: int,
        capture: Callable[[Forward], Forward],
    ) -> None:
        self._eager = eager
        most = min(max_num_seqs, _MOST_ROWS)
        self._sizes = [
            size for size in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if size < most
        ] + [most]
        length = Layout(most, most, 0).fields[-1].start + most * blocks_for(max_model_len)
        self._array = torch.zeros(length, dtype=torch.int64, device=eager.model.device)
        self._replays: dict[int, Forward] = {}
        # Largest first, so that the others fit in the memory that it leaves.
        for size in reversed(self._sizes):
            layout, padding = pack(Batch.of([]), eager.tile_rows, size)
            self._array[: len(padding)] = torch.from_numpy(padding)
            self._replays[size] = capture(
                functools.partial(eager.run_all_rows, layout, self._array)
            )

    def run(self, batch: Batch) -> Tensor:
        rows, device = len(batch.tokens), self._eager.model.device
        if rows > min(len(batch.chunks), self._sizes[-1]):
            return self._eager.run(batch)
        size = self._sizes[bisect_left(self._sizes, rows)]
        _, array = pack(batch, self._eager.tile_rows, size)
        if len(array) > len(self._array):
            return self._eager.run(batch)
        self._array[: len(array)] = upload(array, device)
        hidden = self._replays[size]()
        if all(chunk.samples for chunk in batch.chunks) and len(batch.outputs) == rows:
            return hidden[:rows]
        return hidden[upload(batch.outputs, device)]


class CudaCapture:
    """Captures graphs that share their working memory, so a result lasts only until the next replay."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # compiling a kernel and setting up cuBLAS can't be captured
            self._stream.synchronize()
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = forward()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
