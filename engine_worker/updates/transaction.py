"""One worker's side of one update: stage each part as the intent lists it, then check them all."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import orjson

from engine_worker.checkpoints.files import hub_commit
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.groups import BroadcastGroups
from engine_worker.updates.job import Job, Superseded, describe
from engine_worker.updates.preparing import PreparedWeights
from engine_worker.updates.receiver.process import PartRefused, TransferBroken
from engine_worker.updates.staging import Source, read_checkpoints
from engine_worker.updates.target import PendingCommit
from engine_worker.updates.vision import keep_tower
from readiness.records import (
    Broadcast,
    BucketPart,
    CheckpointPart,
    ForeignPart,
    ListedPart,
    Part,
    PassthroughPart,
    Preparation,
    Update,
    UpdateProgress,
    WeightsId,
    parse_part,
)
from readiness.store import REDIS_ERRORS


@dataclass
class Transaction(Job):
    id: int  # the update's
    groups: BroadcastGroups
    prepared: PreparedWeights

    def __post_init__(self) -> None:
        self.progress = UpdateProgress(self.id, total=len(self.target.spec.shapes))

    def is_wanted(self) -> bool:
        return self._update() is not None

    async def stage(self, on_part: Callable[[], None]) -> PendingCommit | None:
        """Returns once `progress` has a fingerprint or an error. Raises Superseded."""
        try:
            return await self._stage_parts(on_part)
        except Exception as error:
            self.progress = UpdateProgress(
                self.id,
                parts=self.progress.parts,  # a rollback breaks the groups of the later ones
                error=describe(error),
                rejected=isinstance(error, WeightsError),
            )
            return None

    def _update(self) -> Update | None:
        update = self.target.open_update()
        return update if update and update.id == self.id else None

    async def _stage_parts(self, on_part: Callable[[], None]) -> PendingCommit | None:
        await self._wait_for_staging_buffers()
        update = self._update()
        if update and update.preparation:
            return await self._take_prepared(update.preparation)
        self.prepared.clear()
        checker = self.target.new_checker()
        while update := self._update():
            done = self.progress.parts
            if done < len(update.parts):
                part = update.parts[done]
                is_repeat = done > 0 and part == update.parts[done - 1]
                checker.expects_repeats = is_repeat and isinstance(part, CheckpointPart)
                with self.counting(checker, self._note_count):
                    await self._stage_part(checker, part, index=done)
                self.progress = replace(self.progress, parts=done + 1, tensors=checker.count)
                on_part()
            elif update.commit and not self.progress.error:
                return await self._finish(checker, update)
            else:
                await self.changed.wait()
        raise Superseded

    async def _take_prepared(self, preparation: Preparation) -> PendingCommit:
        prepared = await self.prepared.stage(preparation, self, self._note_count)
        self.progress = replace(
            self.progress,
            parts=len(preparation.paths),
            tensors=self.progress.total,
            fingerprint=prepared.fingerprint,
            vision_fingerprint=prepared.vision_fingerprint,
            shard_stamps=prepared.files.shard_stamps,
        )
        return PendingCommit(WeightsId(self.id, fingerprint=prepared.fingerprint), prepared.staged)

    async def _wait_for_staging_buffers(self) -> None:
        """A sleep gives them back, and the wake may still be under way."""
        member = self.target.member
        while not member.has_staging:
            if member.why_no_staging:
                raise RuntimeError(member.why_no_staging)
            if not self.is_wanted():
                raise Superseded
            await self.changed.wait()

    async def _stage_part(self, checker: UpdateChecker, part: Part, index: int) -> None:
        try:
            match await self._with_list(part, index):
                case CheckpointPart(path=path):
                    await self._read_checkpoint(checker, path)
                case BucketPart() as buckets:
                    await self._receive_buckets(checker, buckets)
                case PassthroughPart() as passed:
                    await self._pass_through(checker, passed, is_first=index == 0)
                case ListedPart() | ForeignPart() as listed:
                    await self._receive_list(checker, listed)
        except PartRefused as refusal:
            error = self.progress.error or describe(refusal)
            self.progress = replace(self.progress, error=error, rejected=True, keeps_receiving=True)
        except (Exception, Superseded):
            if isinstance(part, Broadcast):
                self.groups.named(part.group_name).abandon()
            raise

    async def _read_checkpoint(self, checker: UpdateChecker, path: str) -> None:
        commit = await self.run_in_thread(hub_commit, path, self.target.weights_root, None)
        source = Source((path,), commit)
        files = await self.run_in_thread(read_checkpoints, self.target, checker, source)
        shard_stamps = self.progress.shard_stamps + files.shard_stamps
        self.progress = replace(self.progress, revision=commit, shard_stamps=shard_stamps)

    def _note_count(self, tensors: int) -> None:
        now = self.view.snapshot.now
        self.progress = replace(self.progress, tensors=tensors, progressed_at=now)

    async def _receive_buckets(self, checker: UpdateChecker, part: BucketPart) -> None:
        receiver = self.groups.named(part.group_name).receiver()
        if not receiver.takes_buckets:
            raise WeightsError("the group was not formed for buckets")
        await self.run_in_thread(receiver.receive, checker, part)

    async def _receive_list(self, checker: UpdateChecker, part: ListedPart | ForeignPart) -> None:
        receiver = self.groups.named(part.group_name).receiver()
        # Another server's trainer broadcasts whatever we think of its list.
        if isinstance(part, ListedPart):
            await self.run_in_thread(checker.check_list, part.tensors)
        if receiver.takes_buckets:
            raise WeightsError("the group was formed for buckets, not for a list of tensors")
        try:
            await self.run_in_thread(receiver.receive, checker, part)
        except TransferBroken as error:
            # gloo aborts a receiver that is sent too much, so the list may be to blame.
            raise WeightsError(f"the transfer broke off: {error}") from error

    async def _pass_through(
        self, checker: UpdateChecker, part: PassthroughPart, is_first: bool
    ) -> None:
        passthrough = self.target.passthrough
        assert passthrough
        await self.run_in_thread(lambda: checker.check_list(part.tensors, passed_through=True))
        await self.run(passthrough.write(orjson.loads(part.raw), first=is_first))
        for tensor in part.tensors:
            checker.count_unseen(tensor.name, self.id)

    async def _with_list(self, part: Part, index: int) -> Part:
        """The part with its list of tensors, which the intent may have left out."""
        while isinstance(part, Broadcast) and part.list_is_stored_apart:
            try:
                stored = await self.run(self.view.store.read_part(self.id, index))
            except REDIS_ERRORS:
                await self.run(self.view.next_cycle())
                continue
            if not stored:
                raise TransferBroken("Redis has lost the list of its tensors")
            part = await self.run_in_thread(parse_part, stored)
        return part

    async def _finish(self, checker: UpdateChecker, update: Update) -> PendingCommit | None:
        passed_through = any(isinstance(part, PassthroughPart) for part in update.parts)
        passthrough = self.target.passthrough if passed_through else None
        fingerprint = checker.seal(partial=update.partial and not passthrough)
        vision_fingerprint = checker.vision_fingerprint
        staged: StagedWeights | None
        if passthrough:
            staged = await self.run(passthrough.finish())
        elif self.target.member.current or await self._is_whole(checker):
            await self.run_in_thread(checker.staged.prepare)
            staged = checker.staged
        else:
            # Some of a model is no use on top of the wrong weights. This worker agrees to the
            # commit, and then copies the result from a peer.
            staged = None
        self.progress = replace(
            self.progress, fingerprint=fingerprint, vision_fingerprint=vision_fingerprint
        )
        weights = WeightsId(self.id, fingerprint=fingerprint)
        return PendingCommit(weights, staged) if staged else None

    async def _is_whole(self, checker: UpdateChecker) -> bool:
        """For a worker that is stale, and so has no vision tower to keep."""
        missing = checker.missing()
        if not missing or set(missing) != checker.spec.vision:
            return not missing
        with contextlib.suppress(WeightsError):
            await self.run_in_thread(keep_tower, self.target, checker)
            self._note_count(checker.count)
            return True
        return False
