"""Saving the live weights to a folder, which is their source from then on."""

from dataclasses import dataclass, replace

from readiness.changes.snapshot import Snapshot
from readiness.records import HOLDS_TOWER, SAVES, Intent, Report, Tower, WeightsId
from readiness.refusals import Conflict


@dataclass(frozen=True, slots=True)
class SavedFolder:
    """A worker's reply."""

    path: str
    fingerprint: str
    shard_stamps: tuple[str, ...]
    vision_fingerprint: str | None = None  # unless the tower is a copy of the boot checkpoint's


def savers(fleet: Snapshot) -> list[Report]:
    """The members that could write the live weights."""
    weights = fleet.intent.weights
    holders = [
        report
        for report in fleet.reports.values()
        if report.state != "stale" and report.generation == weights.generation
    ]
    if not holders:
        raise Conflict(f"no worker holds the weights {weights.version!r}", "stale_weights")
    able = [report for report in holders if SAVES in report.features]
    if not able:
        raise Conflict("the workers are of an older release, which can't save", "older_release")
    return [report for report in able if HOLDS_TOWER in report.features] or able


def record_save(fleet: Snapshot, saved: WeightsId, folder: SavedFolder) -> Intent:
    def with_source(weights: WeightsId) -> WeightsId:
        earlier = weights.before_any_save()
        if folder.vision_fingerprint:
            fingerprint = weights.tower.fingerprint if weights.tower else ""
            tower = Tower(fingerprint, (folder.path,), None, folder.vision_fingerprint)
            weights = replace(weights, tower=tower)
        return replace(
            weights,
            earlier_sources=earlier.sources,
            earlier_revision=earlier.revision,
            sources=(folder.path,),
            revision=None,
            saved_fingerprint=folder.fingerprint,
            shard_stamps=folder.shard_stamps,
        )

    intent = fleet.intent
    if intent.weights.same_tensors(saved):
        return fleet.changed(weights=with_source(intent.weights))
    # An update may have been committed since the last tensor was written.
    if intent.previous_weights and intent.previous_weights.same_tensors(saved):
        return fleet.changed(previous_weights=with_source(intent.previous_weights))
    return intent
