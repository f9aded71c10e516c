"""A label names one set of weights, so that spans and logs can be believed.

Trainers may use a label again, as a restarted run does. It then stands for its latest weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import BOOT_WEIGHTS, Intent, PastUpdate, Update, UpdateProgress, WeightsId
from readiness.refusals import Conflict


def relabel(fleet: Snapshot, version: str) -> Intent:
    update = fleet.intent.update
    if update and update.is_training_step:  # its trainer means the weights that it has just sent
        return fleet.changed(update=replace(update, version=version))
    weights = fleet.intent.weights
    if weights.version == version:
        return fleet.intent
    outcome = fleet.intent.outcome
    if outcome and outcome.lost_a_training_step:
        message = f"the last training step was rolled back, so the weights are {weights.version!r}"
        raise Conflict(f"{message} until an update: {outcome.message}")
    return fleet.changed(weights=replace(weights, version=version))


def guard_label(update: Update, intent: Intent, history: Sequence[PastUpdate] | None) -> Update:
    """The update, with what the tensors at its paths must be to take its label.

    Without a `history`, the label may be used again.
    """
    version, paths = update.version, update.paths
    if version is None or history is None:
        return update
    known = [intent.weights, intent.previous_weights, *_weights_in(history)]
    named = next((each for each in known if each and each.version == version), None)
    if named and named.fingerprint:
        fingerprints = (named.fingerprint, named.source_fingerprint)
        return replace(update, label_fingerprints=fingerprints, label_tower=named.tower)
    if named and named.sources != paths:  # 2a532b9's history has no fingerprints
        raise taken(version)
    if not named and version == WeightsId().version and paths != (BOOT_WEIGHTS,):
        raise taken(version)
    return update


def may_take_label(update: Update, intent: Intent, staged: Iterable[UpdateProgress]) -> bool:
    allowed = update.label_fingerprints
    kept = intent.weights.tower.fingerprint if intent.weights.tower else None
    for each in staged:
        if allowed and each.fingerprint not in allowed:
            return False
        tower = kept if each.vision_fingerprint == "" else each.vision_fingerprint
        if update.label_tower and not update.label_tower.matches(tower):
            return False
    return True


def why_taken(version: str | None) -> str:
    return f"the version {version!r} already names other weights; give these another label"


def taken(version: str | None) -> Conflict:
    return Conflict(why_taken(version), "version_taken")


def _weights_in(history: Sequence[PastUpdate]) -> list[WeightsId]:
    """The newest first, as the history is."""
    weights = []
    for past in history:
        if past.version and past.result in ("committed", "relabelled"):
            fingerprint = past.fingerprint or ""
            named = WeightsId(past.began_at, past.version, fingerprint, past.sources)
            weights.append(replace(named, tower=past.tower))
        if past.replaced:
            weights.append(past.replaced)
    return weights
