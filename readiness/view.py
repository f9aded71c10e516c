"""One process's view of its fleet, and the loop that keeps it and Redis in step."""

import asyncio
import logging
import time
from collections.abc import Callable

from redis.exceptions import RedisError

from readiness import rules
from readiness.changes import Refused, Snapshot
from readiness.records import Intent, Report
from readiness.store import Store
from tidegate.runtime.wakeup import Signal

log = logging.getLogger("tidegate.fleet")

BEATS_PER_LEASE = 5
REDIS_ERRORS = (RedisError, OSError)


class FleetView:
    """The newest intent that this process has seen, from Redis or from a link, and the last snapshot."""

    def __init__(self, store: Store, lease: float, *, fresh_redis: bool = False) -> None:
        self.store = store
        self.lease = lease
        self.intent = Intent()
        self.snapshot = Snapshot(self.intent, {}, 0)
        self.redis_up = False
        # Whether the snapshot can be taken to list every member.
        self.trusted = False
        self.changed = Signal()
        # Hooks, all synchronous. A worker sets `report`; `on_read` may change what it returns.
        self.report: Callable[[], Report | None] = lambda: None
        self.on_intent: Callable[[Intent], None] = lambda intent: None
        self.on_read: Callable[[], None] = lambda: None
        self.channels: dict[str, Callable[[bytes], None]] = {"intent": lambda _: self.wake()}
        self._trust_at: float | None = 0.0 if fresh_redis else None
        self._last_error = ""
        self._wanted = asyncio.Event()
        self._cycles_begun = self._cycles_ended = 0
        self._stopped = False

    def offer(self, intent: Intent) -> None:
        """The only way in for an intent, so that no process acts on an older one than it has seen."""
        if intent.epoch > self.intent.epoch:
            self.intent = intent
            self.on_intent(intent)
            self.wake()

    def wake(self) -> None:
        self._wanted.set()

    async def refresh(self) -> None:
        """Wait for a cycle that begins after this call. Concurrent callers share it."""
        target = self._cycles_begun + 1
        self.wake()
        while self._cycles_ended < target:
            await self.changed.wait()

    async def record(self, change: Callable[[Snapshot], Intent]) -> Intent:
        """Record a change by compare-and-set, at once or not at all."""
        try:
            while True:
                known = self.intent.epoch
                fleet = await self.store.read()
                if not self._trusts(fleet, known):
                    raise Refused(503, "waiting one lease for every worker to report to Redis")
                intent = change(fleet)
                if intent is fleet.intent or await self.store.write(
                    rules.Write(fleet.revision, intent)
                ):
                    self.offer(intent)
                    return intent
        except REDIS_ERRORS as error:
            self._lose_redis(error)
            raise Refused(
                503, "Redis is unreachable, so the change may not have been recorded"
            ) from error

    async def until(self, condition: Callable[[Snapshot], bool]) -> Snapshot:
        """Wait for a trusted snapshot that meets `condition`. Cancelling only stops the waiting."""
        await self.refresh()
        while not (
            self.trusted
            and self.snapshot.intent.epoch >= self.intent.epoch
            and condition(self.snapshot)
        ):
            if not self.redis_up:
                raise Refused(
                    503, "Redis became unreachable; the change is recorded and will complete"
                )
            await self.changed.wait()
        return self.snapshot

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while not self._stopped:
                self._wanted.clear()
                self._cycles_begun += 1
                try:
                    await self._cycle()
                except REDIS_ERRORS as error:
                    self._lose_redis(error)
                self._cycles_ended = self._cycles_begun
                self.changed.notify()
                timer = asyncio.get_running_loop().call_later(
                    self.lease / BEATS_PER_LEASE, self.wake
                )
                await self._wanted.wait()
                timer.cancel()

    def stop(self) -> None:
        """Cancelling is not enough, since redis-py can swallow a cancellation."""
        self._stopped = True
        self.wake()

    async def _cycle(self) -> None:
        while True:
            known = self.intent
            fleet = await self.store.read()
            if self._trust_at is None:
                self._trust_at = time.monotonic() + self.lease
            if not self.redis_up and self._last_error:
                log.info("Redis is reachable again")
            self.redis_up, self._last_error = True, ""
            # Waiters must not see the snapshot before the ready key matches it.
            trusted = self._trusts(fleet, known.epoch)
            self.offer(fleet.intent)
            write = rules.next_write(fleet, known, self.report(), round(self.lease * 1000), trusted)
            written = write is None or await self.store.write(write)
            if written and not (write and write.intent):
                break
            if write and write.intent and known.epoch > fleet.intent.epoch:
                log.warning(
                    "Redis was behind; wrote the intent back",
                    extra={"fields": {"epoch": known.epoch}},
                )
        if write and write.report and write.report != fleet.reports.get(write.report.id):
            self.wake()  # this report may be the one that an update was waiting for
        self.snapshot, self.trusted = fleet, trusted and self._trust_at is not None
        self.on_read()

    def _trusts(self, fleet: Snapshot, known_epoch: int) -> bool:
        waited = self._trust_at is not None and time.monotonic() >= self._trust_at
        return waited and fleet.intent.epoch >= known_epoch and fleet.now >= fleet.recovering_until

    def _lose_redis(self, error: Exception) -> None:
        if not self._last_error:
            log.warning("Redis is unreachable", extra={"fields": {"error": str(error)}})
        self._last_error = str(error) or type(error).__name__
        self.redis_up, self.trusted, self._trust_at = False, False, None

    async def _listen(self) -> None:
        """Messages only hasten the next cycle, so a lost one costs a heartbeat and nothing else."""
        prefix = self.store.channel_prefix
        handlers = {(prefix + name).encode(): handler for name, handler in self.channels.items()}
        beat = self.lease / BEATS_PER_LEASE
        while not self._stopped:
            try:
                async with self.store.redis.pubsub() as subscription:
                    await subscription.subscribe(*handlers)
                    # Counted, not timed: a process that was itself frozen must not blame Redis and
                    # unsubscribe, since an abort sent meanwhile would succeed without it.
                    silent_beats = 0
                    while not self._stopped:
                        message = await subscription.get_message(timeout=beat)
                        silent_beats = 0 if message else silent_beats + 1
                        if message:
                            if message["type"] == "message":
                                handlers[message["channel"]](message["data"])
                        elif silent_beats >= 2 * BEATS_PER_LEASE:
                            raise TimeoutError("the subscription went silent")
                        elif silent_beats == BEATS_PER_LEASE:
                            await subscription.ping()
            except REDIS_ERRORS as error:
                # The pool reconnects without a word, so this may be the only sign of a restart.
                self._lose_redis(error)
                self.wake()
                await asyncio.sleep(beat / 2)
