"""Rollouts and rollbacks of the real model under steady traffic through the example HAProxy."""

import asyncio
import contextlib
import random
import statistics
import time
from dataclasses import dataclass, field

import httpx
import uvloop
from redis.client import PubSub

from loadtest.bench.client import Client, completion
from loadtest.bench.figures import Figure
from loadtest.bench.stacks import new_fleet
from loadtest.harness.checkpoints import REAL_BASE_MODEL
from loadtest.harness.fleet import Fleet
from loadtest.harness.haproxy import HAProxy

_COMMITS = 20
_CLIENTS = 4
_PROMPT_TOKENS = 8
_OUTPUT_TOKENS = 16


@dataclass
class Run:
    streams: int = 0
    absences: list[float] = field(default_factory=list)  # of the ready key, in seconds
    durations: list[float] = field(default_factory=list)  # of the calls


def measure() -> list[Figure]:
    with new_fleet() as fleet:
        fleet.start(workers=2, gateways=2, engine="torch", served_model_name="bench")
        run = roll_out_and_back(fleet, REAL_BASE_MODEL, _COMMITS)
    absent = {"median": statistics.median(run.absences) * 1e3, "longest": max(run.absences) * 1e3}
    whole = {"median": statistics.median(run.durations), "longest": max(run.durations)}
    load = f"{_COMMITS} rollouts and rollbacks under {run.streams} streams, none of which failed"
    return [Figure(load, "ms without the ready key", absent), Figure(load, "seconds each", whole)]


def roll_out_and_back(fleet: Fleet, source: str, commits: int) -> Run:
    """Raises if a request fails, a stream is cut, or a commit leaves the ready key in place."""
    haproxy = HAProxy(fleet.gateways, fleet.folder)
    try:
        with _events_of_the_ready_key(fleet) as events:
            return uvloop.run(_under_traffic(fleet, haproxy, events, source, commits))
    finally:
        haproxy.kill()


async def _under_traffic(
    fleet: Fleet, haproxy: HAProxy, events: PubSub, source: str, commits: int
) -> Run:
    run = Run()
    done = asyncio.Event()

    async def keep_streaming() -> None:
        while not done.is_set():
            prompt = random.choices(range(3, 256), k=_PROMPT_TOKENS)
            # Only a new connection is sure to meet the balancer's view of readiness.
            with contextlib.closing(await Client.connect(haproxy.inference_port)) as client:
                await client.send(completion(_OUTPUT_TOKENS, prompt))
            run.streams += 1

    control_url = f"http://127.0.0.1:{haproxy.control_port}"
    async with (
        httpx.AsyncClient(base_url=control_url, timeout=600, trust_env=False) as control,
        asyncio.TaskGroup() as clients,
    ):
        for _ in range(_CLIENTS):
            clients.create_task(keep_streaming())
        for commit in range(commits):
            path = "/roll_back_weights" if commit % 2 else "/roll_out_weights"
            body = {} if commit % 2 else {"model_path": source}
            began = time.perf_counter()
            call = asyncio.create_task(control.post(path, json=body))
            absence = await asyncio.to_thread(_absence_of_the_ready_key, fleet, call)
            (await call).raise_for_status()
            run.absences.append(absence)
            run.durations.append(time.perf_counter() - began)
            if b"del" not in _events_so_far(events):
                raise RuntimeError(f"the ready key was not deleted during {path}")
        done.set()
    return run


def _events_of_the_ready_key(fleet: Fleet) -> PubSub:
    """Redis tells of each deletion, even of one that is too brief for polling to see."""
    fleet.redis.client.config_set("notify-keyspace-events", "Kg")
    events: PubSub = fleet.redis.client.pubsub()
    events.subscribe(f"__keyspace@0__:tidegate:{fleet.name}:ready")
    _events_so_far(events)  # by when the subscription holds
    return events


def _events_so_far(events: PubSub) -> list[bytes]:
    events.ping()  # its answer follows every earlier event
    names = []
    while (event := events.get_message(timeout=30)) and event["type"] != "pong":
        names.append(event["data"])
    return names


def _absence_of_the_ready_key(fleet: Fleet, call: asyncio.Task[httpx.Response]) -> float:
    """In seconds, until the call has returned and the key is back. It looks every millisecond."""
    absence = 0.0
    looked_at = time.perf_counter()
    while True:
        is_present = fleet.ready_key()
        now = time.perf_counter()
        if not is_present:
            absence += now - looked_at
        elif call.done():
            return absence
        looked_at = now
        time.sleep(0.001)
