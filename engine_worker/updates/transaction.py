"""One worker's part in one update: stage each part as the intent lists it, then make an offer."""

from collections.abc import Callable
from dataclasses import replace

import orjson

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.job import Job, Superseded, describe
from engine_worker.updates.offer import Offer
from engine_worker.updates.prepared import Shelf
from engine_worker.updates.progress import counting_tensors
from engine_worker.updates.receiver.process import PartRefused, TransferBroken
from engine_worker.updates.sources.broadcast import BroadcastGroups
from engine_worker.updates.target import UpdateTarget
from readiness.records import (
    Announced,
    Part,
    Preparation,
    Update,
    UpdateProgress,
    WeightsId,
    parse_part,
)
from readiness.store import REDIS_ERRORS
from readiness.view import FleetView
from tidegate.runtime.wakeup import Signal


class Transaction:
    def __init__(
        self,
        update_id: int,
        target: UpdateTarget,
        groups: BroadcastGroups,
        shelf: Shelf,
        view: FleetView,
        changed: Signal,
    ) -> None:
        self.progress = UpdateProgress(update_id, total=len(target.spec.shapes))
        self._id = update_id
        self._target = target
        self._groups = groups
        self._shelf = shelf
        self._view = view
        self._job = Job(self.is_open, changed)

    def is_open(self) -> bool:
        return self._update() is not None

    async def stage(self, on_part: Callable[[], None]) -> Offer | None:
        """Returns once `progress` has a fingerprint or an error. Raises Superseded."""
        try:
            return await self._stage_parts(on_part)
        except Exception as error:
            self.progress = UpdateProgress(
                self._id,
                parts=self.progress.parts,  # a rollback breaks the groups of the later ones
                error=describe(error),
                rejected=isinstance(error, WeightsError),
            )
            return None

    def _update(self) -> Update | None:
        update = self._target.open_update()
        return update if update and update.id == self._id else None

    async def _stage_parts(self, on_part: Callable[[], None]) -> Offer | None:
        await self._wait_for_staging_buffers()
        update = self._update()
        if update and update.preparation:
            return await self._offer_prepared(update.preparation)
        self._shelf.clear()
        checker = self._target.new_checker()
        while update := self._update():
            done = self.progress.parts
            if done < len(update.parts):
                part = update.parts[done]
                is_repeat = done > 0 and part == update.parts[done - 1]
                checker.expects_repeats = is_repeat and not part.is_broadcast
                await self._stage_part(checker, part, index=done)
                self.progress = replace(self.progress, parts=done + 1, tensors=checker.count)
                on_part()
            elif update.commit and not self.progress.error:
                return await self._make_offer(checker, update)
            else:
                await self._job.changed.wait()
        raise Superseded

    async def _offer_prepared(self, preparation: Preparation) -> Offer:
        prepared = await self._shelf.stage(preparation, self._job, self._note_count)
        self.progress = replace(
            self.progress,
            parts=len(preparation.paths),
            tensors=self.progress.total,
            fingerprint=prepared.fingerprint,
            shard_stamps=prepared.shard_stamps,
        )
        return Offer(WeightsId(self._id, fingerprint=prepared.fingerprint), prepared.staged)

    async def _wait_for_staging_buffers(self) -> None:
        """A sleep gives them back, and the wake may still be under way."""
        member = self._target.member
        while not member.has_staging:
            if member.why_no_staging:
                raise RuntimeError(member.why_no_staging)
            if not self.is_open():
                raise Superseded
            await self._job.changed.wait()

    async def _stage_part(self, checker: UpdateChecker, part: Part, index: int) -> None:
        counting = counting_tensors(checker, self._view.beat, self._note_count)
        try:
            if part.path is not None:
                await self._read_checkpoint(checker, part.path)
            elif part.in_place:
                await self._write_in_place(checker, await self._listed(part, index), index)
            else:
                await self._receive(checker, part, index)
        except PartRefused as refusal:
            error = self.progress.error or describe(refusal)
            self.progress = replace(self.progress, error=error, rejected=True, keeps_receiving=True)
        except (Exception, Superseded):
            if part.is_broadcast:
                self._groups.named(part.group_name).abandon()
            raise
        finally:
            counting.cancel()

    async def _read_checkpoint(self, checker: UpdateChecker, path: str) -> None:
        target = self._target
        commit = await self._job.run_in_thread(target.hub_commit, path, None)
        (folder,) = await self._job.run_in_thread(target.fetch_checkpoints, [path], commit)
        stamps = await self._job.run_in_thread(target.stage_checkpoint, checker, folder)
        shard_stamps = self.progress.shard_stamps + stamps
        self.progress = replace(self.progress, revision=commit, shard_stamps=shard_stamps)

    def _note_count(self, tensors: int) -> None:
        now = self._view.snapshot.now
        self.progress = replace(self.progress, tensors=tensors, progressed_at=now)

    async def _receive(self, checker: UpdateChecker, part: Part, index: int) -> None:
        receiver = self._groups.named(part.group_name).receiver()
        if part.in_buckets and not receiver.takes_buckets:
            raise WeightsError("the group was not formed for buckets")
        if part.in_buckets:
            await self._job.run_in_thread(receiver.receive, checker, part)
            return
        part = await self._listed(part, index)
        if not part.layout:  # another server's trainer broadcasts whatever we think of its list
            await self._job.run_in_thread(_check_list, checker, part.tensors, checker.own_name)
        if receiver.takes_buckets:
            raise WeightsError("the group was formed for buckets, not for a list of tensors")
        try:
            await self._job.run_in_thread(receiver.receive, checker, part)
        except TransferBroken as error:
            # gloo aborts a receiver that is sent too much, so the list may be to blame.
            raise WeightsError(f"the transfer broke off: {error}") from error

    async def _write_in_place(self, checker: UpdateChecker, part: Part, index: int) -> None:
        in_place = self._target.in_place
        assert in_place and part.raw
        # The backend is given the names as they are, so they must be the model's own.
        await self._job.run_in_thread(_check_list, checker, part.tensors, str)
        for tensor in part.tensors:
            checker.check_whole(tensor.name)
        await self._job.run(in_place.write(orjson.loads(part.raw), first=index == 0))
        for tensor in part.tensors:
            checker.count_unseen(tensor.name, self._id)

    async def _listed(self, part: Part, index: int) -> Part:
        """The part with its list of tensors, which the intent may have left out."""
        while part.list_is_stored_apart:
            try:
                stored = await self._job.run(self._view.store.read_part(self._id, index))
            except REDIS_ERRORS:
                await self._job.run(self._view.next_cycle())
                continue
            if not stored:
                raise TransferBroken("Redis has lost the list of its tensors")
            part = await self._job.run_in_thread(parse_part, stored)
        return part

    async def _make_offer(self, checker: UpdateChecker, update: Update) -> Offer | None:
        written_in_place = any(part.in_place for part in update.parts)
        in_place = self._target.in_place if written_in_place else None
        fingerprint = checker.seal(partial=update.partial and not in_place)
        staged: StagedWeights | None
        if in_place:
            staged = await self._job.run(in_place.finish())
        elif self._target.member.current or not checker.missing():
            await self._job.run_in_thread(checker.staged.prepare)
            staged = checker.staged
        else:
            # Part of a model is no use on top of the wrong weights. This worker agrees to the
            # commit, and then copies the result from a peer.
            staged = None
        self.progress = replace(self.progress, fingerprint=fingerprint)
        return Offer(WeightsId(self._id, fingerprint=fingerprint), staged) if staged else None


def _check_list(
    checker: UpdateChecker, tensors: tuple[Announced, ...], own_name: Callable[[str], str]
) -> None:
    """A list that is wrong is refused before anything is waited for."""
    checker.check_new(own_name(tensor.name) for tensor in tensors)
    for tensor in tensors:
        checker.check_shape(own_name(tensor.name), tensor.shape)
