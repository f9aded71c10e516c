"""What one gateway process holds, for its routes to share."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from starlette.types import Scope

from gateway.api.catalogs import Catalogs
from gateway.api.dialects import DIALECTS
from gateway.api.fleet import Fleet, Unready
from gateway.api.offload import Offload
from gateway.api.splits.attempts import side_choice_of
from gateway.api.splits.metrics import SplitMetrics
from gateway.api.splits.shared import SharedSplits
from gateway.api.stored.episodes import Episodes
from gateway.api.stored.service import StoredResponses
from gateway.api.streaming import StreamClock
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.model_names import quoted
from gateway.callers import Keys
from gateway.dispatch.request import LiveRequest
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from gateway.tracing import start_tracing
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
        self.metrics = GatewayMetrics([dialect.path for dialect in DIALECTS], stores.keys())
        self.requests: set[LiveRequest] = set()
        self.fleets = {
            name: Fleet(store, settings, self.requests, self.metrics, self.tracing)
            for name, store in stores.items()
        }
        self._only_fleet = self.fleets[settings.fleet] if len(self.fleets) == 1 else None
        self.catalogs = Catalogs(settings, self.fleets)
        self.splits = SharedSplits(self.fleets, self.catalogs, SplitMetrics(self.metrics.registry))
        workers = {name: fleet.workers for name, fleet in self.fleets.items()}
        self.offload = Offload(settings, workers)
        self.stored = StoredResponses(settings, self.offload, self.metrics)
        self.episodes = Episodes(self.stored.storages)
        self.stream_clock = StreamClock(settings.keepalive_interval)
        self.started_at = int(time.time())
        self.draining = False  # /ready fails
        self.closing = False  # and new requests are refused

    def fleet_named_by(self, scope: Scope) -> Fleet | None:
        """The fleet in a call's path, or else the only one. None if the call is about several."""
        name = scope["state"].get("fleet")
        if name is None:
            return self._only_fleet
        if name not in self.fleets:
            # The probes need no key, so this lists no fleets.
            message = f"this gateway follows no fleet {quoted(name)}; /status has those it follows"
            raise ApiError(404, message, code="fleet_not_found")
        return self.fleets[name]

    def fleet_of(self, scope: Scope) -> Fleet:
        """For a call that must be about one fleet."""
        fleet = self.fleet_named_by(scope)
        if not fleet:
            message = (
                f"this gateway follows the fleets {', '.join(self.fleets)}; "
                f"say which one, as in /fleets/{next(iter(self.fleets))}{scope['path']}"
            )
            raise ApiError(400, message, code="fleet_required")
        return fleet

    def servable(self) -> int:
        """How many fleets this process can serve. A pause holds for all alike, so is no bar."""
        return 0 if self.closing else self.catalogs.servable

    def likely_fleet(self, scope: Scope) -> str | None:
        """Whose an inference request is, as far as can be told before its body is parsed."""
        if fleet := self.fleet_named_by(scope):
            return fleet.name
        if episode := scope["state"].get("episode_id"):
            with contextlib.suppress(ApiError):
                return self.episodes.fleet_of(episode)
        return self.catalogs.directory.guess(scope["state"]["body"])

    def catalog_for(self, scope: Scope) -> Catalog:
        """The names that a call's body may give."""
        catalog = self.catalogs.of(self.fleet_named_by(scope))
        allowed = scope["state"]["access"].models
        if "episode_id" in scope["state"]:  # whose calls must all go to one model
            catalog = replace(catalog, splits={})
        elif catalog.splits or allowed is not None:
            catalog = replace(catalog, side_choice=side_choice_of(scope), allowed=allowed)
        fixed_name = scope["state"].get("fixed_name")
        episode = scope["state"].get("episode")
        if fixed_name or episode:
            return replace(catalog, fixed_name=fixed_name, episode=episode)
        return catalog

    async def with_catalog(self, scope: Scope, work: Callable[[Catalog], Awaitable[T]]) -> T:
        """An unknown name may be of an adapter whose load has just returned on another gateway."""
        catalog = self.catalog_for(scope)
        try:
            return await work(catalog)
        except ApiError as error:
            if error.code not in ("model_not_found", "model_not_known_yet"):
                raise
            if not await self.catalogs.find_new_adapters(catalog):
                raise
        return await work(self.catalog_for(scope))

    async def why_unready(self, fleet: Fleet) -> Unready | None:
        """From a read of Redis that begins after this call, so never staler than a control call."""
        await fleet.workers.refresh(_PROBE_SECONDS)
        return "draining" if self.draining else fleet.why_unready()
