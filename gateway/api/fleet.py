"""One fleet, as a gateway follows it: its view, its workers and their model, and its controls."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from gateway.api.control.aborts import AbortChannel
from gateway.api.control.service import ControlService
from gateway.api.validation.directory import FleetNames
from gateway.dispatch.placement import Policy
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.workers import Workers
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from gateway.text.codec import ServedModel
from readiness.keeper import Keeper
from readiness.records import Intent, Report
from readiness.rules import Reason
from readiness.store import Store
from readiness.view import FleetView, Trust
from tidegate.runtime.logs import logged_fleet

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracing

log = logging.getLogger("tidegate.control")

Unready = Reason | Literal["unreadable"]  # a sole fleet's gateway exits instead


class Offer(NamedTuple):
    """What a catalog needs to know of a fleet."""

    names: FleetNames
    model: ServedModel | None = None
    is_ready: bool = False
    can_serve: bool = False  # though it may be paused
    takes_adapters: bool = False


class Fleet:
    """It is its view's listener."""

    def __init__(
        self,
        store: Store,
        settings: GatewaySettings,
        requests: set[LiveRequest],
        metrics: GatewayMetrics,
        tracing: "Tracing | None",
    ) -> None:
        """All but `store` are the whole gateway's."""
        self.name = store.fleet
        self._is_one_of_several = len(settings.fleet_names) > 1
        self.settings = settings = settings.by_fleet[self.name]
        trust = Trust(settings.lease, fresh_redis=settings.fresh_redis)
        policy = Policy(
            context_first=settings.handoff_order == "context-first",
            max_moves=settings.max_moves,
            failover_timeout=settings.failover_timeout,
        )
        self.keeper = Keeper(store, Path(settings.state_file) if settings.state_file else None)
        self.view = FleetView(store, trust, listener=self, keeper=self.keeper)
        self.view.outlives_faults = self._is_one_of_several
        self.workers = Workers(self.view, settings.worker_key, policy)
        self._aborts = AbortChannel(self.view, self._abort_own)
        # What to do with a message on each of the fleet's channels in Redis.
        self.channels = {"reports": lambda _: self.view.wake(), **self._aborts.channels}
        self.control = ControlService(self.workers, self._aborts, settings.update_timeout)
        self._all_requests = requests
        self._metrics = metrics.of(self.name)
        self._tracing = tracing
        self._previous_intent = Intent()
        self._has_tried_its_workers = False
        self.offer = Offer(FleetNames(None, settings.served_model_name or ()))
        self.on_change: Callable[[], None] = lambda: None  # of its offer
        self.workers.on_change = self._renew_offer

    async def follow(self) -> None:
        """In a task of its own. What that and its links log names the fleet."""
        if self._is_one_of_several:
            logged_fleet.set(self.name)
        await self.view.run(self.channels)

    def why_unready(self) -> Unready | None:
        return "unreadable" if self.view.fault else self.workers.why_unready()

    @property
    def is_connecting(self) -> bool:
        """The gateway has just started, and has yet to learn whether it can serve this fleet."""
        return not self._has_tried_its_workers and not self.view.redis_error

    def requests(self) -> list[LiveRequest]:
        """With those that are still being parsed, and seem to be this fleet's."""
        return [request for request in self._all_requests if request.fleet == self.name]

    def _renew_offer(self) -> None:
        workers = self.workers
        known = self.view.intent.model or (workers.model and workers.model.card)
        names = self.offer.names._replace(
            model=known.name if known else None,
            adapters=workers.adapter_names,
            generates=not (workers.model and workers.model.card.pooling),
        )
        is_ready = not self.why_unready()
        offer = Offer(names, workers.model, is_ready, workers.can_serve(), workers.take_adapters)
        if offer != self.offer:
            self.offer = offer
            self.on_change()

    # For the view

    def own_report(self) -> None:
        """A gateway is no member."""

    def linked_reports(self) -> list[Report]:
        return self.workers.reports_to_vouch_for()

    def on_read(self) -> None:
        self.workers.on_read()
        links = self.workers.links.values()
        if self.workers.model or all(link.report or link.error for link in links):
            self._has_tried_its_workers = True
        self._renew_offer()

    def on_intent(self, intent: Intent) -> None:
        self.workers.on_intent(intent)
        previous = self._previous_intent
        if (intent.weights, intent.adapters) != (previous.weights, previous.adapters):
            for request in self.requests():
                request.output.check_fleets_weights()
        self._trace(intent, previous)
        # With --processes, every process sees each intent. The first speaks for them all.
        if self.settings.process_index == 0:
            self._account_for(intent, previous)
        self._previous_intent = intent

    def _trace(self, intent: Intent, previous: Intent) -> None:
        """Every gateway hears of each change, so the one that began it speaks for them all."""
        if not self._tracing:
            return
        pause = self.view.own_pause
        if pause and not intent.pause and intent.pause_epoch > pause.epoch:
            self.view.own_pause = None
            self._tracing.pause_ended(self.name, pause, intent)
        outcome = intent.outcome
        if outcome and outcome != previous.outcome and outcome.update in self.view.own_updates:
            self._tracing.update_ended(self.name, intent)

    def _account_for(self, intent: Intent, previous: Intent) -> None:
        fields: dict[str, object] = {
            **({"fleet": self.name} if self._is_one_of_several else {}),
            "epoch": intent.epoch,
            "pause": intent.pause,
            "version": intent.weights.version,
        }
        if intent.sleep:
            fields["sleep"] = intent.memory.name.lower()
        if intent.update:
            fields["update"] = intent.update.id
            fields["parts"] = len(intent.update.parts)
            fields["commit"] = intent.update.commit
        if intent.adapters_epoch != previous.adapters_epoch:
            fields |= _adapter_changes(intent, previous)
        outcome = intent.outcome
        if previous.epoch and outcome and outcome != previous.outcome:
            fields["outcome"] = outcome.result
            fields["cause"] = outcome.message or None
            # Epochs are times in milliseconds, and an update's id is the epoch of its start.
            seconds = (intent.epoch - outcome.update) / 1000
            self._metrics.updates(outcome.result).observe(seconds)
        log.info("intent", extra={"fields": fields})

    async def _abort_own(self, ids: list[str]) -> int:
        """No ids means all. Returns once the workers have the aborts."""
        wanted = set(ids)
        matching = [request for request in self._all_requests if request.output.open]
        if wanted:
            matching = [request for request in matching if wanted.intersection(request.ids)]
        own = [each for each in matching if each.fleet == self.name and not each.is_aborted]
        links = {link for request in own for link in request.links}
        for request in matching:
            request.abort_if_of(self.name)
        await asyncio.gather(*(link.delivered() for link in links))
        return len(own)


def _adapter_changes(intent: Intent, previous: Intent) -> dict[str, object]:
    new = [each for each in intent.adapters if each != previous.adapter_named(each.name)]
    changes = {
        "loading": [load.name for load in intent.adapter_loads],
        "loaded": {adapter.name: adapter.version for adapter in new},
        "unloaded": [old.name for old in previous.adapters if not intent.adapter_named(old.name)],
    }
    return {name: listed for name, listed in changes.items() if listed}
