"""The arena in which parameters that never move are staged, and where it lives: `--staging`."""

import logging
import subprocess
import sys
import threading
from dataclasses import dataclass, replace

import orjson
import torch
from pydantic import TypeAdapter

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import StartupError
from engine_worker.torch_engine.device import GIB
from engine_worker.torch_engine.host_memory import tightest_limit
from engine_worker.torch_engine.parameters.pinning import pin, unpin
from tidegate.transfer.handles import CudaHandle, Handle
from tidegate.transfer.memory import SharedMemory, open_memory, read_mark, write_mark

log = logging.getLogger("tidegate.worker")

_CPU = torch.device("cpu")
_PROOF_SECONDS = 120
_TRIAL_BYTES = 4 << 20
_NO_COUNTER = b"/tidegate-no-such-counter".hex()


@dataclass(frozen=True, slots=True)
class SpareMemory:
    """A device's spare bytes, which the arena and the KV pool have between them."""

    total: int
    least_pool: int  # below this, quick commits aren't worth what they cost in KV
    largest_pool: int
    bytes_per_token: int

    def holds(self, arena_size: int) -> bool:
        return self.total - arena_size >= self.least_pool

    def tokens_lost_to(self, arena_size: int) -> int:
        without = min(self.total, self.largest_pool)
        beside = min(self.total - arena_size, self.largest_pool)
        return (without - beside) // self.bytes_per_token if self.bytes_per_token else 0


class Arena:
    """Memory for a second copy of the weights on `device`, from a start or a wake until a sleep.

    On the device it is taken at once, or the KV pool would take it. Host memory is taken by the
    first update, since many workers never see one.
    """

    def __init__(self, size: int, device: torch.device, where: str, fallbacks: Fallbacks) -> None:
        self.where = where  # "device" or "host"
        self._size = size
        self._device = device
        self.fallbacks = fallbacks
        self._lock = threading.Lock()
        self._memory = _uncounted(size, device) if where == "device" else None
        self._is_pinned = False
        self.is_released = False

    @property
    def bytes_on_gpu(self) -> int:
        return self._size if self._memory and self._memory.data.is_cuda else 0

    def memory(self) -> SharedMemory:
        """The first call may take seconds. Raises MemoryError if the host lacks the memory."""
        with self._lock:
            if self.is_released:
                raise RuntimeError("a sleep has taken the staging buffers")
            self._memory = self._memory or self._take_host_memory()
            return self._memory

    def release(self) -> None:
        with self._lock:
            if self._memory and self._is_pinned:
                unpin(self._memory.data, self._device)
            self._memory = None
            self.is_released = True

    def renewed(self) -> "Arena":
        """Another in the same place, for after a sleep."""
        return Arena(self._size, self._device, self.where, self.fallbacks)

    def _take_host_memory(self) -> SharedMemory:
        tightest_limit().check(self._size, "staging an update")
        memory = SharedMemory(self._size, _CPU)
        if self._device.type == "cuda":
            self._is_pinned = pin(memory.data, self._device, self.fallbacks)
        return memory


def reserve_arena(
    size: int, device: torch.device, staging: str, spare: SpareMemory, fallbacks: Fallbacks
) -> Arena:
    wants_device = staging == "device" or (staging == "auto" and spare.holds(size))
    arena = _on_device(size, device, fallbacks) if wants_device else None
    if arena:
        log_staging("device", size, spare.tokens_lost_to(size))
        return arena
    log_staging("host", reserved_bytes=0, kv_tokens_lost=0)
    try:
        tightest_limit().check(size, "staging an update")
    except MemoryError as error:
        log.warning("Updates will be refused: %s", error)
    return Arena(size, device, "host", fallbacks)


def log_staging(where: str, reserved_bytes: int, kv_tokens_lost: int) -> None:
    fields = {"where": where, "reserved_bytes": reserved_bytes, "kv_tokens_lost": kv_tokens_lost}
    log.info("staging", extra={"fields": fields})


def _on_device(size: int, device: torch.device, fallbacks: Fallbacks) -> Arena | None:
    try:
        _prove_shared(_uncounted(_TRIAL_BYTES, device))
        return Arena(size, device, "device", fallbacks)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} has no room to stage {size / GIB:.1f} GiB of weights; use --staging host"
        ) from error
    except Exception as error:  # CUDA IPC is missing under WSL, and in some containers
        cause = f"sharing the device's memory failed: {error!r}"
        fallbacks.take("staging", "staging in host memory", cause)
        return None


def _uncounted(size: int, device: torch.device) -> SharedMemory:
    """Memory that goes when we drop it.

    Torch frees shared CUDA memory only if exactly one other process has opened and closed it,
    whereas an arena is opened any number of times. So we count it down ourselves, and name a
    counter that doesn't exist to the others, which torch takes for an owner that has exited.
    """
    memory = SharedMemory(size, device)
    handle = memory.handle
    if isinstance(handle, CudaHandle):
        counter = bytes.fromhex(handle.counter)
        torch.UntypedStorage._release_ipc_counter_cuda(counter, handle.counter_offset)
        memory.handle = replace(handle, counter=_NO_COUNTER)
    return memory


def _prove_shared(trial: SharedMemory) -> None:
    """A child writes to the memory, as the one that receives a trainer's tensors will."""
    command = [sys.executable, "-P", "-m", __name__, str(trial.data.device)]
    child = subprocess.run(
        command, input=orjson.dumps(trial.handle), capture_output=True, timeout=_PROOF_SECONDS
    )
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace").strip()[-300:])
    if read_mark(trial.data).encode() not in child.stdout:
        raise RuntimeError("what another process wrote did not arrive")


if __name__ == "__main__":
    handle: Handle = TypeAdapter(Handle).validate_json(sys.stdin.read())
    print(write_mark(open_memory(handle, torch.device(sys.argv[1]))))
