"""What one gateway process holds, for its routes to share."""

import asyncio
import logging
import time

from gateway.api.control.aborts import AbortChannel
from gateway.api.offload import Offload
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.workers import ServedModel, Workers
from gateway.metrics import GatewayMetrics
from gateway.settings import GatewaySettings
from readiness.records import Intent
from readiness.rules import Reason
from readiness.view import FleetView
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.control")


class Gateway:
    def __init__(self, settings: GatewaySettings, view: FleetView) -> None:
        self.settings, self.view = settings, view
        self.workers = Workers(view, settings.worker_key)
        self.requests: set[LiveRequest] = set()
        self.offload = Offload(settings)
        self.aborts = AbortChannel(view, self._abort_own)
        self.metrics = GatewayMetrics()
        self.started_at = int(time.time())
        self.draining = False  # /ready fails
        self.closing = False  # and new requests are refused
        self._previous = Intent()
        view.on_read, view.on_intent = self.workers.on_read, self._on_intent
        view.channels["reports"] = lambda _: view.wake()

    def model(self) -> ServedModel:
        if not self.workers.model:
            raise ApiError(503, "no worker has loaded the model yet", code="no_workers")
        return self.workers.model

    async def why_unready(self) -> Reason | None:
        """From a read of Redis that begins after this call, so never staler than a control call."""
        if self.view.redis_up:
            await self.view.refresh()
        return "draining" if self.draining else self.workers.why_unready()

    def _on_intent(self, intent: Intent) -> None:
        previous, self._previous = self._previous, intent
        self.workers.on_intent(intent)
        if self.settings.process_index:
            return  # its first process speaks for the gateway
        fields: dict[str, object] = {
            "epoch": intent.epoch,
            "pause": intent.pause,
            "version": intent.weights.version,
        }
        if intent.update:
            fields |= {
                "update": intent.update.id,
                "parts": len(intent.update.parts),
                "commit": intent.update.commit,
            }
        if previous.epoch and intent.outcome and intent.outcome != previous.outcome:
            fields |= {"outcome": intent.outcome.result, "cause": intent.outcome.message or None}
            # Epochs are times in milliseconds.
            self.metrics.update_ended(
                intent.outcome.result, (intent.epoch - intent.outcome.update) / 1000
            )
        log.info("intent", extra={"fields": fields})

    async def _abort_own(self, ids: list[str]) -> int:
        wanted = set(ids)
        matching = [
            r for r in self.requests if r.open and (not wanted or not wanted.isdisjoint(r.ids))
        ]
        links = {link for request in matching for link in request.links}
        for request in matching:
            request.abort()
        await asyncio.gather(*(link.delivered() for link in links))
        return len(matching)
