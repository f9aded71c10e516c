"""Moving a prompt's KV from a prefill worker to a decode worker.

To the decode worker, a hand-off is a prefix-cache hit that arrives over the network: it pulls the
full blocks that it lacks, and computes the rest of the prompt itself. So a failure only means that
it computes more.

The windows and the recurrent state at the end of those blocks come first. They are of use only
once all the blocks have followed. Routed experts come ahead of the blocks too, so no block is
ever without them.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import anyio
import httpx
import numpy as np

from engine_worker.backends.stepped.download import Download
from engine_worker.engines.interface import Engine
from engine_worker.membership.backend import BlockRequest, HandoffCounts, Membership
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, SequenceId
from engine_worker.scheduling.windows import first_block_seen
from readiness.view import HEARTBEATS_PER_LEASE
from tidegate.runtime.keys import bearer
from tidegate.runtime.tasks import run_in_background
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.handoff")

# Bounds a transfer's memory, and how long one write keeps running streams waiting.
_PIECE_BYTES = 16 << 20


class _Piece(NamedTuple):
    """One read on the prefill worker, and one write on the decode worker."""

    size: int  # in bytes
    read: Callable[[], bytes]
    write: Callable[[memoryview], None]
    blocks: int = 0  # how many of the main pool's it has
    is_for_host: bool = False  # so it is written on the event loop, and not on the steps' thread


def _layout(engine: Engine, sequence: Sequence) -> str:
    """What both ends must agree on, besides the generation of the weights."""
    needs = engine.needs
    parts = [engine.block_layout, engine.dtype, str(needs.block_bytes)]
    parts += [f"window{window}x{size}" for window, size in sorted(needs.window_bytes.items())]
    if needs.state_bytes:
        parts.append(f"state{needs.state_bytes}")
    if engine.routed_experts:
        parts.append(f"experts{engine.routed_experts.row_bytes}")
    if sequence.adapter:
        parts.append(f"adapter{sequence.adapter.generation}")
    return "-".join(parts)


def _pieces(
    engine: Engine, scheduler: Scheduler, sequence: Sequence, start: int, end: int, slot: int | None
) -> Iterator[_Piece]:
    """What a worker that has `start` blocks needs in order to go on after `end`."""
    if start >= end:
        return
    needs = engine.needs
    if experts := scheduler.experts:
        for blocks in _divided(sequence.blocks[start:end], experts.block_bytes):
            read = partial(experts.read_blocks, blocks)
            write = partial(scheduler.receive_experts, blocks)
            yield _Piece(len(blocks) * experts.block_bytes, read, write, is_for_host=True)
    if slot is not None:
        read = partial(engine.read_state, slot)
        yield _Piece(needs.state_bytes, read, partial(engine.write_state, slot))
    for window, size in sorted(needs.window_bytes.items()):
        first = first_block_seen(end * BLOCK_SIZE, window)
        for blocks in _divided(sequence.window_blocks[window][first:end], size):
            read = partial(engine.read_blocks, blocks, window)
            write = partial(engine.write_blocks, blocks, window=window)
            yield _Piece(len(blocks) * size, read, write)
    if not needs.block_bytes:
        yield _Piece(0, read=bytes, write=lambda data: None, blocks=end - start)
        return
    for blocks in _divided(sequence.blocks[start:end], needs.block_bytes):
        read = partial(engine.read_blocks, blocks)
        write = partial(engine.write_blocks, blocks)
        yield _Piece(len(blocks) * needs.block_bytes, read, write, len(blocks))


def _divided(blocks: list[int], block_bytes: int) -> list[list[int]]:
    count = max(1, _PIECE_BYTES // block_bytes)
    return [blocks[first : first + count] for first in range(0, len(blocks), count)]


def _has_the_end(sequence: Sequence, end: int) -> bool:
    """A retained sequence has its windows and its state at one position, if at any."""
    slots = sequence.state_slots
    return end == sequence.reusable_blocks and not (slots and slots.to_hand_off is None)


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
            and request.layout == _layout(self.engine, sequence)
            and (self.scheduler.pools.can_rewind or _has_the_end(sequence, request.end))
        )

    async def send(self, request: BlockRequest) -> AsyncIterator[bytes]:
        sequence = self.scheduler.sequences.get(request.id)
        if not sequence:
            return
        slot = sequence.state_slots.to_hand_off if sequence.state_slots else None
        pieces = _pieces(self.engine, self.scheduler, sequence, request.start, request.end, slot)
        for piece in list(pieces):
            data = await asyncio.to_thread(piece.read)
            # If the sequence ended during the copy, its blocks may have been reused.
            if request.id not in self.scheduler.sequences:
                return
            yield data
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
        worker_url = (sequence.pull_url or "").partition("/links/")[0]
        with scope:
            try:
                if await self._pull(sequence, blocks, generation):
                    outcome = "received"
            except Exception as error:  # whatever it was, computing the prompt here puts it right
                outcome = "failed"
                if isinstance(error, TimeoutError):
                    self._give_up_on(worker_url)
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
        end = sequence.reusable_blocks
        query = httpx.QueryParams(
            start=start, end=end, generation=generation, layout=_layout(self.engine, sequence)
        )
        slot = sequence.state_slots.restore if sequence.state_slots else None
        pieces = list(_pieces(self.engine, self.scheduler, sequence, start, end, slot))
        # Unlike a bytearray, it is not filled with zeros first.
        buffer = np.empty(max((piece.size for piece in pieces), default=0), np.uint8).data
        headers = bearer(self.settings.worker_key)
        with Download(httpx.URL(url, params=query), headers, self.settings.lease) as download:
            await download.start()
            for piece in pieces:
                data = buffer[: piece.size]
                await download.fill(data)
                if not await self._write(sequence, blocks, piece, data):
                    return False
            await download.finish()
        return True

    async def _write(
        self, sequence: Sequence, blocks: list[int], piece: _Piece, data: memoryview
    ) -> bool:
        # The sequence may lose its blocks during the write too. That is safe: the steps' thread
        # works in order, so whoever gets them next writes after us.
        if sequence.blocks is not blocks:
            return False
        if piece.is_for_host:
            piece.write(data)
            return True
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self.steps_thread, piece.write, data)
        if sequence.blocks is not blocks:
            return False
        self.scheduler.note_computed(sequence, sequence.computed + piece.blocks * BLOCK_SIZE)
        self.counts.received_blocks += piece.blocks
        return True

    def _give_up_on(self, worker_url: str) -> None:
        """Each queued hand-off from a worker that hangs would hold a slot for a whole timeout."""
        for sequence in list(self.scheduler.waiting):
            if sequence.pull_url and sequence.pull_url.startswith(f"{worker_url}/"):
                self.scheduler.stop_pulling(sequence)
