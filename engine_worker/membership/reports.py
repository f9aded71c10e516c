"""What a worker says about itself: to Redis through its view, and to gateways in heartbeats."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from engine_worker.membership.agreement import Agreement
from engine_worker.membership.backend import Backend
from engine_worker.membership.links import Links
from engine_worker.membership.member import Member
from engine_worker.updates.updater import Updater
from readiness.records import Report
from readiness.store import REDIS_ERRORS
from readiness.view import HEARTBEATS_PER_LEASE, FleetView
from tidegate.protocol.messages import Heartbeat, Room

log = logging.getLogger("tidegate.worker")

# Changes of the room within this time make one message.
_GATHER_SECONDS = 0.025


class Reporter:
    def __init__(
        self,
        identity: Report,
        member: Member,
        updater: Updater,
        backend: Backend,
        links: Links,
        view: FleetView,
        agreement: Agreement,
    ) -> None:
        self._identity = replace(identity, features=identity.features + backend.features)
        self._member = member
        self._updater = updater
        self._backend = backend
        self._links = links
        self._view = view
        self._agreement = agreement
        self._withheld: Report | None = None
        self._announced: Report | None = None
        self._left = False
        self._last_content = identity
        self._serial = 0
        # Until Redis says otherwise, there may be gateways that can't reach us.
        self._gateways_lack_us = True
        self._saw_wrong_key = False

    def report(self) -> Report:
        content = self._updater.add_to(self._withheld or self._member.report(self._identity))
        content = self._agreement.add_to(content)
        content = replace(content, cut_off=self._view.redis_error is not None)
        if self._left:
            content = replace(content, state="draining")
        elif content.state == "serving" and self._gateways_lack_us and not self._links:
            content = replace(content, state="stale", unreachable=True, error=self._why_no_link())
        if content != self._last_content:
            self._last_content = content
            self._serial += 1
        return replace(content, serial=self._serial)

    def report_for_lease(self) -> Report | None:
        """None lets the lease lapse."""
        if not self._agreement.checked:
            return None
        fleet_has_our_model = self._member.intent.model in (None, self._member.model)
        if self._backend.healthy and fleet_has_our_model and not self._left:
            return self.report()
        return None

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.report(), len(self._member.queue.sequences))

    def announce(self) -> None:
        """If the report has changed, send it now rather than with the next heartbeat."""
        heartbeat = self.heartbeat()
        if heartbeat.report != self._announced:
            self._announced = heartbeat.report
            self._links.broadcast(heartbeat)
            self._view.wake()

    @contextlib.contextmanager
    def withholding(self) -> Iterator[None]:
        """Inside the block, the member is reported as it was on entry."""
        self._withheld = self._member.report(self._identity)
        try:
            yield
        finally:
            self._withheld = None
            self.announce()

    def stop_renewing(self) -> None:
        self._left = True
        self.announce()

    async def keep_links(self) -> None:
        """Send heartbeats and drop silent gateways. This needs no Redis, so streams outlast it."""
        while True:
            await asyncio.sleep(self._view.heartbeat)
            self._links.close_silent(HEARTBEATS_PER_LEASE if self._backend.healthy else 0)
            self._links.broadcast(self.heartbeat())

    # A worker that no gateway can reach serves nobody, and must not pass for ready.

    async def watch_for_gateways(self) -> None:
        heartbeats_unreached = 0
        while True:
            if self._links:
                self._gateways_lack_us = False
                self._saw_wrong_key = False
            else:
                with contextlib.suppress(*REDIS_ERRORS):
                    self._gateways_lack_us = await self._view.store.count_gateways() > 0
                self.announce()
            unreached = self._gateways_lack_us and not self._links and self._view.redis_up
            heartbeats_unreached = heartbeats_unreached + 1 if unreached else 0
            if heartbeats_unreached == HEARTBEATS_PER_LEASE:
                log.warning("unreachable", extra={"fields": {"cause": self._why_no_link()}})
            await asyncio.sleep(self._view.heartbeat)

    def note_wrong_key(self) -> None:
        self._saw_wrong_key = True

    def _why_no_link(self) -> str:
        if self._saw_wrong_key:
            return "no gateway has a link to it, and callers show another --worker-key"
        return f"no gateway has a link to it at {self._identity.url}; see --advertise"


class RoomReporter:
    """Tells gateways of free slots and of a backlog, so that work goes where there is room."""

    def __init__(self, member: Member, links: Links) -> None:
        self._member = member
        self._links = links
        self._sent: int | None = None
        self._is_due = False

    def note_change(self) -> None:
        """Call it whenever the room may have changed."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._send_if_changed)

    def send(self) -> None:
        self._sent = self._member.room
        self._links.broadcast(Room(self._sent))

    def _send_if_changed(self) -> None:
        self._is_due = False
        if self._member.room != self._sent:
            self.send()
