"""What one gateway process holds, for its routes to share."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from gateway.api.dialects import DIALECTS
from gateway.api.fleet import Fleet
from gateway.api.offload import Offload
from gateway.api.stored.service import StoredResponses
from gateway.api.streaming import StreamClock
from gateway.callers import Keys
from gateway.dispatch.request import LiveRequest
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from gateway.text.codec import ServedModel
from gateway.tracing import start_tracing
from readiness.rules import Reason
from readiness.store import Store
from tidegate.runtime.errors import ApiError

T = TypeVar("T")

# However long the lease, a probe with a timeout of 3 s gets its answer.
_PROBE_SECONDS = 2


class Gateway:
    def __init__(self, settings: GatewaySettings, stores: Mapping[str, Store]) -> None:
        """It follows a fleet for each of `stores`, which are by the fleet's name."""
        self.settings = settings
        self.keys = Keys(settings)
        self.tracing = start_tracing(settings)
        self.metrics = GatewayMetrics(dialect.path for dialect in DIALECTS)
        self.requests: set[LiveRequest] = set()
        self.fleets = {
            name: Fleet(store, settings, self.requests, self.metrics, self.tracing)
            for name, store in stores.items()
        }
        workers = {name: fleet.workers for name, fleet in self.fleets.items()}
        self.offload = Offload(settings, workers)
        self.stored = StoredResponses(settings, self.offload, self.metrics)
        self.stream_clock = StreamClock(settings.keepalive_interval)
        self.started_at = int(time.time())
        self.draining = False  # /ready fails
        self.closing = False  # and new requests are refused

    def served_models(self) -> dict[str, ServedModel]:
        """By the fleet's name. A request's body chooses among them. Raises if there is none."""
        models = {
            name: fleet.workers.model for name, fleet in self.fleets.items() if fleet.workers.model
        }
        if not models:
            raise ApiError(503, "no worker has loaded the model yet", code="no_workers")
        return models

    async def with_models(self, work: Callable[[Mapping[str, ServedModel]], Awaitable[T]]) -> T:
        """An unknown name may be of an adapter whose load has just returned on another gateway."""
        models = self.served_models()
        try:
            return await work(models)
        except ApiError as error:
            if error.code != "model_not_found":
                raise
            if not await self.find_new_adapters(models):
                raise
        return await work(self.served_models())

    async def find_new_adapters(self, models: Mapping[str, ServedModel]) -> set[str]:
        """The names that `models` lack, from a read of Redis that begins after this call."""
        names: set[str] = set()
        for name, model in models.items():
            workers = self.fleets[name].workers
            if workers.take_adapters:
                await workers.refresh(_PROBE_SECONDS)
                names |= workers.served_model().adapters.loaded - model.adapters.loaded
        return names

    async def why_unready(self, fleet: Fleet) -> Reason | None:
        """From a read of Redis that begins after this call, so never staler than a control call."""
        await fleet.workers.refresh(_PROBE_SECONDS)
        return "draining" if self.draining else fleet.workers.why_unready()
