"""Weights that were staged ahead of their update, and whether they still match their files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine_worker.checkpoints.identity import Stamps, stamps_of
from engine_worker.checkpoints.shards import ShardStamps, stamp_shards
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.job import Job
from engine_worker.updates.progress import counting_tensors
from engine_worker.updates.target import UpdateTarget
from readiness.records import BOOT_WEIGHTS, Preparation


@dataclass(frozen=True, slots=True)
class Prepared:
    preparation: Preparation
    folders: list[str]
    stamps: list[Stamps]  # of the folders' files, from before they were read
    fingerprint: str
    staged: StagedWeights
    shard_stamps: ShardStamps

    def will_do_for(self, wanted: Preparation) -> bool:
        """It looks at the files, so it may block."""
        ours = self.preparation
        same_source = (ours.paths, ours.revision) == (wanted.paths, wanted.revision)
        same_checks = ours.fingerprint == wanted.fingerprint
        return same_source and same_checks and self.stamps == _stamps(self.folders)


class Shelf:
    """Keeps prepared weights from one job to the next. Clear it before anything else is staged."""

    def __init__(self, target: UpdateTarget, beat: float) -> None:
        self._target = target
        self._beat = beat
        self._prepared: Prepared | None = None

    def clear(self) -> None:
        self._prepared = None

    async def stage(
        self, preparation: Preparation, job: Job, on_count: Callable[[int], None]
    ) -> Prepared:
        """What is on the shelf if that will do, and else the checkpoints read anew.

        Raises WeightsError or Superseded.
        """
        if await job.run_in_thread(self._has, preparation):
            assert self._prepared
            return self._prepared
        self.clear()
        checker = self._target.new_checker()
        counting = counting_tensors(checker, self._beat, on_count)
        try:
            self._prepared = await job.run_in_thread(self._read, checker, preparation)
        finally:
            counting.cancel()
        return self._prepared

    def _has(self, preparation: Preparation) -> bool:
        prepared = self._prepared
        return prepared is not None and prepared.will_do_for(preparation)

    def _read(self, checker: UpdateChecker, preparation: Preparation) -> Prepared:
        target = self._target
        is_boot = preparation.paths == (BOOT_WEIGHTS,)
        folders = (
            [] if is_boot else target.fetch_checkpoints(preparation.paths, preparation.revision)
        )
        stamps = _stamps(folders)
        if is_boot:
            shard_stamps = target.boot.shard_stamps
            target.boot.stage(checker)
        elif preparation.fingerprint:
            shard_stamps = tuple(stamp for each in folders for stamp in stamp_shards(Path(each)))
            target.stage_committed_checkpoints(checker, folders)
        else:
            (folder,) = folders
            shard_stamps = target.stage_checkpoint(checker, folder)

        fingerprint = target.boot.fingerprint if is_boot else checker.seal(partial=False)
        if preparation.fingerprint not in (None, fingerprint):
            if is_boot:
                raise WeightsError("it started with other weights than the fleet did")
            raise WeightsError(f"{', '.join(preparation.paths)} has changed since its update")
        checker.staged.prepare()
        return Prepared(preparation, folders, stamps, fingerprint, checker.staged, shard_stamps)


def _stamps(folders: list[str]) -> list[Stamps]:
    return [stamps_of(Path(folder)) for folder in folders]
