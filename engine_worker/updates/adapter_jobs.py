"""Gets a worker the adapters that the intent wants: one job for each, beside all other work.

For a load it reads the source or the upload. For an adapter that it has missed it asks a peer
first, since trainers delete and overwrite their folders.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from functools import partial

from engine_worker.checkpoints.tensor import NotFoundError, WeightsError
from engine_worker.updates.adapter_modules import Modules
from engine_worker.updates.adapter_reader import AdapterReader
from engine_worker.updates.held_adapters import HeldAdapters, PreparedAdapter, Wanted
from engine_worker.updates.job import describe
from readiness.records import AdapterAttempt, AdapterId, AdapterLoad, Report
from readiness.view import FleetView
from tidegate.runtime.threads import in_thread

log = logging.getLogger("tidegate.weights")

_CATCH_UPS_AT_ONCE = 4
_PEERS_TO_TRY = 2
_ATTEMPT_SECONDS = 120  # so that a hung mount can't keep a worker from being ready
_LONGEST_BACKOFF_HEARTBEATS = 64
_LONGEST_CAUSE = 400  # each heartbeat has one for every missing adapter


class AdapterJobs:
    def __init__(
        self, worker_id: str, reader: AdapterReader, view: FleetView, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `held` has news. Raises Fatal for a bad module."""
        settings = reader.settings
        modules = tuple(module.name for module in settings.lora_modules)
        self.held = HeldAdapters(settings.max_loras, settings.max_lora_rank, modules)
        self._reader = reader
        self._modules = Modules(worker_id, reader)
        self._view = view
        self._on_change = on_change
        self._jobs: dict[Wanted, asyncio.Task[None]] = {}
        self._catch_ups = asyncio.Semaphore(_CATCH_UPS_AT_ONCE)

    def on_intent(self) -> None:
        wanted = self.held.still_wanted(self._view.intent)
        for each in self._jobs.keys() - wanted:
            self._jobs.pop(each).cancel()
        for each in wanted:
            if each not in self._jobs:
                job = self._load(each) if isinstance(each, AdapterLoad) else self._catch_up(each)
                self._jobs[each] = asyncio.create_task(job)

    async def record_modules(self) -> None:
        await self._modules.record(self._view)
        self.held.note_modules_recorded()
        self._on_change()

    async def _load(self, load: AdapterLoad) -> None:
        try:
            prepared = await in_thread(lambda: self._reader.for_load(load))
        except Exception as error:
            failure = AdapterAttempt(load.id, error=describe(error), result=_result_of(error))
            self.held.add_failure(load, failure)
        else:
            self.held.add(load.id, prepared)
        self._on_change()

    async def _catch_up(self, adapter: AdapterId) -> None:
        heartbeats = 1
        last_cause = None
        prepared = self._modules.take(adapter)
        while not prepared:
            peers = await self._find_holders(adapter)
            try:
                prepared = await self._fetch(adapter, peers)
            except WeightsError as error:
                cause = str(error)[:_LONGEST_CAUSE]
                if cause != last_cause:
                    self._note_missing(adapter, cause)
                last_cause = cause
                heartbeats = min(2 * heartbeats, _LONGEST_BACKOFF_HEARTBEATS)
                await self._back_off(adapter, heartbeats, known_peers=peers)
        self.held.add(adapter.generation, prepared)
        self._on_change()

    async def _fetch(self, adapter: AdapterId, peers: list[Report]) -> PreparedAdapter:
        """Raises WeightsError, with the cause for each way that was tried."""
        ways = {
            f"peer {peer.id}": partial(self._reader.from_peer, adapter, peer.url)
            for peer in random.sample(peers, min(len(peers), _PEERS_TO_TRY))
        }
        ways["its source"] = partial(self._reader.from_source, adapter)
        failures = []
        for name, read in ways.items():
            try:
                async with self._catch_ups, asyncio.timeout(_ATTEMPT_SECONDS):
                    return await in_thread(read)
            except TimeoutError:
                failures.append(f"{name}: it took more than {_ATTEMPT_SECONDS} s")
            except Exception as error:
                failures.append(f"{name}: {describe(error)}")
        raise WeightsError("; ".join(failures))

    def _note_missing(self, adapter: AdapterId, cause: str) -> None:
        fields = {"adapter": adapter.name, "cause": cause}
        log.warning("can't get an adapter", extra={"fields": fields})
        self.held.add_failure(adapter, AdapterAttempt(adapter.generation, error=cause))
        self._on_change()

    async def _back_off(
        self, adapter: AdapterId, heartbeats: int, known_peers: list[Report]
    ) -> None:
        """A new peer that holds it ends the wait."""
        known = {peer.id for peer in known_peers}
        until = time.monotonic() + heartbeats * self._view.heartbeat
        while time.monotonic() < until:
            await self._view.next_cycle()
            if any(peer.id not in known for peer in self._holders(adapter)):
                return

    async def _find_holders(self, adapter: AdapterId) -> list[Report]:
        """That there are none is believed only once Redis lists every member."""
        await self._view.refresh()
        while not (self._holders(adapter) or self._view.trusted):
            await self._view.next_cycle()
        return self._holders(adapter)

    def _holders(self, adapter: AdapterId) -> list[Report]:
        """Just after a commit, a report may show it only as prepared."""
        prepared = AdapterAttempt(adapter.generation, adapter.fingerprint, adapter.revision)
        return [
            report
            for report in self._view.snapshot.reports.values()
            if report.holds(adapter) or report.attempt_at(adapter.generation) == prepared
        ]


def _result_of(error: Exception) -> str:
    if isinstance(error, NotFoundError):
        return "not_found"
    return "rejected" if isinstance(error, WeightsError) else "failed"
