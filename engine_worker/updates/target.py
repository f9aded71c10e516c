"""The worker whose weights are to be replaced, as an update sees it."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from engine_worker.checkpoints.files import (
    fetch_checkpoint,
    folder_to_write,
    hub_commit,
    open_checkpoint,
)
from engine_worker.checkpoints.shards import KnownFolders, ShardStamps, stamp_shards
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import IncomingTensor, RawTensor, WeightsError
from engine_worker.engines.interface import WeightHolder
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order, stage_in_order
from engine_worker.updates.saving import save_checkpoint
from engine_worker.updates.sources.in_place import InPlace
from engine_worker.updates.sources.peer import open_peer
from engine_worker.updates.writers import Writers
from readiness.changes import SavedFolder
from readiness.records import Intent, Report, Update, WeightsId
from tidegate.runtime.worker_settings import WorkerSettings


class WeightsOwner(Protocol):
    """The part of a fleet's member that knows which weights it has, and which it should have."""

    intent: Intent
    weights: WeightsId

    @property
    def current(self) -> bool: ...

    @property
    def needs_weights(self) -> bool: ...

    @property
    def may_catch_up(self) -> bool: ...

    @property
    def has_staging(self) -> bool: ...

    @property
    def why_no_staging(self) -> str | None: ...

    def committed(self, weights: WeightsId) -> None: ...


@dataclass(frozen=True, slots=True)
class BootWeights:
    """Those that the worker started with. No intent lists their files."""

    fingerprint: str
    stage: Callable[[UpdateChecker], None]
    folder: Path
    shard_stamps: ShardStamps = ()


@dataclass(frozen=True, slots=True)
class UpdateTarget:
    worker_id: str
    member: WeightsOwner
    holder: WeightHolder
    spec: CheckpointSpec
    in_place: InPlace | None
    settings: WorkerSettings
    boot: BootWeights
    writers: Writers = field(default_factory=Writers)
    known_folders: KnownFolders = field(default_factory=KnownFolders)

    def __post_init__(self) -> None:
        self.known_folders.remember(self.boot.shard_stamps)

    def open_update(self) -> Update | None:
        """The open update, unless it began without this worker."""
        update = self.member.intent.update
        return update if update and self.worker_id in update.members else None

    def new_checker(self) -> UpdateChecker:
        return UpdateChecker(self.holder, self.spec, self.writers)

    # Each of these blocks, and raises WeightsError.

    def hub_commit(self, path: str, revision: str | None) -> str | None:
        return hub_commit(path, self._weights_root(), revision)

    def fetch_checkpoints(self, paths: Sequence[str], revision: str | None) -> list[str]:
        """Their folders."""
        root = self._weights_root()
        return [str(fetch_checkpoint(path, root, revision).absolute()) for path in paths]

    def stage_checkpoint(self, checker: UpdateChecker, folder: str) -> ShardStamps:
        with open_checkpoint(folder, self.spec, self._weights_root(), committed=False) as tensors:
            stamps = self.known_folders.check(Path(folder), self._fleets_shard_stamps())
            stage_in_any_order(checker, tensors)
        return stamps

    def stage_committed_checkpoints(self, checker: UpdateChecker, paths: Sequence[str]) -> None:
        """A retried part is listed twice, and 0.1.0 let a later part replace an earlier tensor."""
        with contextlib.ExitStack() as opened:
            latest: dict[str, IncomingTensor] = {}
            for path in paths:
                checkpoint = open_checkpoint(path, self.spec, self._weights_root(), committed=True)
                latest |= {tensor.name: tensor for tensor in opened.enter_context(checkpoint)}
            stage_in_any_order(checker, latest.values())

    def stage_from_peer(self, checker: UpdateChecker, peer: Report, weights: WeightsId) -> None:
        names = self.holder.exported or self.spec.shapes
        with open_peer(peer.url, self.settings.worker_key, weights, names) as tensors:
            stage_in_order(checker, tensors)

    def save(self, path: str, live: Iterable[RawTensor]) -> SavedFolder:
        if len(self.holder.exported) < len(self.spec.shapes):
            raise WeightsError(f"the {self.settings.engine} engine can't give its tensors")
        folder = folder_to_write(path, self._weights_root())
        try:
            fingerprint = save_checkpoint(folder, live, self.spec, self.boot.folder)
        except OSError as error:
            raise WeightsError(f"can't save to {folder}: {error}") from error
        return SavedFolder(str(folder), fingerprint, stamp_shards(folder))

    def _fleets_shard_stamps(self) -> list[ShardStamps]:
        intent = self.member.intent
        return [each.shard_stamps for each in (intent.weights, intent.previous_weights) if each]

    def _weights_root(self) -> Path | None:
        root = self.settings.weights_root
        return Path(root) if root else None
