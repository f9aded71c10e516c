"""The audit of an idle fleet: with no client left, no process may hold anything for one."""

import asyncio
from collections.abc import Iterator

import psutil

from loadtest.chaos import http_client
from loadtest.chaos.history import Breach, History, Json
from loadtest.chaos.stack import WORKERS, Stack

# Links, pooled connections and probes come to about 30 files. A process that leaks one for each
# request or fault soon has more than this.
_MAX_OPEN_FILES = 64
# Each process starts at about 85 MiB, and a burst adds about 10.
_MAX_MEBIBYTES = 160
# A worker takes a lease to notice that a link is silent, so the fleet gets a few to clean up.
_LEASES_TO_SETTLE = 3


async def audit(stack: Stack, history: History) -> None:
    deadline = history.now() + _LEASES_TO_SETTLE * stack.lease
    while True:
        is_last_look = history.now() > deadline
        breaches = []
        for name in stack.servers:
            breaches += await _inspect(stack, name)
        if not breaches or is_last_look:
            break
        await asyncio.sleep(0.05)
    for breach in breaches:
        history.breach(breach.promise, breach.detail)


async def _inspect(stack: Stack, name: str) -> list[Breach]:
    server = stack.servers[name]
    path = "/stats" if name in WORKERS else "/status"
    status, state = await http_client.fetch(server.port, path, seconds=10)
    if status != 200:
        exit_status = server.popen.poll()
        return [Breach("no crash", f"{name} does not answer; its exit status is {exit_status}")]

    check = _check_worker if name in WORKERS else _check_gateway
    breaches = list(check(name, state))
    process = psutil.Process(server.pid)
    open_files = process.num_fds()
    if open_files > _MAX_OPEN_FILES:
        breaches.append(Breach("no leak", f"{name} has {open_files} files open"))
    mebibytes = process.memory_info().rss >> 20
    if mebibytes > _MAX_MEBIBYTES:
        breaches.append(Breach("no leak", f"{name} holds {mebibytes} MiB of memory"))
    return breaches


def _check_worker(name: str, stats: Json) -> Iterator[Breach]:
    choices = stats["running"] + stats["waiting"] + stats["retained"]
    blocks = stats["kv_blocks_used"]
    if choices:
        yield Breach("invariant 5", f"{name} works on {choices} choices that no client waits for")
    elif blocks:
        yield Breach("invariant 6", f"{name} holds {blocks} blocks for no request")


def _check_gateway(name: str, status: Json) -> Iterator[Breach]:
    requests = status["gateway_requests"]
    if requests:
        yield Breach("invariant 6", f"{name} holds {requests} requests")
