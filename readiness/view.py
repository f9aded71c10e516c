"""One process's view of its fleet, and the loop that keeps it and Redis in step."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol, TypeVar, TypeVarTuple

from redis.exceptions import ResponseError

from readiness import rules
from readiness.changes import Snapshot
from readiness.changes.recovery import is_behind, undoes
from readiness.changes.updates import with_sender
from readiness.keeper import Keeper
from readiness.records import FormatError, Intent, Preparation, Report
from readiness.refusals import Incomplete, Unavailable
from readiness.store import REDIS_ERRORS, Store, explain, is_from_cluster, is_from_replica

log = logging.getLogger("tidegate.fleet")

HEARTBEATS_PER_LEASE = 5
_LONGEST_FAULT = 300

Ts = TypeVarTuple("Ts")
Prepared = TypeVar("Prepared", bound=Preparation | None)
Change = Callable[[Snapshot, *Ts], Intent]  # a function of `readiness.changes`
Channels = Mapping[str, Callable[[bytes], None]]


class FleetListener(Protocol):
    """The process that owns a view. The view calls it synchronously."""

    def own_report(self) -> Report | None:
        """What to write in the next cycle, which also renews a lease. None for no lease."""
        return None

    def linked_reports(self) -> Collection[Report]:
        """Of the workers that it knows to be alive. Their leases are renewed if need be."""
        return ()

    def on_intent(self, intent: Intent) -> None:
        """A newer intent has come, from Redis or over a link."""
        return

    def on_read(self) -> None:
        """The view has a new snapshot, or a fault."""
        return


class Bystander(FleetListener):
    """The listener of a process that only watches."""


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

    def covers(self, fleet: Snapshot, known: Intent) -> bool:
        if self._begins_at is None or self._clock() < self._begins_at:
            return False
        return not is_behind(fleet.intent, known) and fleet.now >= fleet.recovering_until


class FleetView:
    """The newest intent that this process has seen, and its last snapshot of Redis."""

    def __init__(
        self, store: Store, trust: Trust, listener: FleetListener, keeper: Keeper | None = None
    ) -> None:
        self.store = store
        self.keeper = keeper
        self.lease = trust.lease
        self.heartbeat = trust.lease / HEARTBEATS_PER_LEASE  # seconds from one to the next
        self.intent = Intent()
        self.snapshot = Snapshot(self.intent, {}, 0)
        self.trusted = False  # whether `snapshot` lists every member
        # A record that can't be read ends a process, unless that has other fleets to serve.
        self.outlives_faults = False
        self.fault: str | None = None
        # The last pause and the last updates that this process began.
        self.own_pause: Intent | None = None
        self.own_updates: deque[int] = deque(maxlen=2)
        self._trust = trust
        self._listener = listener
        self._has_answered = False
        # What is wrong with Redis, for "commands" and for the "subscription".
        self._problems: dict[str, str] = {}
        # An intent with a commit or a pause that ours lacks, but which can't simply replace ours.
        self._diverged: Intent | None = None
        self._cycle_wanted = asyncio.Event()
        self._cycle_ended = asyncio.Event()
        self._cycles_begun = 0
        self._cycles_ended = 0
        self._stopped = False

    @property
    def redis_up(self) -> bool:
        return self._has_answered and not self._problems

    @property
    def redis_error(self) -> str | None:
        return next(iter(self._problems.values()), None)

    def learn(self, intent: Intent) -> None:
        """The only way in for an intent, so no process goes back on what it has seen."""
        if intent.epoch > self.intent.epoch and not undoes(intent, self.intent):
            self.intent = intent
            self._listener.on_intent(intent)
            self.wake()
        elif undoes(self.intent, intent) and intent != self._diverged:
            self._diverged = intent
            self.wake()

    async def record(
        self, change: Change[*Ts], *arguments: *Ts, whole_part: bytes = b"", sender: str = ""
    ) -> Intent:
        """Record a change by compare-and-set, at once or not at all."""
        with self._refusing_without_redis():
            while True:
                fleet = await self._read_every_member()
                intent = with_sender(fleet, change(fleet, *arguments), sender)
                unchanged = intent is fleet.intent
                write = rules.write_intent(fleet, intent, whole_part, sender)
                if unchanged or await self.store.write(write):
                    self._note_own(fleet.intent, intent)
                    self.learn(intent)
                    return intent

    def _note_own(self, before: Intent, recorded: Intent) -> None:
        if recorded.pause and not before.pause:
            self.own_pause = recorded
        if recorded.last_update != before.last_update:
            self.own_updates.append(recorded.last_update)

    async def record_preparation(
        self, change: Callable[[Snapshot, *Ts], Prepared], *arguments: *Ts
    ) -> Prepared:
        """Likewise. None is for nothing to record."""
        with self._refusing_without_redis():
            while True:
                fleet = await self._read_every_member()
                preparation = change(fleet, *arguments)
                if preparation is None or preparation is fleet.preparation:
                    return preparation
                if await self.store.write(rules.write_preparation(fleet, preparation)):
                    return preparation

    async def _read_every_member(self) -> Snapshot:
        known = self.intent
        fleet = await self.store.read()
        if not self._trust.covers(fleet, known):
            waiting = "waiting one lease for every worker to report to Redis"
            raise Unavailable(self._with_cause(waiting), "starting")
        return fleet

    @contextlib.contextmanager
    def _refusing_without_redis(self) -> Iterator[None]:
        try:
            yield
        except REDIS_ERRORS as error:
            self.lose_redis(error)
            message = "Redis has failed, so the change may not have been recorded"
            raise Unavailable(self._with_cause(message)) from error

    def _with_cause(self, message: str) -> str:
        return f"{message}: {self.redis_error}" if self.redis_error else message

    # Waiting

    def meets(self, condition: Callable[[Snapshot], bool]) -> bool:
        """Whether the snapshot is whole and up to date, and `condition` holds for it."""
        up_to_date = self.snapshot.intent.epoch >= self.intent.epoch
        return self.trusted and up_to_date and condition(self.snapshot)

    async def until(self, condition: Callable[[Snapshot], bool]) -> Snapshot:
        """Wait until the fleet meets `condition`. Cancelling only stops the waiting."""
        await self.refresh()
        while not self.meets(condition):
            if self.fault:
                raise Unavailable(f"the fleet's records in Redis can't be read: {self.fault}")
            if not self.redis_up:
                message = "the change is recorded and will complete, but Redis has failed"
                raise Unavailable(self._with_cause(message))
            await self.next_cycle()
        return self.snapshot

    def check_kept(self) -> None:
        """For the end of a call whose change must outlast a restart."""
        if self.keeper and self.keeper.error:
            message = f"the change has been made, but a restart would undo it: {self.keeper.error}"
            raise Incomplete(message, "state_not_kept")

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
        """Run the next cycle now, rather than at the next heartbeat."""
        self._cycle_wanted.set()

    # The loop

    async def run(self, channels: Channels) -> None:
        """Cycle until stopped, and pass each message on `channels` to its handler."""
        listening = self._listen({"intent": lambda _: self.wake(), **channels})
        await asyncio.gather(self._cycle_each_heartbeat(), listening)

    async def _cycle_each_heartbeat(self) -> None:
        while not self._stopped:
            # Timed from the cycle's start, so that a slow Redis costs no more than it must.
            timer = asyncio.get_running_loop().call_later(self.heartbeat, self.wake)
            self._cycle_wanted.clear()
            self._cycles_begun += 1
            await self.cycle()
            self._cycles_ended = self._cycles_begun
            self._cycle_ended.set()
            self._cycle_ended.clear()
            await self._cycle_wanted.wait()
            timer.cancel()

    def stop(self) -> None:
        """Makes `run` return within a heartbeat. redis-py can swallow a cancellation."""
        self._stopped = True
        self.wake()

    async def cycle(self) -> None:
        """Read the fleet and write what follows, until a read needs no new intent."""
        try:
            while not await self._read_and_write():
                pass
        except REDIS_ERRORS as error:
            if is_from_cluster(error) and not self._has_answered:
                raise FormatError(explain(error)) from error
            self.lose_redis(error)
            if is_from_replica(error):
                # After a failover behind one address, only new connections reach the new primary.
                with contextlib.suppress(*REDIS_ERRORS):
                    await self.store.reconnect()
        except Exception as error:
            if not self.outlives_faults:
                raise
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        fault = f"{type(error).__name__}: {error}"[:_LONGEST_FAULT]
        if fault != self.fault:
            log.error("the fleet's records can't be read", extra={"fields": {"cause": fault}})
        self.fault = fault
        self.trusted = False
        self._listener.on_read()

    def lose_redis(self, error: Exception, connection: str = "commands") -> None:
        cause = explain(error)
        if not self._problems:
            refuses = isinstance(error, ResponseError)
            event = "Redis is unusable" if refuses else "Redis is unreachable"
            log.warning(event, extra={"fields": {"error": cause}})
        self._problems[connection] = cause
        self.trusted = False
        self._trust.redis_lost()

    def _regain_redis(self, connection: str) -> None:
        if self._problems.pop(connection, None) and not self._problems:
            log.info("Redis is reachable again")
            self.wake()

    async def _read_and_write(self) -> bool:
        """False if the fleet has changed since the read, by this write or by another's."""
        known = self.intent
        fleet = await self.store.read()
        self.learn(fleet.intent)
        if self._diverged and not undoes(self.intent, self._diverged):
            self._diverged = None
        if self._diverged and not is_behind(fleet.intent, known):
            known = self._diverged
        trusted = self._trust.covers(fleet, known)
        write = rules.next_write(
            fleet,
            known,
            report=self._listener.own_report(),
            lease=round(self.lease * 1000),
            trusted=trusted,
            linked=self._listener.linked_reports(),
        )
        if write and not await self._write(write, fleet):
            return False
        if self.keeper:  # before a waiter can tell its caller that a change has been made
            await self.keeper.keep(fleet)

        self._has_answered = True
        self.fault = None
        self._regain_redis("commands")
        if not self._problems:
            self._trust.redis_answered()
        # Only now does the ready key match the snapshot, so only now may waiters see it. Redis may
        # have been lost during the write, so trust is asked again.
        self.snapshot = fleet
        self.trusted = trusted and self._trust.covers(fleet, known)
        self._listener.on_read()
        return True

    async def _write(self, write: rules.Write, fleet: Snapshot) -> bool:
        """Whether `fleet` is still as good as current."""
        written = await self.store.write(write)
        if write.preparation:
            return False
        if write.intent:
            if written and write.recovering_until:
                fields = {"epoch": write.intent.epoch}
                log.warning("Redis was behind; wrote the intent back", extra={"fields": fields})
            return False
        if write.report and write.report != fleet.reports.get(write.report.id):
            self.wake()  # this report may be the one that an update was waiting for
        # A member's report is stored whatever has changed. If it read again after each conflict,
        # a pause would cost a read for every pair of workers.
        if write.report and write.report.id in fleet.reports and write.ready_until is None:
            return True
        changed = any(each.report != fleet.reports.get(each.report.id) for each in write.renewals)
        return written and not changed

    async def _listen(self, channels: Channels) -> None:
        """A message about a change only hastens a cycle, so losing it costs one heartbeat."""
        while not self._stopped:
            messages = self.store.listen(channels, self.heartbeat, patience=HEARTBEATS_PER_LEASE)
            try:
                async with contextlib.aclosing(messages):
                    async for message in messages:
                        if self._stopped:
                            return
                        self._regain_redis("subscription")
                        if message:
                            _deliver(*message, channels)
            except REDIS_ERRORS as error:
                # The pool reconnects without a word, so this may be the only sign of a restart.
                self.lose_redis(error, "subscription")
                self.wake()
                await asyncio.sleep(self.heartbeat / 2)


def _deliver(channel: str, data: bytes, channels: Channels) -> None:
    try:
        channels[channel](data)
    except (ValueError, TypeError):
        log.warning("ignoring a malformed message", extra={"fields": {"channel": channel}})
