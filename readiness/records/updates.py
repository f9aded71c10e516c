"""Which weights a fleet has, and the records of an update from its preparation to its end."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import TypeAdapter

from readiness.records.base import Record
from readiness.records.parts import Broadcast, CheckpointPart, Part

# In place of a path, this stands for the checkpoint that each worker started with.
BOOT_WEIGHTS = "(boot weights)"

UpdateResult = Literal["committed", "rejected", "failed", "cancelled", "timed_out"]


@dataclass(frozen=True, slots=True)
class Tower(Record):
    """Which vision tower some weights have. It may be older than they are.

    The weights' own fingerprint leaves it out, since a fleet's workers need not all hold one.
    """

    fingerprint: str = ""  # empty if it came while no worker held a tower
    sources: tuple[str, ...] = ()  # checkpoints that have it; empty for the boot one, or a push
    revision: str | None = None
    saved_fingerprint: str | None = None  # as in `WeightsId`

    def matches(self, fingerprint: str | None) -> bool:
        """What is not known can't differ."""
        known = (self.fingerprint, self.saved_fingerprint)
        return not (self.fingerprint and fingerprint) or fingerprint in known


@dataclass(frozen=True, slots=True)
class WeightsId(Record):
    """Which weights these are, as opposed to their tensors."""

    generation: int = 0  # the id of the update that made them; 0 for the boot weights
    version: str = "default"  # the user's label
    fingerprint: str = ""
    sources: tuple[str, ...] = ()  # checkpoints that rebuild them; empty when only a peer can
    revision: str | None = None  # the commit of a source on the hub
    # Of the shards that they were read from, so that a half-done save over them is noticed.
    shard_stamps: tuple[str, ...] = ()
    # Of the files that they were saved to, which may hold the same values in another type.
    saved_fingerprint: str | None = None
    # Where they came from before the first save, for when the saved folder has gone.
    earlier_sources: tuple[str, ...] = ()
    earlier_revision: str | None = None
    tower: Tower | None = None
    kept_tower: bool = False  # their update had no vision tensor

    def before_any_save(self) -> "WeightsId":
        if not self.saved_fingerprint:
            return self
        sources, revision = self.earlier_sources, self.earlier_revision
        return replace(self, sources=sources, revision=revision, saved_fingerprint=None)

    @property
    def source_fingerprint(self) -> str:
        """What reading `sources` must give."""
        return self.saved_fingerprint or self.fingerprint

    @property
    def sources_or_boot(self) -> tuple[str, ...]:
        """The first weights have no `sources`, but each worker can read them again."""
        return self.sources if self.generation or self.sources else (BOOT_WEIGHTS,)

    @property
    def folders(self) -> tuple[str, ...]:
        return () if self.sources == (BOOT_WEIGHTS,) else self.sources

    @property
    def tower_or_source(self) -> Tower:
        """Workers that hold no vision tower record none. It is then wherever the rest is."""
        return self.tower or Tower("", self.folders, self.revision)

    def same_tensors(self, other: "WeightsId") -> bool:
        """The label is left out, since it can change without an update."""
        return self.generation == other.generation and self.same_fingerprints(other)

    def same_fingerprints(self, other: "WeightsId") -> bool:
        if self.tower and other.tower and not self.tower.matches(other.tower.fingerprint):
            return False
        return self.fingerprint == other.fingerprint


@dataclass(frozen=True, slots=True)
class Preparation(Record):
    """Checkpoints that every worker is to stage ahead of an update. It is no part of the intent."""

    id: int
    after_update: int  # the fleet's last update when it began. Any later one ends it.
    paths: tuple[str, ...]
    revision: str | None = None  # on the hub
    asked_revision: str | None = None  # as the caller gave it, which the pin leaves alone
    pinned: bool = False  # a worker has looked the source up, and `revision` is a commit or None
    fingerprint: str | None = None  # for a rollback: what the tensors must be
    tower: Tower | None = None  # for a rollback too
    result: str | None = None  # once it has ended: rejected, failed, cancelled or unchanged
    message: str = ""
    sent_by: str = ""


@dataclass(frozen=True, slots=True)
class Rival(Record):
    """A start that timed out, or whose place a later one took. Its trainer may still send parts."""

    update: int
    until: int
    sent_by: str = ""


@dataclass(frozen=True, slots=True)
class Update(Record):
    id: int
    members: tuple[str, ...]  # at its start
    timeout: int
    deadline: int
    parts: tuple[Part, ...] = ()
    commit: bool = False  # its trainer has sent every part
    partial: bool = False
    version: str | None = None
    # Its trainer has promised to renew it by then, or 0.
    renew_by: int = field(default=0, metadata={"stored_as": "lease_until"})
    # It is a training step in SGLang's calls, which may have no finish but the end of their pause.
    is_training_step: bool = False
    preparation: Preparation | None = None  # that of its parts
    sent_by: str = ""
    label_fingerprints: tuple[str, ...] = ()  # of the weights that its label names already
    label_tower: Tower | None = None  # of the same weights
    rival: Rival | None = None  # the intent's, when it began
    has_part_without_id: bool = False

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(part.path for part in self.parts if isinstance(part, CheckpointPart))

    def broadcasts(self, first: int = 0) -> list[Broadcast]:
        """Among its parts from the index `first` on."""
        return [part for part in self.parts[first:] if isinstance(part, Broadcast)]


@dataclass(frozen=True, slots=True)
class Outcome(Record):
    """How the last update ended."""

    update: int
    result: UpdateResult
    message: str = ""
    lost_a_training_step: bool = False
    version_taken: bool = False


@dataclass(frozen=True, slots=True)
class PastUpdate(Record):
    """An entry of the history: an update, a new label, or a preparation that led to no update.

    With an `adapter`, it is a load or an unload of that.
    """

    began_at: int
    result: str
    message: str = ""
    version: str | None = None
    sources: tuple[str, ...] = ()  # empty for a push
    revision: str | None = None
    is_rollback: bool = False
    preparing_ms: int = 0
    updating_ms: int = 0  # for which readiness was withdrawn
    fingerprint: str | None = None  # of the weights that it left under `version`
    tower: Tower | None = None  # of the same weights
    sent_by: str = ""
    # The weights before it. The first ones have no entry of their own, and nor has a save.
    replaced: WeightsId | None = None
    adapter: str | None = None


parse_preparation = TypeAdapter(Preparation).validate_json
parse_past_update = TypeAdapter(PastUpdate).validate_json
