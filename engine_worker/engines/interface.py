"""What the worker needs of an engine. Any method may block, so it is called from a thread."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import RawTensor, TensorInfo
from engine_worker.engines.buffers import Buffer
from engine_worker.engines.images import ImageEncoder
from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan
from engine_worker.scheduling.step import Chunk, Result
from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.model import LogprobsMode

USE_THE_SIDECAR = "serve it with the vLLM sidecar (--engine vllm)"
NO_EXPERTS = "the model is dense, and routes to no experts"


class StartupError(Exception):
    """The worker can't start as configured. The message is one line for its operator."""


def needs_sidecar(cause: str) -> StartupError:
    return StartupError(f"the torch engine can't run this model: {cause}; {USE_THE_SIDECAR}")


def cannot_record(cause: str) -> StartupError:
    return StartupError(f"--enable-return-routed-experts can't be kept: {cause}")


class Context(NamedTuple):
    """How many tokens a model's sequences may have."""

    default: int
    longest: int
    reason: str = ""  # why that is less than the config says, if it is


@dataclass(frozen=True, slots=True)
class EngineOptions:
    max_model_len: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # None lets the engine choose for its device
    device: str = "auto"
    dtype: str = "auto"
    kv_cache_memory: int | None = None  # bytes
    gpu_memory_utilization: float = 0.9
    logprobs_mode: LogprobsMode = "raw_logprobs"
    threads: int | None = None
    staging: str = "auto"
    deterministic: bool = False
    overlap: str = "auto"
    require_fast_paths: bool = False
    enable_lora: bool = False
    max_loras: int = 8  # in one step
    max_lora_rank: int = 64
    enable_return_routed_experts: bool = False


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """How an engine runs, for its operator. What a backend can't know of its engine is None."""

    path: str | None = None  # which operators compute a step
    overlap: bool | None = None
    staging: str | None = None  # where new weights wait for their commit
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # the cause, by what failed


class LaunchedStep(Protocol):
    def collect(self) -> list[Result]:
        """Wait for this step alone, and give a result for each of its chunks in order."""


class StagedWeights(Protocol):
    """Buffers for new tensors, beside the live ones. Dropping the object gives them back.

    An engine may lend the same memory again after the next `stage`, so the caller must see to it
    that nothing writes to these buffers from then on. `lend` and `prepare` run while steps do.
    """

    def lend(self, tensor: TensorInfo) -> Buffer:
        """Where a tensor is to go. The caller has checked its name and shape, and asks once.

        Raises MemoryError if the host has no memory for it.
        """

    def prepare(self) -> None:
        """Once every buffer is full, do all the slow work that `commit` needs.

        Tensors for which none was lent keep their live values.
        """

    def commit(self) -> None:
        """Make the tensors live, quickly. Called on the steps' thread, with none in flight."""


class WeightHolder(Protocol):
    """The side of an engine that updates see."""

    device: str  # "cpu" or "cuda"
    # The tensors that `export` can give, which are all that a peer needs.
    exported: Collection[str]

    def stage(self) -> StagedWeights:
        """Returns at once."""

    def export(self, name: str) -> RawTensor:
        """A copy of a live tensor, for a peer. May run while steps do."""

    def load_adapter(self, lora: Lora) -> object:
        """The engine's own form of an adapter, for `Adapter.weights`. Dropping it frees it.

        Does all the slow work. May run on any thread once the engine has started, beside steps or
        during a sleep. Raises WeightsError if the engine can't apply all of it.
        """


class Sleeper(Protocol):
    """The side of an engine that a sleep sees.

    These are called on the steps' thread, and each does nothing if it is done already. One that
    raises may be called again.
    """

    def release_pool(self) -> None:
        """Give back the pools, of which nobody holds anything, and whatever only steps need."""

    def release_weights(self, *, keep_on_host: bool) -> None:
        """Give back the weights and the staging buffers. Only without a pool."""

    def restore_weights(self) -> None:
        """Be ready to stage. Weights that were not kept are missing until a complete commit."""

    def restore_pool(self) -> None:
        """Be ready to step, with pools as large as before. Only after `restore_weights`."""


class Engine(WeightHolder, Sleeper, Protocol):
    """Computes steps.

    A new engine has no weights. The worker stages and commits the first ones, then calls `start`.
    """

    dtype: str  # of the arithmetic, by torch's name, such as "float32"
    max_num_batched_tokens: int
    needs: MemoryNeeds
    block_layout: str  # names the order of the values within a block
    # `start` sets these too. The second says why a model that was given a processor has no encoder.
    images: ImageEncoder | None
    no_images: str | None
    routed_experts: ExpertShape | None  # if it records them, and then each result has its chunk's
    overlaps: bool  # whether to launch each step before the one before it is collected

    def start(self) -> MemoryPlan:
        """Allocate the pools and warm up, on the steps' thread."""

    def status(self) -> EngineStatus:
        """Returns at once. Only after `start`."""

    def launch(self, chunks: list[Chunk]) -> LaunchedStep:
        """Queue one forward pass on the device, behind the others. Called on the steps' thread."""

    def read_blocks(self, blocks: list[int], window: int | None = None) -> bytes:
        """The KV of full blocks of one pool, whose steps have been collected.

        May run while later steps do.
        """

    def write_blocks(self, blocks: list[int], data: memoryview, window: int | None = None) -> None:
        """Store what `read_blocks` gave on another worker, behind the steps in flight.

        Called on the steps' thread. Once it has returned, `data` may be overwritten.
        """

    def read_state(self, slot: int) -> bytes:
        """As `read_blocks`, for a recurrent state."""

    def write_state(self, slot: int, data: memoryview) -> None:
        """As `write_blocks`."""
