"""One process's view of its fleet, and the loop that keeps it and Redis in step."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from readiness import rules
from readiness.changes import Refused, Snapshot
from readiness.records import Intent, Report
from readiness.store import REDIS_ERRORS, Store

log = logging.getLogger("tidegate.fleet")

BEATS_PER_LEASE = 5

Channels = Mapping[str, Callable[[bytes], None]]


class FleetListener(Protocol):
    """The process that owns a view. The view calls it synchronously."""

    def own_report(self) -> Report | None:
        """What to write in the next cycle, which also renews a lease. None for no lease."""

    def on_intent(self, intent: Intent) -> None:
        """A newer intent has come, from Redis or over a link."""

    def on_read(self) -> None:
        """The view has a new snapshot."""


class Bystander:
    """The listener of a process that only watches."""

    def own_report(self) -> None:
        return None

    def on_intent(self, intent: Intent) -> None:
        return None

    def on_read(self) -> None:
        return None


class Trust:
    """Whether Redis can be taken to list every member.

    Redis may have restarted empty while this process wasn't watching. Each member reports within
    a lease, so the list is whole again once we have watched for that long.
    """

    def __init__(
        self, lease: float, *, fresh_redis: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.lease = lease
        self._clock = clock
        # A Redis that was started for this fleet has no members to lose.
        self._begins_at: float | None = 0.0 if fresh_redis else None

    def redis_answered(self) -> None:
        if self._begins_at is None:
            self._begins_at = self._clock() + self.lease

    def redis_lost(self) -> None:
        self._begins_at = None

    def covers(self, fleet: Snapshot, known_epoch: int) -> bool:
        if self._begins_at is None or self._clock() < self._begins_at:
            return False
        return fleet.intent.epoch >= known_epoch and fleet.now >= fleet.recovering_until


class FleetView:
    """The newest intent that this process has seen, and its last snapshot of Redis."""

    def __init__(self, store: Store, trust: Trust, listener: FleetListener) -> None:
        self.store = store
        self.lease = trust.lease
        self.beat = trust.lease / BEATS_PER_LEASE
        self.intent = Intent()
        self.snapshot = Snapshot(self.intent, {}, 0)
        self.redis_up = False
        self.trusted = False  # whether `snapshot` lists every member
        self._trust = trust
        self._listener = listener
        self._outage_logged = False
        self._cycle_wanted = asyncio.Event()
        self._cycle_ended = asyncio.Event()
        self._cycles_begun = 0
        self._cycles_ended = 0
        self._stopped = False

    def offer(self, intent: Intent) -> None:
        """The only way in for an intent, so no process acts on an older one than it has seen."""
        if intent.epoch > self.intent.epoch:
            self.intent = intent
            self._listener.on_intent(intent)
            self.wake()

    async def record(self, change: Callable[[Snapshot], Intent]) -> Intent:
        """Record a change by compare-and-set, at once or not at all."""
        try:
            while True:
                known_epoch = self.intent.epoch
                fleet = await self.store.read()
                if not self._trust.covers(fleet, known_epoch):
                    raise Refused(503, "waiting one lease for every worker to report to Redis")
                intent = change(fleet)
                unchanged = intent is fleet.intent
                if unchanged or await self.store.write(rules.Write(fleet.revision, intent)):
                    self.offer(intent)
                    return intent
        except REDIS_ERRORS as error:
            self.lose_redis(error)
            message = "Redis is unreachable, so the change may not have been recorded"
            raise Refused(503, message) from error

    # Waiting

    def meets(self, condition: Callable[[Snapshot], bool]) -> bool:
        """Whether the snapshot is whole and up to date, and `condition` holds for it."""
        up_to_date = self.snapshot.intent.epoch >= self.intent.epoch
        return self.trusted and up_to_date and condition(self.snapshot)

    async def until(self, condition: Callable[[Snapshot], bool]) -> Snapshot:
        """Wait until the fleet meets `condition`. Cancelling only stops the waiting."""
        await self.refresh()
        while not self.meets(condition):
            if not self.redis_up:
                message = "Redis became unreachable; the change is recorded and will complete"
                raise Refused(503, message)
            await self.next_cycle()
        return self.snapshot

    async def refresh(self) -> None:
        """Wait for a cycle that begins after this call. Concurrent callers share it."""
        target = self._cycles_begun + 1
        self.wake()
        while self._cycles_ended < target:
            await self.next_cycle()

    async def next_cycle(self) -> None:
        """Wait for the end of a cycle, whether or not it reached Redis."""
        await self._cycle_ended.wait()

    def wake(self) -> None:
        """Run the next cycle now, rather than at the next beat."""
        self._cycle_wanted.set()

    # The loop

    async def run(self, channels: Channels) -> None:
        """Cycle until stopped, and pass each message on `channels` to its handler."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen({"intent": lambda _: self.wake(), **channels}))
            while not self._stopped:
                self._cycle_wanted.clear()
                self._cycles_begun += 1
                await self.cycle()
                self._cycles_ended = self._cycles_begun
                self._cycle_ended.set()
                self._cycle_ended.clear()
                timer = asyncio.get_running_loop().call_later(self.beat, self.wake)
                await self._cycle_wanted.wait()
                timer.cancel()

    def stop(self) -> None:
        """Makes `run` return within a beat. redis-py can swallow a cancellation."""
        self._stopped = True
        self.wake()

    async def cycle(self) -> None:
        """Read the fleet and write what follows, until a read needs no new intent."""
        try:
            while not await self._read_and_write():
                pass
        except REDIS_ERRORS as error:
            self.lose_redis(error)

    def lose_redis(self, error: Exception) -> None:
        if not self._outage_logged:
            log.warning("Redis is unreachable", extra={"fields": {"error": str(error)}})
        self._outage_logged = True
        self.redis_up = False
        self.trusted = False
        self._trust.redis_lost()

    async def _read_and_write(self) -> bool:
        """False if the fleet has changed since the read, by this write or by another's."""
        known = self.intent
        fleet = await self.store.read()
        self._redis_answered()
        trusted = self._trust.covers(fleet, known.epoch)
        self.offer(fleet.intent)
        report = self._listener.own_report()
        write = rules.next_write(fleet, known, report, round(self.lease * 1000), trusted)
        if write:
            written = await self.store.write(write)
            if write.recovering_until:
                fields = {"epoch": known.epoch}
                log.warning("Redis was behind; wrote the intent back", extra={"fields": fields})
            if write.intent or not written:
                return False
            if write.report and write.report != fleet.reports.get(write.report.id):
                self.wake()  # this report may be the one that an update was waiting for

        # Only now does the ready key match the snapshot, so only now may waiters see it. Redis may
        # have been lost during the write, so trust is asked again.
        self.snapshot = fleet
        self.trusted = trusted and self._trust.covers(fleet, known.epoch)
        self._listener.on_read()
        return True

    def _redis_answered(self) -> None:
        if self._outage_logged:
            log.info("Redis is reachable again")
        self._outage_logged = False
        self.redis_up = True
        self._trust.redis_answered()

    async def _listen(self, channels: Channels) -> None:
        """News of an intent or a report only hastens a cycle, so losing it costs one beat."""
        while not self._stopped:
            messages = self.store.listen(channels, self.beat, patience=BEATS_PER_LEASE)
            try:
                async with contextlib.aclosing(messages):
                    async for message in messages:
                        if self._stopped:
                            return
                        if message:
                            channel, data = message
                            channels[channel](data)
            except REDIS_ERRORS as error:
                # The pool reconnects without a word, so this may be the only sign of a restart.
                self.lose_redis(error)
                self.wake()
                await asyncio.sleep(self.beat / 2)
