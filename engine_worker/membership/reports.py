"""What a worker says about itself: to Redis through its view, and to gateways in heartbeats."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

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


@dataclass
class Reporter:
    identity: Report
    member: Member
    updater: Updater
    backend: Backend
    links: Links
    view: FleetView
    agreement: Agreement

    _withheld: Report | None = None
    _announced: Report | None = None
    _left: bool = False
    _last_content: Report | None = None
    _serial: int = 0
    # Until Redis says otherwise, there may be gateways that can't reach us.
    _gateways_lack_us: bool = True
    _saw_wrong_key: bool = False
    _sent_room: tuple[int, int] | None = None
    _room_is_due: bool = False

    def report(self) -> Report:
        content = self.updater.add_to(self._withheld or self.member.report(self.identity))
        content = self.agreement.add_to(content)
        content = replace(content, cut_off=self.view.redis_error is not None)
        if self._left:
            content = replace(content, state="draining")
        elif content.state == "serving" and self._gateways_lack_us and not self.links:
            content = replace(content, state="stale", unreachable=True, error=self._why_no_link())
        if content != self._last_content:
            self._last_content = content
            self._serial += 1
        return replace(content, serial=self._serial)

    def report_for_lease(self) -> Report | None:
        """None lets the lease lapse."""
        if not self.agreement.checked:
            return None
        fleet_has_our_model = self.member.intent.model in (None, self.member.model)
        if self.backend.healthy and fleet_has_our_model and not self._left:
            return self.report()
        return None

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.report(), len(self.member.queue.sequences))

    def announce(self) -> None:
        """If the report has changed, send it now rather than with the next heartbeat."""
        heartbeat = self.heartbeat()
        if heartbeat.report != self._announced:
            self._announced = heartbeat.report
            self.links.broadcast(heartbeat)
            self.view.wake()

    @contextlib.contextmanager
    def withholding(self) -> Iterator[None]:
        """Inside the block, the member is reported as it was on entry."""
        self._withheld = self.member.report(self.identity)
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
            await asyncio.sleep(self.view.heartbeat)
            self.links.close_silent(HEARTBEATS_PER_LEASE if self.backend.healthy else 0)
            self.links.broadcast(self.heartbeat())

    # A worker that no gateway can reach serves nobody, and must not pass for ready.

    async def watch_for_gateways(self) -> None:
        heartbeats_unreached = 0
        while True:
            if self.links:
                self._gateways_lack_us = False
                self._saw_wrong_key = False
            else:
                with contextlib.suppress(*REDIS_ERRORS):
                    self._gateways_lack_us = await self.view.store.count_gateways() > 0
                self.announce()
            unreached = self._gateways_lack_us and not self.links and self.view.redis_up
            heartbeats_unreached = heartbeats_unreached + 1 if unreached else 0
            if heartbeats_unreached == HEARTBEATS_PER_LEASE:
                log.warning("unreachable", extra={"fields": {"cause": self._why_no_link()}})
            await asyncio.sleep(self.view.heartbeat)

    def note_wrong_key(self) -> None:
        self._saw_wrong_key = True

    def _why_no_link(self) -> str:
        if self._saw_wrong_key:
            return "no gateway has a link to it, and callers show another --worker-key"
        return f"no gateway has a link to it at {self.identity.url}; see --advertise"

    # Gateways hear of free slots and of a backlog, so that work goes where there is room.

    def room_may_have_changed(self) -> None:
        if not self._room_is_due:
            self._room_is_due = True
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._send_room_if_changed)

    def send_room(self) -> None:
        self._sent_room = self._room_and_held_back()
        self.links.broadcast(Room(self.member.room))

    def _room_and_held_back(self) -> tuple[int, int]:
        """A gateway takes each choice that it sends off the room, even one that is held back."""
        return self.member.room, self.member.queue.shares.held_back

    def _send_room_if_changed(self) -> None:
        self._room_is_due = False
        if self._room_and_held_back() != self._sent_room:
            self.send_room()
