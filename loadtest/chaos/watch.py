"""Samples Redis and each gateway's /ready, many times a second, without the product's own code."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import orjson
from redis.asyncio import Redis
from redis.exceptions import RedisError

from loadtest.chaos import http_client
from loadtest.chaos.history import History, Json, Period, Probe
from loadtest.chaos.stack import Stack
from readiness.records import parse_intent

# The source of the probes that read Redis. Other probes have a gateway's name.
READY_KEY = "ready key"
WAIT_SECONDS = 90
_KEY_PREFIX = "tidegate:default:"


class Stalled(Exception):
    """The fleet has not recovered, so the run can't go on."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One atomic read of Redis."""

    intent: Json  # empty if Redis has none
    members: list[Json]  # the reports of the workers whose lease is live
    ready: bool
    is_behind: bool  # it was restored from the past, and no process has put that right yet
    recovering: bool  # Redis has lost data, so its members may be too few or out of date

    def is_serving(self, url: str) -> bool:
        return any(member["url"] == url and member["state"] == "serving" for member in self.members)


class Watcher:
    def __init__(self, stack: Stack, history: History) -> None:
        # redis-py can swallow a cancellation, so the `follow` loops end on this flag instead.
        self.stopped = False
        self._stack = stack
        self._history = history
        self._clients: dict[str, Redis] = {}  # by URL, since Redis may fail over
        self._newest_epoch = 0
        self._epochs: dict[str, int] = {}  # the last one seen, by member

    async def read(self) -> Snapshot | None:
        """None if Redis doesn't answer."""
        url = self._stack.redis.url
        if url not in self._clients:
            self._clients[url] = Redis.from_url(url, socket_timeout=5)
        transaction = self._clients[url].pipeline(transaction=True)
        transaction.time()
        transaction.exists(_KEY_PREFIX + "ready")
        transaction.hgetall(_KEY_PREFIX + "state")
        transaction.hgetall(_KEY_PREFIX + "reports")
        transaction.zrange(_KEY_PREFIX + "leases", 0, -1, withscores=True)
        newest_before = self._newest_epoch
        try:
            clock, ready, state, reports, leases = await transaction.execute()
        except (RedisError, OSError):
            return None

        seconds, microseconds = clock
        now_ms = seconds * 1000 + microseconds / 1000
        members = []
        for member_id, lease_ends_ms in leases:
            if lease_ends_ms > now_ms and member_id in reports:
                members.append(orjson.loads(reports[member_id]))
        intent = orjson.loads(state.get(b"intent", b"{}"))
        is_behind = intent.get("epoch", 0) < newest_before
        self._newest_epoch = max(self._newest_epoch, intent.get("epoch", 0))
        return Snapshot(
            intent=intent,
            members=members,
            ready=bool(ready),
            is_behind=is_behind,
            recovering=is_behind or now_ms < int(state.get(b"recovering_until", 0)),
        )

    # Waiting

    async def until(self, condition: Callable[[Snapshot], object], what: str) -> None:
        deadline = self._history.now() + WAIT_SECONDS
        while True:
            snapshot = await self.read()
            if snapshot and condition(snapshot):
                return
            if self._history.now() > deadline:
                raise Stalled(f"waited {WAIT_SECONDS} s for {what}; Redis has {snapshot}")
            await asyncio.sleep(0.02)

    async def until_ok(self, port: int, path: str) -> None:
        deadline = self._history.now() + WAIT_SECONDS
        while True:
            status, body = await http_client.fetch(port, path)
            if status == 200:
                return
            if self._history.now() > deadline:
                what = f"{path} on port {port}"
                raise Stalled(f"waited {WAIT_SECONDS} s for {what}, which says {(status, body)}")
            await asyncio.sleep(0.05)

    async def statuses(self, gateway: str) -> list[Json]:
        """/status of each of the gateway's processes. Any may answer, so it asks until all have."""
        port = self._stack.servers[gateway].port
        count = self._stack.process_count(gateway)
        deadline = self._history.now() + WAIT_SECONDS
        by_index = {}
        while True:
            status, reply = await http_client.fetch(port, "/status", seconds=10)
            if status == 200:
                by_index[reply.get("process_index", 0)] = reply
            if len(by_index) == count:
                return list(by_index.values())
            if self._history.now() > deadline:
                answered = f"{len(by_index)} of its {count} processes"
                raise Stalled(f"waited {WAIT_SECONDS} s for {gateway}; {answered} have answered")
            await asyncio.sleep(0.02)

    # Sampling

    async def follow_gateway(self, name: str) -> None:
        history = self._history
        while not self.stopped:
            began = history.now()
            status, _ = await http_client.fetch(self._stack.servers[name].port, "/ready")
            period = Period(began, history.now())
            ready = None if status == http_client.NO_REPLY else status == 200
            history.probes.append(Probe(name, period, ready))
            await asyncio.sleep(0.05)

    async def follow_own_stalls(self) -> None:
        history = self._history
        while not self.stopped:
            began = history.now()
            await asyncio.sleep(0.05)
            if history.now() - began > self._stack.lease / 2:
                history.own_stalls.append(Period(began, history.now()))

    async def follow_redis(self) -> None:
        history = self._history
        while not self.stopped:
            began = history.now()
            snapshot = await self.read()
            period = Period(began, history.now())
            ready = snapshot.ready if snapshot else None
            history.probes.append(Probe(READY_KEY, period, ready))
            if snapshot and snapshot.intent:
                self._record_unready_periods(snapshot, period)
                self._check_ready_key(snapshot)
            # A restored Redis shows the past, which says nothing of any process.
            if snapshot and snapshot.intent and not snapshot.is_behind:
                self._check_epochs(snapshot)
                self._record_version(snapshot, period)
            await asyncio.sleep(0.02)
        for client in self._clients.values():
            await client.aclose()

    def _record_unready_periods(self, snapshot: Snapshot, read: Period) -> None:
        # A process that was frozen through the end of a pause or an update may write it back to an
        # empty Redis for a moment. So what a recovering Redis shows may be over already.
        if snapshot.recovering:
            return
        for cause in _pause_and_update(snapshot.intent):
            # Redis answers at some moment within a read. So the cause was certainly in force from
            # the end of the first read that shows it until the start of the last.
            unready = self._history.unready_periods.setdefault(cause, Period(began=read.ended))
            unready.ended = read.began

    def _check_ready_key(self, snapshot: Snapshot) -> None:
        causes = _pause_and_update(snapshot.intent)
        # A new adapter, or the end of one, changes nothing that is being served.
        awaited = parse_intent(snapshot.intent).epoch_for_readiness
        for member in snapshot.members:
            if member["epoch"] < awaited:
                causes.append(f"{member['id']} is behind")
        if snapshot.ready and causes:
            detail = f"the ready key exists despite: {', '.join(causes)}"
            self._history.breach("invariant 1", detail)

    def _check_epochs(self, snapshot: Snapshot) -> None:
        for member in snapshot.members:
            previous = self._epochs.get(member["id"], 0)
            if member["epoch"] < previous:
                detail = f"{member['id']} went from epoch {previous} to {member['epoch']}"
                self._history.breach("invariant 3", detail)
            self._epochs[member["id"]] = member["epoch"]

    def _record_version(self, snapshot: Snapshot, read: Period) -> None:
        label = snapshot.intent["weights"]["version"]
        changes = self._history.fleet_versions
        last_label = changes[-1][1] if changes else None
        if label != last_label:
            changes.append((read.ended, label))


def _pause_and_update(intent: Json) -> list[str]:
    """Descriptions of the pause and the update that the intent holds, if any."""
    causes = []
    if intent["pause"]:
        causes.append(f"the {intent['pause']} pause of epoch {intent['pause_epoch']}")
    if intent["update"]:
        causes.append(f"update {intent['update']['id']}")
    return causes
