"""The seam between a worker and whatever generates its tokens.

A backend and its worker see each other only through `Backend` and `Membership`. Both run on the
event loop. To add a backend, extend `Backend` and give `engine_worker/main.py` a `LoadedBackend`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.engines.interface import EngineStatus, WeightHolder
from engine_worker.scheduling.queue import Output, SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import SequenceId
from engine_worker.updates.target import BootWeights, Passthrough, PendingCommit
from readiness.records import MemoryState, WeightsId
from tidegate.protocol.commands import Submit
from tidegate.protocol.images import PromptImage
from tidegate.protocol.messages import Refusal
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.protocol.sampling import EndReason


@dataclass(frozen=True, slots=True)
class BlockRequest:
    """A decode worker asks for some of a retained sequence's blocks."""

    id: SequenceId
    start: int
    end: int
    generation: int  # of the asker's weights
    layout: str  # of the asker's blocks


class Membership(Protocol):
    """What a backend may ask of its worker."""

    @property
    def weights(self) -> WeightsId:
        """The live ones."""

    @property
    def may_sample(self) -> bool:
        """As of the last `settle`."""

    @property
    def paused(self) -> bool:
        """Whether the newest intent has a pause, settled or not."""

    @property
    def current(self) -> bool:
        """Whether the live weights are those of the newest intent."""

    @property
    def is_steady(self) -> bool:
        """Whether it samples, and has no new intent, pause, commit or sleep to see to."""

    def settle(self) -> None:
        """Apply the newest intent. Only while nothing is sampling, or while `is_steady`."""

    def withholding_report(self) -> AbstractContextManager[None]:
        """For a backend that needs time to follow `settle`: the old report stands meanwhile."""

    def health_changed(self) -> None: ...

    def emit(self, weights: WeightsId, outputs: list[Output]) -> None:
        """Send tokens to their gateways, labelled with the weights that sampled them."""

    def end(self, ids: Iterable[SequenceId], reason: EndReason) -> None: ...

    def take_due_commit(self) -> PendingCommit | None:
        """Weights to commit now. `committed` or `lost_weights` must follow."""

    def committed(self, pending: PendingCommit) -> None: ...

    def lost_weights(self, cause: str) -> None:
        """The live weights are no longer any that the fleet knows."""

    def take_due_memory(self) -> MemoryState | None:
        """Memory to give back or to take again, right after `settle`. `memory_changed` must follow.

        The queue then holds no KV, and at `NO_WEIGHTS` the worker is already stale.
        """

    def memory_changed(self, error: str | None) -> None: ...

    def doubt_memory(self, cause: str) -> None:
        """Its memory may no longer be as the last change left it, so that change is due again."""


@dataclass(slots=True)
class HandoffCounts:
    outcomes: Counter[str] = field(default_factory=Counter)
    received_blocks: int = 0


class Backend(ABC):
    """What a worker needs of its backend."""

    features: tuple[str, ...] = ()  # for its worker's report
    # How it takes a broadcast straight into its live weights, if it can.
    passthrough: Passthrough | None = None

    def __init__(self, membership: Membership, queue: SequenceQueue) -> None:
        self.queue = queue
        self.handoff_counts = HandoffCounts()
        self._membership = membership
        self._work = asyncio.Event()

    @property
    @abstractmethod
    def stuck(self) -> bool:
        """While true, the worker's liveness fails."""

    @property
    def healthy(self) -> bool:
        """While false, the worker renews no lease and keeps no link."""
        return not self.stuck

    @abstractmethod
    async def run(self) -> None:
        """Generate for the queue's sequences, and commit what is due. Never returns."""

    def wake(self) -> None:
        """There may be new work, or a new intent to settle."""
        self._work.set()

    @abstractmethod
    def forget(self, id: SequenceId) -> None:
        """The worker has ended a sequence. Stop whatever is being done for it."""

    def refusal(self, submit: Submit) -> Refusal | None:
        """Why it can't honour a request."""
        return None

    async def prepare_images(
        self, sequences: list[Sequence], images: tuple[PromptImage, ...]
    ) -> Refusal | None:
        """Gives the held choices of one prompt its images, or says why they can't have them."""
        return Refusal("unavailable", "the worker takes no images")

    def send_blocks(self, request: BlockRequest) -> AsyncIterator[bytes] | None:
        """A retained prompt's KV, or None if it doesn't have what is asked for."""
        return None


@dataclass(frozen=True, slots=True)
class LoadedBackend:
    """A model that is ready to serve, and how to make the backend that serves it."""

    card: ModelCard
    tokenizer: TokenizerFiles
    spec: CheckpointSpec
    weight_holder: WeightHolder
    boot: BootWeights
    make_backend: Callable[[Membership], Backend]
    sleep_obstacle: str | None = None  # why it can't give memory back
    engine_status: Callable[[], EngineStatus] = EngineStatus
    quantization: str | None = None  # vLLM's name for the method
    # If `card.images` is set: what the processor writes for an image of this width and height.
    # It takes time, and raises ValueError for a size that the processor refuses.
    image_text: Callable[[int, int], str] | None = None
