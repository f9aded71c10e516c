"""A link's commands, from when they are queued until the worker has carried them out."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from readiness.records import Intent
from tidegate.protocol.commands import Command, encode_call
from tidegate.runtime.wakeup import Signal

# A worker carries out one call's commands in one turn of its event loop.
_MOST_COMMANDS_PER_CALL = 256


class SentCall(NamedTuple):
    number: int
    body: bytes
    commands: int


class Outbox:
    """Commands leave in order, in numbered calls, so an abort can't overtake its submit."""

    def __init__(self, intent_to_send: Callable[[], Intent | None]) -> None:
        self.call_wanted = asyncio.Event()
        self.unacknowledged: deque[SentCall] = deque()
        self.last_acknowledged = 0
        self._intent_to_send = intent_to_send
        self._unsent: list[Command] = []
        self._last_number = 0
        self._queued = 0
        self._delivered = 0
        self._delivery = Signal()

    def add(self, command: Command) -> None:
        self._unsent.append(command)
        self._queued += 1
        self.call_wanted.set()

    def next_call(self) -> SentCall:
        """It is kept until it has been acknowledged."""
        commands = self._unsent[:_MOST_COMMANDS_PER_CALL]
        del self._unsent[:_MOST_COMMANDS_PER_CALL]
        if not self._unsent:
            self.call_wanted.clear()
        self._last_number += 1
        # Our intent goes first, so that a continuation never meets older weights.
        body = encode_call(self._last_number, self._intent_to_send(), commands)
        call = SentCall(self._last_number, body, len(commands))
        self.unacknowledged.append(call)
        return call

    def acknowledge(self, number: int) -> None:
        """The worker has carried out every call up to this one."""
        while self.unacknowledged and self.unacknowledged[0].number <= number:
            call = self.unacknowledged.popleft()
            self.last_acknowledged = call.number
            self._delivered += call.commands
        self._delivery.notify()

    async def delivered(self) -> None:
        """Wait until the worker has the commands queued so far, or they have been discarded."""
        queued = self._queued
        while self._delivered < queued:
            await self._delivery.wait()

    async def until_a_command_waits(self) -> None:
        """For a sender that has given up. Wishes for a call without commands are dropped."""
        while self._delivered == self._queued:
            self.call_wanted.clear()
            await self.call_wanted.wait()

    def discard_all(self) -> None:
        """For a link that is lost. Its worker ends all of the link's requests by itself."""
        self._unsent = []
        self.unacknowledged.clear()
        self._delivered = self._queued
        self._delivery.notify()
