"""One worker's side of a preparation: look its source up, wait for the pin, and stage it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from engine_worker.checkpoints.files import hub_commit
from engine_worker.checkpoints.shards import ShardStamps
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.job import Job, Superseded, describe
from engine_worker.updates.staging import Source, StagedSource, stage_source
from engine_worker.updates.target import UpdateTarget
from readiness.changes.snapshot import open_preparation
from readiness.records import BOOT_WEIGHTS, Preparation, UpdateProgress
from readiness.view import FleetView


def due_preparation(target: UpdateTarget, view: FleetView) -> Preparation | None:
    """A sleep and catching up both have a better claim on the staging buffers."""
    member = target.member
    if member.needs_weights or not member.has_staging:
        return None
    return open_preparation(view.snapshot.preparation, member.intent)


class PreparedWeights:
    """Kept from a preparation until its update. Clear them before anything else is staged."""

    _kept: StagedSource | None = None

    def clear(self) -> None:
        self._kept = None

    async def stage(
        self, preparation: Preparation, job: Job, on_count: Callable[[int], None]
    ) -> StagedSource:
        """Reads the checkpoints unless they are staged. Raises WeightsError or Superseded."""
        source = Source(
            preparation.paths, preparation.revision, preparation.fingerprint, preparation.tower
        )
        if self._kept:
            is_staged = await job.run_in_thread(self._kept.is_from, source)
            if is_staged:
                return self._kept
        self.clear()
        checker = job.target.new_checker()
        with job.counting(checker, on_count):
            self._kept = await job.run_in_thread(stage_source, job.target, checker, source)
        return self._kept


@dataclass
class Preparing(Job):
    id: int
    shard_stamps: ShardStamps = ()

    def __post_init__(self) -> None:
        self.progress = UpdateProgress(self.id, total=len(self.target.spec.shapes))

    def is_wanted(self) -> bool:
        due = due_preparation(self.target, self.view)
        return due is not None and due.id == self.id

    async def stage(self, prepared: PreparedWeights, on_progress: Callable[[], None]) -> None:
        """Returns once `progress` has a fingerprint or an error. Raises Superseded."""
        try:
            preparation = await self._pinned(on_progress)
            result = await prepared.stage(preparation, self, self._note_count)
        except Exception as error:
            rejected = isinstance(error, WeightsError)
            self.progress = replace(self.progress, error=describe(error), rejected=rejected)
            return
        self.progress = replace(
            self.progress,
            tensors=self.progress.total,
            fingerprint=result.fingerprint,
            vision_fingerprint=result.vision_fingerprint,
        )
        self.shard_stamps = result.files.shard_stamps

    async def _pinned(self, on_progress: Callable[[], None]) -> Preparation:
        while (preparation := due_preparation(self.target, self.view)) and self.is_wanted():
            if self.progress.revision is None:
                # If Redis loses the pin, this worker's report restores it.
                revision = await self._look_up(preparation)
                self.progress = replace(self.progress, revision=revision or "")
                on_progress()
            elif preparation.pinned:
                return preparation
            else:
                await self.changed.wait()
        raise Superseded

    async def _look_up(self, preparation: Preparation) -> str | None:
        # A rollback's sources are known, with their revision if they had one.
        is_known = preparation.fingerprint or preparation.paths == (BOOT_WEIGHTS,)
        if preparation.pinned or is_known:
            return preparation.revision
        (path,) = preparation.paths
        root = self.target.weights_root
        return await self.run_in_thread(hub_commit, path, root, preparation.revision)

    def _note_count(self, tensors: int) -> None:
        self.progress = replace(self.progress, tensors=tensors)
