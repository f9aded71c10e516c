"""Finding the vision tower that belongs to weights which came without one."""

from engine_worker.checkpoints.files import fetch_checkpoint, list_tensors
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import UpdateTarget
from readiness.records import Tower


def complete_tower(target: UpdateTarget, checker: UpdateChecker, wanted: Tower | None) -> None:
    """See to it that a commit leaves that tower live. It blocks, and raises WeightsError.

    With no `wanted`, the fleet has never been told of its tower, and the boot checkpoint's will do.
    """
    if not checker.spec.vision:
        return
    if not checker.vision_fingerprint:
        if _is_live(target, wanted):
            return
        _stage_tower(target, checker, wanted or Tower())
    if wanted and not wanted.matches(checker.vision_fingerprint):
        raise WeightsError("the checkpoint has another vision tower than the fleet's")


def _is_live(target: UpdateTarget, wanted: Tower | None) -> bool:
    live = target.member.intent.weights.tower
    is_same = live and wanted and live.fingerprint and live.fingerprint == wanted.fingerprint
    return target.member.current and bool(is_same or wanted in (None, live))


def _stage_tower(target: UpdateTarget, checker: UpdateChecker, wanted: Tower) -> None:
    is_boot_tower = wanted.matches(target.boot.vision_fingerprint)
    if wanted.sources and not (wanted.fingerprint and is_boot_tower):
        root = target.weights_root
        folders = [fetch_checkpoint(path, root, wanted.revision) for path in wanted.sources]
    elif is_boot_tower:
        root, folders = None, [target.boot.folder]
    else:
        raise WeightsError("their vision tower is in no checkpoint that this worker knows")
    spec = checker.spec
    for folder in dict.fromkeys(folders):
        with unchanged(folder):
            tensors = list_tensors(folder, spec, root)
            stage_in_any_order(checker, [each for each in tensors if each.name in spec.vision])
    if missing := spec.vision.intersection(checker.missing()):
        raise WeightsError(f"their vision tower lacks the tensor {min(missing)}")
