"""Reading tensors out of the memory of a trainer on this worker's GPU, by vLLM's IPC protocol."""

from itertools import islice

from pydantic import TypeAdapter
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.updates.receiver.chunks import ChunkWriter
from engine_worker.updates.receiver.messages import ReceivePart
from engine_worker.updates.receiver.parent import Parent
from tidegate.transfer import layouts, memory
from tidegate.transfer.handles import CudaHandle, SharedBytes, SharedChunks

_SHARED_CHUNKS = TypeAdapter(SharedChunks)


class IpcReceiver:
    """A packed update is a part for each chunk, so a tensor may go on in the next part."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._gpu = memory.gpu_id(parent.device)
        if not self._gpu:
            raise ValueError("init_info has no address, which asks for CUDA IPC; that needs a GPU")
        self.end_update()

    def receive(self, part: ReceivePart) -> str | None:
        try:
            self._read(part, _SHARED_CHUNKS.validate_json(part.shared))
        except WeightsError as error:
            self._writer.refuse(str(error))
        return self._writer.refusal

    def end_update(self) -> None:
        self._writer = ChunkWriter(self._parent)
        self._buffer_size = 0
        self._last_chunk: SharedBytes | None = None
        # Torch counts each closing of a handle, so one that is sent again isn't opened again.
        self._opened: dict[CudaHandle, Tensor] = {}

    def _read(self, part: ReceivePart, shared: SharedChunks) -> None:
        self._buffer_size = shared.buffer_size or self._buffer_size
        if part.layout == layouts.VLLM_CUT and not self._buffer_size:
            raise WeightsError("the first chunk of an update must have a chunk_capacity")
        begun = self._writer.unfinished.values()
        tensors: list[TensorInfo] = [*(each.tensor for each in begun), *part.tensors]
        sizes = [each.tensor.size - each.written for each in begun]
        sizes += [tensor.size for tensor in part.tensors]
        self._writer.expect(part.tensors, part.compared)
        if self._writer.is_refused:
            return
        every_chunk = layouts.chunks(part.layout, sizes, self._buffer_size)
        chunks = list(islice(every_chunk, len(shared.copies)))
        if len(chunks) < len(shared.copies) or chunks[-1][-1].tensor < len(tensors) - 1:
            raise WeightsError("the listed tensors are not those that start in this chunk")
        for chunk, copies in zip(chunks, shared.copies, strict=True):
            data = self._open(copies)
            if len(data) < chunk[-1].end:
                name = tensors[chunk[-1].tensor].name
                raise WeightsError(f"tensor {name} goes beyond the end of the shared memory")
            self._writer.write(tensors, chunk, data)

    def _open(self, copies: list[SharedBytes]) -> Tensor:
        if copies:
            self._last_chunk = next((each for each in copies if each.memory.gpu == self._gpu), None)
        if not self._last_chunk:
            raise WeightsError(f"the trainer shares no memory on this worker's GPU, {self._gpu}")
        handle = self._last_chunk.memory
        if handle not in self._opened:
            self._opened = {handle: memory.open_memory(handle, self._parent.device)}
        return self._opened[handle][self._last_chunk.start : self._last_chunk.end]
