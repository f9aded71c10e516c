"""Staging checkpoints, for an update, a preparation and catching up alike.

The checker says which tensors are wanted and where they go, so nothing here is tied to the base
model's. Each function blocks, and raises WeightsError.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from engine_worker.checkpoints.files import fetch_checkpoint, open_checkpoint
from engine_worker.checkpoints.identity import Stamps, stamps_of
from engine_worker.checkpoints.shards import ShardStamps, stamp_shards
from engine_worker.checkpoints.tensor import IncomingTensor, WeightsError
from engine_worker.engines.interface import StagedWeights
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import UpdateTarget
from engine_worker.updates.vision import complete_tower, keep_tower
from readiness.records import BOOT_WEIGHTS, Tower


@dataclass(frozen=True, slots=True)
class Source:
    """Checkpoints that weights come from."""

    paths: tuple[str, ...]
    revision: str | None = None  # on the hub
    fingerprint: str | None = None  # what they must give, if the fleet has committed them before
    tower: Tower | None = None  # which went with them then


@dataclass(frozen=True, slots=True)
class FilesRead:
    """How a source's files were before they were read."""

    stamps: dict[Path, Stamps]  # by folder
    shard_stamps: ShardStamps


@dataclass(frozen=True, slots=True)
class StagedSource:
    source: Source
    files: FilesRead
    fingerprint: str
    vision_fingerprint: str | None  # as in `UpdateProgress`
    staged: StagedWeights

    def is_from(self, source: Source) -> bool:
        """As its files are now."""
        stamps = self.files.stamps
        return self.source == source and stamps == {each: stamps_of(each) for each in stamps}


def stage_source(target: UpdateTarget, checker: UpdateChecker, source: Source) -> StagedSource:
    """Stage a source that has every tensor, and check it. The result is ready for a commit."""
    if source.paths == (BOOT_WEIGHTS,):
        fingerprint = target.boot.fingerprint
        if source.fingerprint not in (None, fingerprint):
            raise WeightsError("this worker started with other weights than the fleet did")
        target.boot.stage(checker)
        files = FilesRead({}, target.boot.shard_stamps)
    else:
        files = read_checkpoints(target, checker, source)
        fingerprint = checker.seal(partial=False)
        if source.fingerprint not in (None, fingerprint):
            raise WeightsError(f"{', '.join(source.paths)} has changed since its update")
    vision_fingerprint = checker.vision_fingerprint
    if source.fingerprint:
        complete_tower(target, checker, source.tower)
    else:
        keep_tower(target, checker)
    checker.staged.prepare()
    return StagedSource(source, files, fingerprint, vision_fingerprint, checker.staged)


def read_checkpoints(target: UpdateTarget, checker: UpdateChecker, source: Source) -> FilesRead:
    """Add a source's tensors to those that `checker` has. More may follow."""
    root = target.weights_root
    committed = source.fingerprint is not None
    folders = [fetch_checkpoint(path, root, source.revision).absolute() for path in source.paths]
    stamps = {folder: stamps_of(folder) for folder in folders}
    shard_stamps: ShardStamps = ()
    tensors: list[IncomingTensor] = []
    with contextlib.ExitStack() as opened:
        for folder in folders:
            checkpoint = open_checkpoint(str(folder), checker.spec, root, committed=committed)
            tensors += opened.enter_context(checkpoint)
            # Where the fingerprint is known, that shows a save which stands half done.
            shard_stamps += stamp_shards(folder) if committed else target.check_shards(folder)
        if committed:
            # A part that was sent again is listed twice, and stored sources may overlap in other
            # ways too. The last tensor of each name counts.
            tensors = list({tensor.name: tensor for tensor in tensors}.values())
        stage_in_any_order(checker, tensors)
    return FilesRead(stamps, shard_stamps)
