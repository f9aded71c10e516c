"""The steps of start-up that all of our own engines share."""

import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from engine_worker.checkpoints.shards import ShardStamps, stamp_shards
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import IncomingTensor, WeightsError
from engine_worker.engines.interface import Context, EngineOptions, StartupError, WeightHolder
from engine_worker.updates.checker import Fingerprints, UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.writers import Writers
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

_LOG_EVERY_SECONDS = 2


def described(context: Context) -> str:
    return ", ".join(filter(None, [f"the model's {context.longest} positions", context.reason]))


def engine_options(context: Context, settings: WorkerSettings) -> EngineOptions:
    max_model_len = settings.max_model_len or context.default
    if max_model_len > context.longest:
        raise StartupError(f"--max-model-len is beyond {described(context)}")
    # Each option has a setting of the same name.
    names = [field.name for field in dataclasses.fields(EngineOptions)]
    given = {name: getattr(settings, name) for name in names}
    given["max_model_len"] = max_model_len
    return EngineOptions(**given)


def boot_shard_stamps(folder: Path, simulated: bool) -> ShardStamps:
    try:
        return stamp_shards(folder)
    except WeightsError:
        if simulated:  # whose folder needs no tensors
            return ()
        raise


def load_weights(
    engine: WeightHolder, spec: CheckpointSpec, tensors: Iterable[IncomingTensor], *, partial: bool
) -> Fingerprints:
    """The boot weights go in as any update does."""
    checker = UpdateChecker(engine, spec, Writers())

    def with_progress() -> Iterator[IncomingTensor]:
        logged_at = 0.0
        for tensor in tensors:
            if time.monotonic() - logged_at > _LOG_EVERY_SECONDS:
                logged_at = time.monotonic()
                fields = {"tensors": checker.count, "of": len(spec.shapes)}
                log.info("loading weights", extra={"fields": fields})
            yield tensor

    stage_in_any_order(checker, with_progress())
    fingerprint = checker.seal(partial=partial)
    checker.staged.prepare()
    checker.staged.commit()
    return Fingerprints(fingerprint, checker.vision_fingerprint)
