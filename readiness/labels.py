"""A rollout's label names one set of weights, so that spans and logs can be believed.

Trainers may use a label again, as a restarted run does. It then stands for its latest weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from readiness.changes import Refused
from readiness.records import BOOT_WEIGHTS, Intent, PastUpdate, WeightsId


def fingerprints_for(
    version: str | None, paths: tuple[str, ...], intent: Intent, history: Sequence[PastUpdate]
) -> tuple[str, ...]:
    """What the tensors at `paths` may be, to take that label. Empty if any will do."""
    if version is None:
        return ()
    known = [intent.weights, intent.previous_weights, *_weights_in(history)]
    named = next((each for each in known if each and each.version == version), None)
    if named and named.fingerprint:
        return named.fingerprint, named.source_fingerprint
    if named and named.sources != paths:  # an older release's history has no fingerprints
        raise taken(version)
    if not named and version == WeightsId().version and paths != (BOOT_WEIGHTS,):
        raise taken(version)
    return ()


def may_take_label(staged: Iterable[str | None], allowed: tuple[str, ...]) -> bool:
    return not allowed or all(fingerprint in allowed for fingerprint in staged)


def with_fingerprint_check(intent: Intent, allowed: tuple[str, ...]) -> Intent:
    """Only the workers can tell what a checkpoint holds, so the update's end compares it."""
    assert intent.update
    return replace(intent, update=replace(intent.update, label_fingerprints=allowed))


def why_taken(version: str | None) -> str:
    return f"the version {version!r} already names other weights; give these another label"


def taken(version: str | None) -> Refused:
    return Refused(409, why_taken(version), "version_taken")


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
