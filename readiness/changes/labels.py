"""A label names one set of weights, so that spans and logs can be believed.

Trainers may use a label again, as a restarted run does. It then stands for its latest weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from readiness.changes.snapshot import Snapshot
from readiness.records import BOOT_WEIGHTS, Intent, PastUpdate, WeightsId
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


def fingerprints_for(
    version: str | None,
    paths: tuple[str, ...],
    intent: Intent,
    history: Sequence[PastUpdate] | None,
) -> tuple[str, ...]:
    """What the tensors at `paths` may be, to take that label. Empty if any will do.

    Without a `history`, the label may be used again.
    """
    if version is None or history is None:
        return ()
    known = [intent.weights, intent.previous_weights, *_weights_in(history)]
    named = next((each for each in known if each and each.version == version), None)
    if named and named.fingerprint:
        return named.fingerprint, named.source_fingerprint
    if named and named.sources != paths:  # 2a532b9's history has no fingerprints
        raise taken(version)
    if not named and version == WeightsId().version and paths != (BOOT_WEIGHTS,):
        raise taken(version)
    return ()


def may_take_label(staged: Iterable[str | None], allowed: tuple[str, ...]) -> bool:
    return not allowed or all(fingerprint in allowed for fingerprint in staged)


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
            weights.append(WeightsId(past.began_at, past.version, fingerprint, past.sources))
        if past.replaced:
            weights.append(past.replaced)
    return weights
