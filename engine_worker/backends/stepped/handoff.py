"""Moving a prompt's KV from a prefill worker to a decode worker.

To the decode worker a hand-off is a prefix-cache hit that arrives over the network: it pulls the full
blocks that it lacks, and computes the rest of the prompt itself. So any failure only means that it
computes more.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx

from engine_worker.engines.interface import Engine
from engine_worker.membership.member import Member
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence, SequenceId
from engine_worker.scheduling.step import BLOCK_SIZE
from tidegate.runtime.keys import bearer
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.handoff")

# Bounds a transfer's memory, and how long one write keeps running streams waiting.
_PIECE_BYTES = 16 << 20


class Handoffs:
    def __init__(
        self,
        scheduler: Scheduler,
        engine: Engine,
        steps: ThreadPoolExecutor,
        settings: WorkerSettings,
    ) -> None:
        self.outcomes: Counter[str] = Counter(dict.fromkeys(("received", "failed", "cancelled"), 0))
        self.received_blocks = 0
        self._scheduler, self._engine, self._steps = scheduler, engine, steps
        self._pulls: dict[SequenceId, anyio.CancelScope] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._options = {
            "headers": bearer(settings.worker_key),
            "timeout": settings.lease,
            "trust_env": False,
        }
        self._clients: dict[bool, httpx.AsyncClient] = {}

    @property
    def _layout(self) -> str:
        return f"{self._engine.block_layout}-{self._engine.dtype}-{self._engine.block_bytes}"

    @property
    def _piece_blocks(self) -> int:
        return max(1, _PIECE_BYTES // self._engine.block_bytes)

    # The prefill worker's side

    def can_send(self, member: Member, id: SequenceId, generation: int, layout: str) -> bool:
        sequence = self._scheduler.sequences.get(id)
        return (
            sequence is not None
            and sequence.place == "retained"
            # A commit begins a new era, so this KV is wholly of the live weights.
            and sequence.cache_epoch == self._scheduler.pool.cache_epoch
            and (member.weights.generation, self._layout) == (generation, layout)
        )

    async def send(
        self, member: Member, id: SequenceId, start: int, end: int
    ) -> AsyncIterator[bytes]:
        sequence = self._scheduler.sequences.get(id)
        blocks = sequence.blocks[start:end] if sequence else []
        for at in range(0, len(blocks), self._piece_blocks):
            piece = await asyncio.to_thread(
                self._engine.read_blocks, blocks[at : at + self._piece_blocks]
            )
            # Retained blocks don't change, so if they still are, the copy is sound.
            if id not in self._scheduler.sequences:
                return
            yield piece
        member.end([id], "stop")

    # The decode worker's side

    def pull_for_started(self, member: Member, wake: Callable[[], None]) -> None:
        """Begin a pull for each sequence to which the scheduler has just given blocks."""
        while self._scheduler.to_receive:
            sequence = self._scheduler.to_receive.pop()
            self.cancel(sequence.id)  # an earlier one, from before a preemption
            scope = self._pulls[sequence.id] = anyio.CancelScope()
            task = asyncio.create_task(
                self._receive(member, sequence, sequence.blocks, scope, wake)
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def cancel(self, id: SequenceId) -> None:
        if scope := self._pulls.pop(id, None):
            scope.cancel()

    async def _receive(
        self,
        member: Member,
        sequence: Sequence,
        blocks: list[int],
        scope: anyio.CancelScope,
        wake: Callable[[], None],
    ) -> None:
        outcome = "cancelled"
        with scope:
            try:
                outcome = (
                    "received"
                    if await self._pull(sequence, blocks, member.weights.generation)
                    else outcome
                )
            except (
                Exception
            ) as error:  # whatever went wrong, computing the prompt here puts it right
                outcome = "failed"
                if isinstance(error, httpx.TimeoutException):
                    self._give_up_on(str(error.request.url).partition("/links/")[0])
                log.warning("a hand-off failed", extra={"fields": {"cause": repr(error)[:200]}})
        self.outcomes[outcome] += 1
        if self._pulls.get(sequence.id) is scope:
            del self._pulls[sequence.id]
            if sequence.blocks is blocks:
                self._scheduler.stop_receiving(sequence)
                wake()

    def _give_up_on(self, worker_url: str) -> None:
        """Or each queued hand-off from a frozen worker would hold a slot for a whole timeout."""
        for sequence in list(self._scheduler.waiting):
            if sequence.source and sequence.source.startswith(f"{worker_url}/"):
                self._scheduler.stop_receiving(sequence)

    async def _pull(self, sequence: Sequence, blocks: list[int], generation: int) -> bool:
        """False if the sequence has lost its blocks meanwhile."""
        if not (source := sequence.source) or sequence.blocks is not blocks:
            return False
        at, end = sequence.computed // BLOCK_SIZE, (sequence.prompt_len - 1) // BLOCK_SIZE
        query = {"start": at, "end": end, "generation": generation, "layout": self._layout}
        buffer, loop = bytearray(), asyncio.get_running_loop()
        async with self._client(source).stream("GET", source, params=query) as response:  # type: ignore[arg-type]
            response.raise_for_status()
            async for data in response.aiter_raw():
                buffer += data
                while (count := min(self._piece_blocks, end - at)) and len(
                    buffer
                ) >= count * self._engine.block_bytes:
                    piece, buffer = buffer, buffer[count * self._engine.block_bytes :]
                    del piece[count * self._engine.block_bytes :]
                    # The steps' thread works in order, so any reuse of these blocks follows the write.
                    if sequence.blocks is not blocks:
                        return False
                    await loop.run_in_executor(
                        self._steps, self._engine.write_blocks, blocks[at : at + count], piece
                    )
                    if sequence.blocks is not blocks:
                        return False
                    at += count
                    sequence.computed = at * BLOCK_SIZE
                    self.received_blocks += count
        if at < end:
            raise ConnectionError("the transfer broke off")
        return True

    def _client(self, url: str) -> httpx.AsyncClient:
        secure = url.startswith("https")  # loading certificates is slow, so only where it is needed
        if secure not in self._clients:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
            self._clients[secure] = httpx.AsyncClient(verify=secure, limits=limits, **self._options)  # type: ignore[arg-type]
        return self._clients[secure]
