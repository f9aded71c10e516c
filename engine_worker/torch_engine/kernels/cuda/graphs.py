"""Decode steps as CUDA graphs, which launch a whole forward pass at once.

A graph reads the same addresses at every replay. The parameters never move, because a commit copies
in place, and neither does the pool. Each step's batch is padded to the next size that has a graph,
and copied into a static array for each kind of layer. Steps with adapters have graphs of their own,
which read each row's slot from one more such array.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from engine_worker.scheduling.step import blocks_for
from engine_worker.torch_engine.adapters.slots import InSlots, Slots
from engine_worker.torch_engine.adapters.step import BASE
from engine_worker.torch_engine.batch import Batch, Indices
from engine_worker.torch_engine.families.model import Model
from engine_worker.torch_engine.kernels.cuda.fused import FusedExecutor, tokens_in
from engine_worker.torch_engine.kernels.cuda.kernel_batch import KernelBatch, Layout
from engine_worker.torch_engine.layers import LayerKind
from engine_worker.torch_engine.pool import small_pool
from engine_worker.torch_engine.transfer import stream_for, upload

# With more rows than this, a step's arithmetic takes longer than launching its kernels one by one,
# so a graph would gain nothing.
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
        self._capture = capture
        largest = min(max_num_seqs, _MOST_ROWS)
        self._sizes = _graph_sizes(largest)

        largest_layout = Layout(rows=largest, decodes=largest, prefill_tiles=0)
        blocks_start = largest_layout.fields[-1].start
        self._length = blocks_start + largest * blocks_for(max_model_len)
        self._static_arrays = {
            kind: torch.zeros(self._length, dtype=torch.int64, device=eager.model.device)
            for kind in eager.tiles
        }

        self._row_slots = torch.full([largest], BASE, device=eager.model.device)
        self._replays = self._capture_each_size(eager.run_all_rows)
        self._adapted_replays: dict[int, dict[int, Forward]] = {}  # by rank, then by size

    @property
    def without_graphs(self) -> FusedExecutor:
        return self._eager

    def capture_adapters(self, slots: Slots) -> None:
        """Until then, a step with adapters runs without a graph."""
        self._adapted_replays = {
            rank: self._capture_each_size(
                functools.partial(_run_adapted, self._eager, slots, self._row_slots, rank)
            )
            for rank in reversed(slots.ranks)
        }

    def forget_adapters(self) -> None:
        self._adapted_replays = {}

    def run(self, batch: Batch) -> Tensor:
        rows = len(batch.tokens)
        has_prefill = rows > len(batch.chunks)
        replays = self._replays_for(batch)
        if has_prefill or batch.has_images or rows > self._sizes[-1] or not replays:
            return self._eager.run(batch)

        size = self._sizes[bisect_left(self._sizes, rows)]
        packed = self._eager.pack(batch, pad_to=size)
        if any(len(array) > self._length for _, array in packed.values()):
            return self._eager.run(batch)

        batch.carry_into(tokens_in(self._fill_static_arrays(packed)))
        if isinstance(batch.adapters, InSlots):
            self._row_slots[:rows] = batch.adapters.row_slots
        hidden = replays[size]()  # [size, hidden]
        # Usually every row samples and none scores a prompt. Then the outputs are the first rows,
        # in order, and a slice saves uploading their indices.
        if all(chunk.samples for chunk in batch.chunks) and len(batch.outputs) == rows:
            return hidden[:rows]
        return hidden[upload(batch.outputs, hidden.device)]

    def _replays_for(self, batch: Batch) -> dict[int, Forward] | None:
        if isinstance(batch.adapters, InSlots):
            return self._adapted_replays.get(batch.adapters.rank)
        return None if batch.adapters else self._replays

    def _capture_each_size(
        self, run: Callable[[dict[LayerKind, KernelBatch]], Tensor]
    ) -> dict[int, Forward]:
        # The largest graph is captured first, so that the others fit in the memory that it used.
        replays = {}
        for size in reversed(self._sizes):
            # Capturing runs the model. A batch of nothing but padding leaves the pool untouched.
            padding = self._fill_static_arrays(self._eager.pack(Batch.of([]), pad_to=size))
            replays[size] = self._capture(functools.partial(run, padding))
        return replays

    def _fill_static_arrays(
        self, packed: dict[LayerKind, tuple[Layout, Indices]]
    ) -> dict[LayerKind, KernelBatch]:
        views = {}
        for kind, (layout, array) in packed.items():
            static_array = self._static_arrays[kind]
            static_array[: len(array)] = upload(array, static_array.device)
            views[kind] = layout.view(static_array)
        return views


def _run_adapted(
    eager: FusedExecutor,
    slots: Slots,
    row_slots: Tensor,
    rank: int,
    packed: dict[LayerKind, KernelBatch],
) -> Tensor:
    """`InSlots` is made within the graph, so that each replay reads `row_slots` again."""
    rows = len(tokens_in(packed))
    return eager.run_all_rows(packed, InSlots(slots, row_slots[:rows], rank))


def waits_for_the_gpu(model: Model, rows: int) -> bool:
    """Whether so many decodes do, which no graph can hold. A failed capture may keep its memory.

    The test is a setting of the whole process, so no other thread may use the GPU meanwhile.
    """
    eager = FusedExecutor(model, small_pool(model, blocks=1))
    forward = functools.partial(eager.run_all_rows, eager.upload(Batch.of([]), pad_to=rows))
    forward()  # a first run may wait while it sets things up
    torch.cuda.set_sync_debug_mode("error")
    try:
        forward()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _graph_sizes(largest: int) -> list[int]:
    """The numbers of rows that get a graph, in ascending order."""
    candidates = [1, 2, 4, 8, 16, 24, *range(32, largest, 16)]
    smaller = [size for size in candidates if size < largest]
    return [*smaller, largest]


class CudaCapture:
    """Captures a forward pass as a graph, and returns a function that replays it.

    All the graphs share their working memory, so a result lasts only until the next replay of any.
    """

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = stream_for("graphs", torch.device("cuda", torch.cuda.current_device()))

    def __call__(self, forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Compiling a kernel and setting up cuBLAS can't be captured, so a first run does them.
            forward()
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
