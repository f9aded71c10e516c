"""What one gateway process holds, for its routes to share. It is its view's listener."""

import asyncio
import logging
import time
from pathlib import Path

from gateway.api.control.aborts import AbortChannel
from gateway.api.control.rollouts import Rollouts
from gateway.api.control.service import ControlService
from gateway.api.dialects import DIALECTS
from gateway.api.offload import Offload
from gateway.api.stream_clock import StreamClock
from gateway.callers import Keys
from gateway.dispatch.placement import Policy
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.timeline import Pauses
from gateway.dispatch.workers import Workers
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from gateway.tracing import start_tracing
from readiness.keeper import Keeper
from readiness.records import Intent, Report
from readiness.rules import Reason
from readiness.store import Store
from readiness.view import FleetView, Trust

log = logging.getLogger("tidegate.control")

# However long the lease, a probe with a timeout of 3 s gets its answer.
_PROBE_SECONDS = 2


class Gateway:
    def __init__(self, settings: GatewaySettings, store: Store) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.tracing = start_tracing(settings)
        self.pauses = Pauses()
        trust = Trust(settings.lease, fresh_redis=settings.fresh_redis)
        self.keeper = Keeper(store, Path(settings.state_file) if settings.state_file else None)
        self.view = FleetView(store, trust, listener=self, keeper=self.keeper)
        self.workers = Workers(self.view, settings.worker_key)
        self.policy = Policy(
            context_first=settings.handoff_order == "context-first",
            max_moves=settings.max_moves,
            failover_timeout=settings.failover_timeout,
        )
        self.requests: set[LiveRequest] = set()
        self._aborts = AbortChannel(self.view, self._abort_own)
        self.control = ControlService(self.workers, self._aborts, settings.update_timeout)
        self.rollouts = Rollouts(self.control, self.workers, settings.update_timeout)
        self.offload = Offload(settings)
        self.stream_clock = StreamClock(settings.keepalive_interval)
        self.metrics = GatewayMetrics(dialect.path for dialect in DIALECTS)
        self.started_at = int(time.time())
        self.draining = False  # /ready fails
        self.closing = False  # and new requests are refused
        self._previous_intent = Intent()

    async def follow_fleet(self) -> None:
        await self.view.run({"reports": lambda _: self.view.wake(), **self._aborts.channels})

    async def why_unready(self) -> Reason | None:
        """From a read of Redis that begins after this call, so never staler than a control call."""
        await self.workers.refresh(_PROBE_SECONDS)
        return "draining" if self.draining else self.workers.why_unready()

    # For the view

    def own_report(self) -> None:
        """A gateway is no member."""

    def linked_reports(self) -> list[Report]:
        return self.workers.reports_to_vouch_for()

    def on_read(self) -> None:
        self.workers.on_read()

    def on_intent(self, intent: Intent) -> None:
        self.workers.on_intent(intent)
        if intent.weights != self._previous_intent.weights:
            for request in self.requests:
                request.check_fleets_weights()
        # Until a `wait` pause has returned, requests go on.
        self.pauses.note(bool(intent.pause) and not intent.finishing, time.monotonic())
        self._trace(intent, self._previous_intent)
        # With --processes, every process sees each intent. The first speaks for them all.
        if self.settings.process_index == 0:
            self._account_for(intent, self._previous_intent)
        self._previous_intent = intent

    def _trace(self, intent: Intent, previous: Intent) -> None:
        """Every gateway hears of each change, so the one that began it speaks for them all."""
        if not self.tracing:
            return
        pause = self.view.own_pause
        if pause and not intent.pause and intent.pause_epoch > pause.epoch:
            self.view.own_pause = None
            self.tracing.pause_ended(pause, intent)
        outcome = intent.outcome
        if outcome and outcome != previous.outcome and outcome.update in self.view.own_updates:
            self.tracing.update_ended(intent)

    def _account_for(self, intent: Intent, previous: Intent) -> None:
        fields: dict[str, object] = {
            "epoch": intent.epoch,
            "pause": intent.pause,
            "version": intent.weights.version,
        }
        if intent.sleep:
            fields["sleep"] = intent.depth.name.lower()
        if intent.update:
            fields["update"] = intent.update.id
            fields["parts"] = len(intent.update.parts)
            fields["commit"] = intent.update.commit
        outcome = intent.outcome
        if previous.epoch and outcome and outcome != previous.outcome:
            fields["outcome"] = outcome.result
            fields["cause"] = outcome.message or None
            # Epochs are times in milliseconds, and an update's id is the epoch of its start.
            self.metrics.update_ended(outcome.result, (intent.epoch - outcome.update) / 1000)
        log.info("intent", extra={"fields": fields})

    async def _abort_own(self, ids: list[str]) -> int:
        """No ids means all. Returns once the workers have the aborts."""
        wanted = set(ids)
        matching = [request for request in self.requests if request.open]
        if wanted:
            matching = [request for request in matching if wanted.intersection(request.ids)]
        links = {link for request in matching for link in request.links}
        for request in matching:
            request.abort()
        await asyncio.gather(*(link.delivered() for link in links))
        return len(matching)
