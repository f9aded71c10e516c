"""Finding the vision tower that belongs to weights which came without one.

Each function blocks, and raises WeightsError.
"""

import logging
from pathlib import Path

from engine_worker.checkpoints.files import fetch_checkpoint, list_tensors
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import UpdateTarget
from readiness.records import Tower

log = logging.getLogger("tidegate.weights")


def keep_tower(target: UpdateTarget, checker: UpdateChecker) -> None:
    """If `checker` has no tower, have its commit leave the fleet's, which a stale worker lacks."""
    if checker.vision_fingerprint == "" and not target.member.current:
        complete_tower(target, checker, target.member.intent.weights.tower_or_source)


def complete_tower(target: UpdateTarget, checker: UpdateChecker, wanted: Tower | None) -> None:
    """For weights that the fleet has committed before, have a commit leave the tower they had."""
    if checker.vision_fingerprint == "" and not _is_live(target, wanted):
        _stage_tower(target, checker, wanted or Tower())
    if wanted and not wanted.matches(checker.vision_fingerprint):
        raise WeightsError("the checkpoint has another vision tower than the fleet's")


def _is_live(target: UpdateTarget, wanted: Tower | None) -> bool:
    live = target.member.intent.weights.tower
    is_same = live and wanted and live.fingerprint and live.fingerprint == wanted.fingerprint
    return target.member.current and bool(is_same or wanted in (None, live))


def _stage_tower(target: UpdateTarget, checker: UpdateChecker, wanted: Tower) -> None:
    may_be_the_boot_one = wanted.matches(target.boot.vision_fingerprint)
    if not (may_be_the_boot_one and wanted.fingerprint):
        root = target.weights_root
        try:
            for path in dict.fromkeys(wanted.sources):
                _stage_from(checker, fetch_checkpoint(path, root, wanted.revision), root)
        except WeightsError as error:
            if not may_be_the_boot_one or checker.vision_fingerprint:
                raise
            # No worker has held that tower, so none has answered with it.
            log.warning("keeping the boot vision tower", extra={"fields": {"cause": str(error)}})
    if may_be_the_boot_one and not checker.vision_fingerprint:
        _stage_from(checker, target.boot.folder, root=None)
    if not checker.spec.vision.isdisjoint(checker.missing()):
        raise WeightsError("their vision tower is in no checkpoint that this worker knows")


def _stage_from(checker: UpdateChecker, folder: Path, root: Path | None) -> None:
    with unchanged(folder):
        tensors = list_tensors(folder, checker.spec, root)
        stage_in_any_order(checker, [each for each in tensors if each.name in checker.spec.vision])
