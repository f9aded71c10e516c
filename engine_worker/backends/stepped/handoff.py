"""Moving a prompt's KV from a prefill worker to a decode worker.

To the decode worker, a hand-off is a prefix-cache hit that arrives over the network: it pulls the
full blocks that it lacks, and computes the rest of the prompt itself. So a failure only means that
it computes more.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import anyio
import httpx

from engine_worker.engines.interface import Engine
from engine_worker.membership.backend import BlockRequest, HandoffCounts, Membership
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, SequenceId
from readiness.view import HEARTBEATS_PER_LEASE
from tidegate.runtime.keys import bearer
from tidegate.runtime.tasks import run_in_background
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.handoff")

# Bounds a transfer's memory, and how long one write keeps running streams waiting.
_PIECE_BYTES = 16 << 20


def _layout(engine: Engine) -> str:
    return f"{engine.block_layout}-{engine.dtype}-{engine.block_bytes}"


def _blocks_per_piece(engine: Engine) -> int:
    return max(1, _PIECE_BYTES // engine.block_bytes)


@dataclass
class HandoffSender:
    """The prefill worker's side."""

    membership: Membership
    scheduler: Scheduler
    engine: Engine
    settings: WorkerSettings

    def has(self, request: BlockRequest) -> bool:
        sequence = self.scheduler.sequences.get(request.id)
        return (
            sequence is not None
            and sequence.state == "retained"
            # A commit clears the cache, so KV of the present cache epoch is of the live weights.
            and sequence.cache_epoch == self.scheduler.cache_epoch
            and request.generation == self.membership.weights.generation
            and request.layout == _layout(self.engine)
        )

    async def send(self, request: BlockRequest) -> AsyncIterator[bytes]:
        sequence = self.scheduler.sequences.get(request.id)
        blocks = sequence.blocks[request.start : request.end] if sequence else []
        size = _blocks_per_piece(self.engine)
        for start in range(0, len(blocks), size):
            piece = await asyncio.to_thread(self.engine.read_blocks, blocks[start : start + size])
            # If the sequence ended during the copy, its blocks may have been reused.
            if request.id not in self.scheduler.sequences:
                return
            yield piece
        self.membership.end([request.id], "stop")

    async def expire(self) -> None:
        """Free what nobody pulls. This is a backstop: an abort or a closed link comes first."""
        paused_at = 0.0
        while True:
            await asyncio.sleep(self.settings.lease / HEARTBEATS_PER_LEASE)
            now = time.monotonic()
            if self.membership.paused:
                paused_at = now
            oldest = now - self.settings.handoff_timeout
            if paused_at < oldest:
                retained = self.scheduler.retained  # each since its first output
                expired = [each.id for each in retained if (each.first_output_at or 0) < oldest]
                self.membership.end(expired, "moved")


@dataclass
class HandoffPuller:
    """The decode worker's side."""

    scheduler: Scheduler
    engine: Engine
    steps_thread: ThreadPoolExecutor
    settings: WorkerSettings
    counts: HandoffCounts
    on_end: Callable[[], None]
    _pulls: dict[SequenceId, anyio.CancelScope] = field(default_factory=dict)
    _clients: dict[bool, httpx.AsyncClient] = field(default_factory=dict)

    def start_due(self, generation: int) -> None:
        """Fill the blocks that the scheduler has just lent for hand-offs."""
        for sequence in self.scheduler.to_pull:
            self.cancel(sequence.id)  # an earlier pull, from before a preemption
            scope = anyio.CancelScope()
            self._pulls[sequence.id] = scope
            run_in_background(self._run(sequence, sequence.blocks, generation, scope))
        self.scheduler.to_pull.clear()

    def cancel(self, id: SequenceId) -> None:
        if id in self._pulls:
            self._pulls.pop(id).cancel()

    async def _run(
        self, sequence: Sequence, blocks: list[int], generation: int, scope: anyio.CancelScope
    ) -> None:
        outcome = "cancelled"
        with scope:
            try:
                if await self._pull(sequence, blocks, generation):
                    outcome = "received"
            except Exception as error:  # whatever it was, computing the prompt here puts it right
                outcome = "failed"
                if isinstance(error, httpx.TimeoutException):
                    self._give_up_on(str(error.request.url).partition("/links/")[0])
                log.warning("a hand-off failed", extra={"fields": {"cause": repr(error)[:200]}})
        self.counts.outcomes[outcome] += 1
        if self._pulls.get(sequence.id) is scope:
            del self._pulls[sequence.id]
            if sequence.blocks is blocks:
                self.scheduler.stop_pulling(sequence)
                self.on_end()

    async def _pull(self, sequence: Sequence, blocks: list[int], generation: int) -> bool:
        """False if the sequence has lost its blocks meanwhile, by ending or by preemption."""
        url = sequence.pull_url
        if not url or sequence.blocks is not blocks:
            return False
        start = sequence.computed // BLOCK_SIZE
        end = (sequence.prompt_len - 1) // BLOCK_SIZE
        query = httpx.QueryParams(
            start=start, end=end, generation=generation, layout=_layout(self.engine)
        )
        unfilled = blocks[start:end]
        buffer = bytearray()
        async with self._client(url).stream("GET", url, params=query) as response:
            response.raise_for_status()
            async for data in response.aiter_raw():
                buffer += data
                while unfilled:
                    targets = unfilled[: _blocks_per_piece(self.engine)]
                    size = len(targets) * self.engine.block_bytes
                    if len(buffer) < size:
                        break
                    piece = buffer
                    buffer = piece[size:]
                    del piece[size:]
                    if not await self._write(sequence, blocks, targets, piece):
                        return False
                    del unfilled[: len(targets)]
        if unfilled:
            raise ConnectionError("the transfer broke off")
        return True

    async def _write(
        self, sequence: Sequence, blocks: list[int], targets: list[int], piece: bytearray
    ) -> bool:
        # The sequence may lose its blocks during the write too. That is safe: the steps' thread
        # works in order, so whoever gets them next writes after us.
        if sequence.blocks is not blocks:
            return False
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self.steps_thread, self.engine.write_blocks, targets, piece)
        if sequence.blocks is not blocks:
            return False
        self.scheduler.note_computed(sequence, sequence.computed + len(targets) * BLOCK_SIZE)
        self.counts.received_blocks += len(targets)
        return True

    def _give_up_on(self, worker_url: str) -> None:
        """Each queued hand-off from a worker that hangs would hold a slot for a whole timeout."""
        for sequence in list(self.scheduler.waiting):
            if sequence.pull_url and sequence.pull_url.startswith(f"{worker_url}/"):
                self.scheduler.stop_pulling(sequence)

    def _client(self, url: str) -> httpx.AsyncClient:
        secure = url.startswith("https")  # loading certificates is slow, so only where needed
        if secure not in self._clients:
            self._clients[secure] = httpx.AsyncClient(
                headers=bearer(self.settings.worker_key),
                timeout=self.settings.lease,
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
                verify=secure,
                trust_env=False,
            )
        return self._clients[secure]
