"""The worker whose weights are to be replaced, as an update sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from engine_worker.checkpoints.files import read_update
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import WeightHolder
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.sources.in_place import InPlace
from engine_worker.updates.sources.peer import read_peer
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

    def committed(self, weights: WeightsId) -> None: ...


@dataclass(frozen=True, slots=True)
class UpdateTarget:
    worker_id: str
    member: WeightsOwner
    holder: WeightHolder
    spec: CheckpointSpec
    in_place: InPlace | None
    settings: WorkerSettings

    def open_update(self) -> Update | None:
        """The open update, unless it began without this worker."""
        update = self.member.intent.update
        return update if update and self.worker_id in update.members else None

    def new_checker(self) -> UpdateChecker:
        return UpdateChecker(self.holder, self.spec)

    def read_checkpoint(self, path: str, *, committed: bool = False) -> Iterator[RawTensor]:
        root = self.settings.weights_root
        return read_update(path, self.spec, Path(root) if root else None, committed=committed)

    def read_peer(self, peer: Report, weights: WeightsId) -> Iterator[RawTensor]:
        names = self.holder.exported or self.spec.shapes
        return read_peer(peer.url, self.settings.worker_key, weights, names)
