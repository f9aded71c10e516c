"""The engine loop: schedule, step on a thread, send the tokens, and apply the intent in between.

If the engine overlaps, each step is launched before the one before it is collected. So the device
has work while the host sends tokens and schedules. Whatever else changes the engine or the batch
waits until no step is in flight.

On a CPU, a piece of a vision tower's work follows each step for as long as an image is awaited.

A step that raises is taken back, and its requests are tried in smaller groups until the culprit is
found. If the engine can't even compute a request of our own, the worker exits.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from engine_worker.backends.step_thread import StepThread, change_memory
from engine_worker.backends.stepped.handoff import HandoffPuller, HandoffSender
from engine_worker.backends.stepped.images import ImagePreparer
from engine_worker.backends.stepped.steps import StepFailed, Steps, Suspects
from engine_worker.backends.stepped.tower import TowerTurns
from engine_worker.engines.images import ImageEncoder
from engine_worker.engines.interface import Engine
from engine_worker.membership.backend import Backend, BlockRequest, Membership
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import Chunk, SequenceId
from engine_worker.updates.job import describe
from readiness.records import MemoryState
from tidegate.protocol.images import PromptImage
from tidegate.protocol.messages import Refusal
from tidegate.protocol.sampling import LOGPROB_TOKEN_IDS
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")


class SteppedBackend(Backend):
    features = (LOGPROB_TOKEN_IDS,)

    def __init__(
        self,
        membership: Membership,
        *,
        engine: Engine,
        thread: ThreadPoolExecutor,
        scheduler: Scheduler,
        settings: WorkerSettings,
        encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__(membership, scheduler)
        self._scheduler = scheduler
        self._engine = engine
        # A large image may take a CPU longer than a step is allowed.
        self._thread = StepThread(
            thread, settings.step_timeout, lambda: encoder.worked_at if encoder else 0
        )
        self._images = ImagePreparer(encoder, scheduler)
        self._tower = TowerTurns(encoder, scheduler, thread) if encoder else None
        self._steps = Steps(engine)
        self._suspects = Suspects()
        self._sender = HandoffSender(membership, scheduler, engine, settings)
        counts = self.handoff_counts
        counts.outcomes.update(received=0, failed=0, cancelled=0)
        self._puller = HandoffPuller(scheduler, engine, thread, settings, counts, on_end=self.wake)

    @property
    def stuck(self) -> bool:
        return self._thread.stuck

    async def run(self) -> None:
        await asyncio.gather(self._loop(), self._sender.expire(), self._thread.exit_when_hung())

    def forget(self, id: SequenceId) -> None:
        self._puller.cancel(id)

    async def prepare_images(
        self, sequences: list[Sequence], images: tuple[PromptImage, ...]
    ) -> Refusal | None:
        return await self._images.prepare(sequences, images)

    def send_blocks(self, request: BlockRequest) -> AsyncIterator[bytes] | None:
        return self._sender.send(request) if self._sender.has(request) else None

    async def _loop(self) -> None:
        membership = self._membership
        while True:
            if self._steps.in_flight and not membership.is_steady:
                await self._step([])
            pending = membership.take_due_commit()
            if pending:
                await self._thread.run(pending.staged.commit)
                membership.committed(pending)
                continue  # the intent may have moved on meanwhile
            membership.settle()
            self._work.clear()
            target = membership.take_due_memory()
            if target is not None:
                if target > MemoryState.AWAKE and self._scheduler.experts:
                    self._scheduler.experts.release()
                error = await self._thread.run(change_memory, self._engine, target)
                membership.memory_changed(error)
                continue
            on_trial = self._suspects.take_group() if membership.may_sample else None
            chunks = self._scheduler.schedule(on_trial) if membership.may_sample else []
            self._puller.start_due(membership.weights.generation)
            self._end_faulty_requests()
            encodes = self._tower and self._tower.choose_image() and membership.may_sample
            began = time.monotonic()
            if chunks or self._steps.in_flight:
                await self._step(chunks, on_trial)
            elif not (on_trial or encodes):
                await self._work.wait()
            if encodes:
                await self._encode_piece(step_seconds=time.monotonic() - began)

    async def _encode_piece(self, step_seconds: float) -> None:
        assert self._tower
        try:
            await self._thread.run(self._tower.next_piece(step_seconds))
        except Exception as error:  # the tower writes to no pool, so the others are unharmed
            for request in self._tower.requests_with_image():
                self._end_for_its_image(request, describe(error))

    def _end_for_its_image(self, request: Request, cause: str) -> None:
        log.error("a request's image can't be encoded", extra={"fields": {"cause": cause}})
        self._membership.end(request.ids, "error")

    async def _step(self, chunks: list[Chunk], on_trial: set[Request] | None = None) -> None:
        """Launch `chunks`, if there are any, and send the tokens of the step that ends next."""
        weights = self._membership.weights
        try:
            results = await self._thread.run(self._steps.advance, chunks, not on_trial)
        except StepFailed as failure:
            await self._recover(failure, was_trial=bool(on_trial))
            return
        for request, cause in self._scheduler.note_launch().items():
            self._end_for_its_image(request, cause)
        if results:
            self._membership.emit(weights, self._scheduler.complete(results))
            self._end_faulty_requests()
        if on_trial and self._scheduler.behind_their_failure(on_trial):
            self._suspects.put_back(on_trial)

    async def _recover(self, failure: StepFailed, *, was_trial: bool) -> None:
        requests = self._scheduler.abandon_steps()
        if not was_trial:
            log.warning("a step failed", exc_info=failure.__cause__)
        spare = self._scheduler.take_spare()
        await self._thread.run(self._steps.check_engine, spare)
        self._scheduler.pools.free_spare(spare)
        culprit = self._suspects.note_failure(requests, was_trial=was_trial)
        if culprit:
            log.error("a request fails its steps", exc_info=failure.__cause__)
            self._membership.end(culprit.ids, "error")

    def _end_faulty_requests(self) -> None:
        while self._scheduler.faults:
            sequence, error = self._scheduler.faults.popitem()
            if sequence.state != "finished":
                log.error("a request can't be scheduled", exc_info=error)
                self._membership.end(sequence.request.ids, "error")
