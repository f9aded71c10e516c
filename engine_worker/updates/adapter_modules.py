"""A worker's --lora-modules: read before it listens, and recorded once it is a member."""

import contextlib
import logging
from pathlib import Path

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.adapter_reader import AdapterReader
from engine_worker.updates.held_adapters import PreparedAdapter
from readiness.changes import adapters
from readiness.records import AdapterId
from readiness.refusals import Impossible, Unavailable
from readiness.view import FleetView
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import LoraModule

log = logging.getLogger("tidegate.weights")


class Modules:
    def __init__(self, worker_id: str, reader: AdapterReader) -> None:
        """It blocks, and raises Fatal."""
        self._worker_id = worker_id
        self._ids: list[AdapterId] = []
        self._prepared: dict[str, PreparedAdapter] = {}  # by name, until the worker holds it
        for module in reader.settings.lora_modules:
            try:
                prepared = reader.for_module(module.path)
            except WeightsError as error:
                raise Fatal(f"--lora-modules {module.name}: {error}") from error
            self._prepared[module.name] = prepared
            self._ids.append(_id_of(module, prepared))

    def take(self, adapter: AdapterId) -> PreparedAdapter | None:
        prepared = self._prepared.get(adapter.name)
        if prepared and prepared.fingerprint == adapter.fingerprint:
            return self._prepared.pop(adapter.name)
        return None

    async def record(self, view: FleetView) -> None:
        """Raises Fatal. Once its report is stored, no other worker takes these for unlisted."""
        while True:
            if view.trusted and self._worker_id in view.snapshot.reports:
                with contextlib.suppress(Unavailable):
                    await view.record(adapters.drop_unlisted_modules)
                    for module in self._ids:
                        await self._add(view, module)
                    return
            await view.next_cycle()

    async def _add(self, view: FleetView, module: AdapterId) -> None:
        try:
            intent = await view.record(adapters.add_module, module)
        except Impossible as refusal:
            raise Fatal(f"--lora-modules {module.name}: {refusal.message}") from refusal
        live = intent.adapter_named(module.name)
        if not live or live.fingerprint != module.fingerprint:
            self._prepared.pop(module.name, None)
            fields = {"adapter": module.name, "serving": live.version if live else None}
            event = "not taken from --lora-modules, since a call has replaced or unloaded it"
            log.warning(event, extra={"fields": fields})


def _id_of(module: LoraModule, prepared: PreparedAdapter) -> AdapterId:
    """It has no generation until it is recorded."""
    source = module.path if prepared.revision else str(Path(module.path).expanduser().absolute())
    version = adapters.default_version(module.name, prepared.fingerprint)
    return AdapterId(
        module.name, 0, version, prepared.fingerprint, source, prepared.revision, is_module=True
    )
