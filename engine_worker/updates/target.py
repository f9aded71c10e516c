"""What the updater needs of the worker whose weights it replaces, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from engine_worker.checkpoints.shards import KnownFolders, ShardStamps
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.engines.interface import StagedWeights, WeightHolder
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.writers import Writers
from readiness.records import Intent, Tower, Update, WeightsId
from tidegate.runtime.worker_settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class PendingCommit:
    """Staged weights. The backend commits them if the intent names them; a rollback drops them."""

    weights: WeightsId
    staged: StagedWeights


class Passthrough(Protocol):
    """A backend's own weight transfer, which overwrites the live weights and so can't roll back.

    The worker is stale from the first write on. Only a commit of complete weights lets it sample
    again. Each method raises WeightsError if the backend refuses.
    """

    ranks: int  # how many it takes in a trainer's group

    async def join(self, init_info: dict[str, Any]) -> None: ...

    async def write(self, update_info: dict[str, Any], *, first: bool) -> None: ...

    async def finish(self) -> StagedWeights: ...


class WeightsOwner(Protocol):
    """A fleet's member, as far as it knows which weights it has, and which it should have."""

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
    vision_fingerprint: str | None = None

    @property
    def tower(self) -> Tower | None:
        return Tower(self.vision_fingerprint) if self.vision_fingerprint else None


@dataclass(frozen=True, slots=True)
class UpdateTarget:
    worker_id: str
    member: WeightsOwner
    holder: WeightHolder
    spec: CheckpointSpec
    passthrough: Passthrough | None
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

    def check_shards(self, folder: Path) -> ShardStamps:
        """The folder's stamps. It blocks, and raises WeightsError if a save stands half done."""
        intent = self.member.intent
        recent = [each.shard_stamps for each in (intent.weights, intent.previous_weights) if each]
        return self.known_folders.check(folder, recent)

    @property
    def weights_root(self) -> Path | None:
        root = self.settings.weights_root
        return Path(root) if root else None
