"""Reading and checking an adapter, and having the engine make its own form of it.

Each method blocks, and raises WeightsError.
"""

from dataclasses import dataclass
from pathlib import Path

from engine_worker.checkpoints.lora import Lora, parse_lora
from engine_worker.checkpoints.lora_folder import read_lora
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import WeightHolder
from engine_worker.updates.held_adapters import PreparedAdapter
from engine_worker.updates.uploads import Uploads, fetch_adapter
from readiness.records import AdapterId, AdapterLoad
from tidegate.runtime.worker_settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class AdapterReader:
    holder: WeightHolder
    spec: CheckpointSpec
    settings: WorkerSettings
    uploads: Uploads

    def for_load(self, load: AdapterLoad) -> PreparedAdapter:
        if load.source:
            return self._prepare(self._read(load.source))
        assert load.upload
        files = self.uploads.read(load.upload)
        return self._prepare(parse_lora(files, self.spec, self.settings.max_lora_rank))

    def for_module(self, path: str) -> PreparedAdapter:
        """Like the model itself, it may lie outside --weights-root."""
        return self._prepare(read_lora(path, self.spec, self.settings.max_lora_rank))

    def from_peer(self, adapter: AdapterId, url: str) -> PreparedAdapter:
        files = fetch_adapter(f"{url}/adapters/{adapter.fingerprint}", self.settings.worker_key)
        lora = parse_lora(files, self.spec, self.settings.max_lora_rank)
        if lora.fingerprint != adapter.fingerprint:
            raise WeightsError("it sent another adapter")
        return self._prepare(lora)

    def from_source(self, adapter: AdapterId) -> PreparedAdapter:
        if adapter.is_module:
            raise WeightsError("it is not in this worker's --lora-modules")
        if not adapter.source:
            raise WeightsError("it was pushed, and has no folder")
        lora = self._read(adapter.source, adapter.revision)
        if lora.fingerprint != adapter.fingerprint:
            raise WeightsError(f"{adapter.source!r} holds another adapter now")
        return self._prepare(lora)

    def _read(self, source: str, revision: str | None = None) -> Lora:
        root = Path(self.settings.weights_root) if self.settings.weights_root else None
        return read_lora(source, self.spec, self.settings.max_lora_rank, root, revision)

    def _prepare(self, lora: Lora) -> PreparedAdapter:
        weights = self.holder.load_adapter(lora)
        return PreparedAdapter(lora.fingerprint, lora.commit, weights, lora.files)
