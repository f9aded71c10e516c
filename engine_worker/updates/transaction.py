"""One worker's part in one update: stage each part as the intent lists it, then make an offer."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import orjson

from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.job import Job, Superseded, describe
from engine_worker.updates.offer import Offer
from engine_worker.updates.sources.broadcast import BroadcastGroup
from engine_worker.updates.target import UpdateTarget
from readiness.records import Part, Update, UpdateProgress, WeightsId
from readiness.view import FleetView
from tidegate.runtime.threads import in_thread
from tidegate.runtime.wakeup import Signal


class Transaction:
    def __init__(
        self,
        update_id: int,
        target: UpdateTarget,
        group: BroadcastGroup,
        view: FleetView,
        changed: Signal,
    ) -> None:
        self.progress = UpdateProgress(update_id, total=len(target.spec.shapes))
        self._id = update_id
        self._target = target
        self._group = group
        self._view = view
        self._job = Job(self.is_open, changed)

    def is_open(self) -> bool:
        return self._update() is not None

    async def stage(self, on_part: Callable[[], None]) -> Offer | None:
        """Returns once `progress` has a fingerprint or an error. Raises Superseded."""
        try:
            return await self._stage_parts(on_part)
        except Exception as error:
            rejected = isinstance(error, WeightsError)
            self.progress = UpdateProgress(self._id, error=describe(error), rejected=rejected)
            return None

    def _update(self) -> Update | None:
        update = self._target.open_update()
        return update if update and update.id == self._id else None

    async def _stage_parts(self, on_part: Callable[[], None]) -> Offer | None:
        checker = self._target.new_checker()
        while update := self._update():
            done = self.progress.parts
            if done < len(update.parts):
                part = update.parts[done]
                checker.expects_repeats = done > 0 and part == update.parts[done - 1]
                await self._stage_part(checker, part, first=done == 0)
                self.progress = replace(self.progress, parts=done + 1, tensors=checker.count)
                on_part()
            elif update.commit:
                return await self._make_offer(checker, update)
            else:
                await self._job.changed.wait()
        raise Superseded

    async def _stage_part(self, checker: UpdateChecker, part: Part, first: bool) -> None:
        if part.path is not None:
            await self._fill(checker, self._target.read_checkpoint(part.path))
            return
        try:
            await self._receive_broadcast(checker, part, first)
        except (Exception, Superseded):
            self._group.abandon()
            raise

    async def _receive_broadcast(self, checker: UpdateChecker, part: Part, first: bool) -> None:
        checker.check_new(tensor.name for tensor in part.tensors)
        for tensor in part.tensors:
            checker.check_shape(tensor.name, tensor.shape)
        in_place = self._target.in_place
        if part.raw and in_place:
            await self._job.run(in_place.write(orjson.loads(part.raw), first=first))
            for tensor in part.tensors:
                checker.count_unseen(tensor.name, self._id)
        else:
            await self._fill(checker, self._group.receive(part.tensors))

    async def _fill(self, checker: UpdateChecker, tensors: Iterable[RawTensor]) -> None:
        def count_tensor() -> None:
            # This is not announced: the next heartbeat carries it.
            now = self._view.snapshot.now
            self.progress = replace(self.progress, tensors=checker.count, progressed_at=now)

        await self._job.fill(checker, tensors, count_tensor)

    async def _make_offer(self, checker: UpdateChecker, update: Update) -> Offer | None:
        written_in_place = any(part.in_place for part in update.parts)
        in_place = self._target.in_place if written_in_place else None
        fingerprint = checker.seal(partial=update.partial and not in_place)
        staged: StagedWeights | None
        if in_place:
            staged = await self._job.run(in_place.finish())
        elif self._target.member.current or not checker.missing():
            await self._job.run(in_thread(checker.staged.prepare))
            staged = checker.staged
        else:
            # Part of a model is no use on top of the wrong weights. This worker agrees to the
            # commit, and then copies the result from a peer.
            staged = None
        self.progress = replace(self.progress, fingerprint=fingerprint)
        return Offer(WeightsId(self._id, fingerprint=fingerprint), staged) if staged else None
