"""Telling gateways of free slots and of a backlog, so that work goes where there is room."""

import asyncio

from engine_worker.membership.links import Links
from engine_worker.membership.member import Member
from tidegate.protocol.messages import Room

# Changes within this time make one message.
_GATHER_SECONDS = 0.025


class RoomReporter:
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
