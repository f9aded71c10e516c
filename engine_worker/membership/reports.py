"""What a worker says about itself: to Redis through its view, and to gateways in heartbeats."""

import asyncio
import contextlib
from collections.abc import Iterator

from engine_worker.membership.agreement import Agreement
from engine_worker.membership.backend import Backend
from engine_worker.membership.links import Links
from engine_worker.membership.member import Member
from engine_worker.updates.updater import Updater
from readiness.records import Report
from readiness.view import FleetView
from tidegate.protocol.messages import Beat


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
        self._identity = identity
        self._member = member
        self._updater = updater
        self._backend = backend
        self._links = links
        self._view = view
        self._agreement = agreement
        self._withheld: Report | None = None
        self._announced: Report | None = None
        self._left = False

    def report(self) -> Report:
        report = self._withheld or self._member.report(self._identity)
        return self._agreement.add_to(self._updater.add_to(report))

    def report_for_lease(self) -> Report | None:
        """None lets the lease lapse."""
        if not self._agreement.checked:
            return None
        fleet_has_our_model = self._member.intent.model in (None, self._member.model)
        if self._backend.healthy and fleet_has_our_model and not self._left:
            return self.report()
        return None

    def beat(self) -> Beat:
        return Beat(self.report(), len(self._member.scheduler.sequences))

    def announce(self) -> None:
        """If the report has changed, send it now rather than with the next heartbeat."""
        beat = self.beat()
        if beat.report != self._announced:
            self._announced = beat.report
            self._links.broadcast(beat)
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

    async def keep_links(self) -> None:
        """Send heartbeats and drop silent gateways. This needs no Redis, so streams outlast it."""
        while True:
            await asyncio.sleep(self._view.beat)
            self._links.close_silent(self._view.lease if self._backend.healthy else 0)
            self._links.broadcast(self.beat())
