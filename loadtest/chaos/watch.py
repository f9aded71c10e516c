"""Looks at Redis and at each gateway's /ready, many times a second, without the product's own code."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import orjson
from redis.asyncio import Redis
from redis.exceptions import RedisError

from loadtest.chaos import wire
from loadtest.chaos.history import History, Json, Period, Probe
from loadtest.chaos.stack import Stack

READY_KEY = "ready key"
WAIT_SECONDS = 90
_PREFIX = "tidegate:default:"


class Stalled(Exception):
    """The fleet has not recovered, so the run can't go on."""


@dataclass(frozen=True, slots=True)
class Reading:
    """One atomic read of Redis."""

    intent: Json
    members: list[Json]
    ready: bool
    recovering: bool  # Redis has lost data, so its members may be too few or out of date

    def serving(self, url: str) -> bool:
        return any(member["url"] == url and member["state"] == "serving" for member in self.members)


class Watcher:
    def __init__(self, stack: Stack, history: History) -> None:
        self.stopped = False  # cancelling is not enough, since redis-py can swallow a cancellation
        self._stack, self._history = stack, history
        self._redis = Redis.from_url(stack.redis.url, socket_timeout=5)
        self._epochs: dict[str, int] = {}

    async def read(self) -> Reading | None:
        with contextlib.suppress(RedisError, OSError):
            batch = self._redis.pipeline(transaction=True)
            batch.time()
            batch.exists(_PREFIX + "ready")
            batch.hgetall(_PREFIX + "state")
            batch.hgetall(_PREFIX + "reports")
            batch.zrange(_PREFIX + "leases", 0, -1, withscores=True)
            (seconds, micros), ready, state, reports, leases = await batch.execute()
            now = seconds * 1000 + micros / 1000
            return Reading(
                orjson.loads(state.get(b"intent", b"{}")),
                [
                    orjson.loads(reports[id])
                    for id, until in leases
                    if until > now and id in reports
                ],
                bool(ready),
                now < int(state.get(b"recovering_until", 0)),
            )
        return None

    async def until(self, condition: Callable[[Reading], object], what: str) -> Reading:
        deadline = self._history.now() + WAIT_SECONDS
        while not ((reading := await self.read()) and condition(reading)):
            if self._history.now() > deadline:
                raise Stalled(f"waited {WAIT_SECONDS} s for {what}; Redis has {reading}")
            await asyncio.sleep(0.02)
        return reading

    async def until_ok(self, port: int, path: str) -> None:
        deadline = self._history.now() + WAIT_SECONDS
        while (reply := await wire.fetch(port, path))[0] != 200:
            if self._history.now() > deadline:
                raise Stalled(
                    f"waited {WAIT_SECONDS} s for {path} on port {port}, which says {reply}"
                )
            await asyncio.sleep(0.05)

    async def follow_gateway(self, name: str) -> None:
        history = self._history
        while not self.stopped:
            began = history.now()
            status, _ = await wire.fetch(self._stack.servers[name].port, "/ready")
            history.probes.append(
                Probe(name, Period(began, history.now()), status == 200 if status else None)
            )
            await asyncio.sleep(0.05)

    async def follow_redis(self) -> None:
        history = self._history
        while not self.stopped:
            began = history.now()
            reading = await self.read()
            period = Period(began, history.now())
            history.probes.append(Probe(READY_KEY, period, reading.ready if reading else None))
            if reading and reading.intent:
                self._note(reading, period)
            await asyncio.sleep(0.02)
        await self._redis.aclose()

    def _note(self, reading: Reading, period: Period) -> None:
        history, intent = self._history, reading.intent
        holds = (
            [f"the {intent['pause']} pause of epoch {intent['pause_epoch']}"]
            if intent["pause"]
            else []
        )
        holds += [f"update {intent['update']['id']}"] if intent["update"] else []
        # A process that slept through their end may write them back to an empty Redis for a moment.
        for hold in [] if reading.recovering else holds:
            # In force from the answer to the first read that shows it, until the last one was sent.
            history.holds.setdefault(hold, Period(period.ended)).ended = period.began
        behind = [f"{m['id']} is behind" for m in reading.members if m["epoch"] < intent["epoch"]]
        if reading.ready and (holds or behind):
            history.breach(
                "invariant 1", f"the ready key exists despite: {', '.join(holds + behind)}"
            )
        for member in reading.members:
            if member["epoch"] < (seen := self._epochs.get(member["id"], 0)):
                history.breach(
                    "invariant 3", f"{member['id']} went from epoch {seen} to {member['epoch']}"
                )
            self._epochs[member["id"]] = member["epoch"]
        version = intent["weights"]["version"]
        if not history.fleet_versions or history.fleet_versions[-1][1] != version:
            history.fleet_versions.append((period.ended, version))
