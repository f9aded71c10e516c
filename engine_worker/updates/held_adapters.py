"""The adapters that a worker has prepared, and which of them an intent makes live. No I/O."""

from dataclasses import dataclass, field

from engine_worker.scheduling.step import Adapter
from readiness.records import AdapterAttempt, AdapterId, AdapterLoad, AdapterReport, Intent
from tidegate.transfer.adapter_files import LoraFiles

# An intent wants each open load prepared, and each of its adapters held.
Wanted = AdapterLoad | AdapterId


@dataclass(frozen=True, slots=True)
class PreparedAdapter:
    fingerprint: str
    revision: str | None  # on the hub
    weights: object  # the engine's own
    files: LoraFiles = field(repr=False)  # for a peer


class HeldAdapters:
    def __init__(self, max_loras: int, max_rank: int, modules: tuple[str, ...] = ()) -> None:
        """`modules` are the names in --lora-modules."""
        self.has_news = False  # since the last `settle`
        self._max_loras = max_loras
        self._max_rank = max_rank
        self._modules = modules
        self._modules_are_recorded = not modules
        self._is_starting = True
        self._prepared: dict[int, PreparedAdapter] = {}  # by generation
        self._failures: dict[Wanted, AdapterAttempt] = {}
        self._live: dict[int, Adapter] = {}  # by generation

    # For the jobs

    def still_wanted(self, intent: Intent) -> list[Wanted]:
        """A load gets one attempt. An adapter is wanted for as long as it is missing."""
        loads = [load for load in intent.adapter_loads if not self._attempt_at(load)]
        return [*loads, *(each for each in intent.adapters if not self._prepared_as(each))]

    def add(self, generation: int, prepared: PreparedAdapter) -> None:
        self._prepared[generation] = prepared
        self.has_news = True

    def add_failure(self, wanted: Wanted, failure: AdapterAttempt) -> None:
        self._failures[wanted] = failure
        self.has_news = True

    def note_modules_recorded(self) -> None:
        self._modules_are_recorded = True
        self.has_news = True

    def with_fingerprint(self, fingerprint: str) -> PreparedAdapter | None:
        prepared = self._prepared.values()
        return next((each for each in prepared if each.fingerprint == fingerprint), None)

    # For the member

    def settle(self, intent: Intent) -> list[Adapter]:
        """Returns the live ones, and lets go of all that the intent doesn't want."""
        missing = [adapter for adapter in intent.adapters if not self._prepared_as(adapter)]
        self._live = {
            adapter.generation: self._live.get(adapter.generation) or _as_live(adapter, prepared)
            for adapter in intent.adapters
            if (prepared := self._prepared_as(adapter))
        }
        kept = self._live.keys() | {load.id for load in intent.adapter_loads}
        self._prepared = {id: each for id, each in self._prepared.items() if id in kept}
        open_ones = {*missing, *intent.adapter_loads}
        self._failures = {key: each for key, each in self._failures.items() if key in open_ones}
        has_tried_all = all(adapter in self._failures for adapter in missing)
        if intent.model and has_tried_all and self._modules_are_recorded:
            self._is_starting = False
        self.has_news = False
        return list(self._live.values())

    def report(self, intent: Intent) -> AdapterReport:
        of_loads = [self._attempt_at(load) for load in intent.adapter_loads]
        of_missing = [each for key, each in self._failures.items() if isinstance(key, AdapterId)]
        return AdapterReport(
            self._max_loras,
            self._max_rank,
            live=tuple(self._live),
            attempts=(*filter(None, of_loads), *of_missing),
            modules=self._modules,
            is_starting=self._is_starting,
        )

    def _prepared_as(self, adapter: AdapterId) -> PreparedAdapter | None:
        """A worker that its load didn't wait for may have read the folder at another time."""
        prepared = self._prepared.get(adapter.generation)
        return prepared if prepared and prepared.fingerprint == adapter.fingerprint else None

    def _attempt_at(self, load: AdapterLoad) -> AdapterAttempt | None:
        if prepared := self._prepared.get(load.id):
            return AdapterAttempt(load.id, prepared.fingerprint, prepared.revision)
        return self._failures.get(load)


def _as_live(adapter: AdapterId, prepared: PreparedAdapter) -> Adapter:
    return Adapter(adapter.name, adapter.generation, adapter.version, prepared.weights)
