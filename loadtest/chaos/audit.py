"""The audit of an idle fleet: with no client left, no process may hold anything for one."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

import psutil

from loadtest.chaos import http_client
from loadtest.chaos.history import Breach, History, Json
from loadtest.chaos.stack import WORKERS, Stack
from loadtest.chaos.watch import Watcher

# Links, pooled connections and probes come to about 30 files, and the hand-offs' pools to 24 more
# on a prefill worker. A process that leaks one for each request or fault soon has more than this.
_MAX_OPEN_FILES = 64
# By engine. A process starts at about 85 MiB, or 470 with torch and Numba. A burst adds 10.
_MAX_WORKER_MEBIBYTES = {"simulated": 160, "torch": 564}
_MAX_GATEWAY_MEBIBYTES = 160
_MAX_RECEIVER_MEBIBYTES = 320  # a worker's child, which starts at about 235 MiB
# A supervisor has three children, and a worker one for broadcasts. Zombies count too.
_MAX_CHILDREN = 3
# A worker takes a lease to notice that a link is silent, so the fleet gets a few to clean up.
_LEASES_TO_SETTLE = 3


async def audit(stack: Stack, history: History, watcher: Watcher) -> None:
    deadline = history.now() + _LEASES_TO_SETTLE * stack.lease
    while True:
        is_last_look = history.now() > deadline
        breaches = []
        for name in stack.servers:
            breaches += await _inspect(stack, watcher, name)
        if not breaches or is_last_look:
            break
        await asyncio.sleep(0.05)
    for breach in breaches:
        history.breach(breach.promise, breach.detail)
    if not breaches:
        _record_memory(stack, history)


async def _inspect(stack: Stack, watcher: Watcher, name: str) -> list[Breach]:
    server = stack.servers[name]
    path = "/stats" if name in WORKERS else "/live"
    status, stats = await http_client.fetch(server.port, path, seconds=10)
    if status != 200:
        exit_status = server.popen.poll()
        return [Breach("no crash", f"{name} does not answer; its exit status is {exit_status}")]

    breaches: list[Breach] = []
    if name in WORKERS:
        breaches += _check_worker(name, stats)
        max_mebibytes = _MAX_WORKER_MEBIBYTES[stack.engine]
        for child in psutil.Process(server.pid).children():
            with contextlib.suppress(psutil.Error):  # it ends with its trainer
                breaches += _check_resources(f"{name}'s child", child, _MAX_RECEIVER_MEBIBYTES)
    else:
        for process_status in await watcher.statuses(name):
            breaches += _check_gateway(name, process_status)
        max_mebibytes = _MAX_GATEWAY_MEBIBYTES
    for process in stack.processes(name):
        breaches += _check_resources(name, process, max_mebibytes)
    return breaches


def _check_resources(name: str, process: psutil.Process, max_mebibytes: int) -> Iterator[Breach]:
    open_files = process.num_fds()
    if open_files > _MAX_OPEN_FILES:
        yield Breach("no leak", f"{name} has {open_files} files open: {_kinds_of_files(process)}")
    mebibytes = _mebibytes(process)
    if mebibytes > max_mebibytes:
        yield Breach("no leak", f"{name} holds {mebibytes} MiB of memory")
    children = len(process.children())
    if children > _MAX_CHILDREN:
        yield Breach("no leak", f"{name} has {children} children")


def _kinds_of_files(process: psutil.Process) -> dict[str, int]:
    """A connection is named by the process at its other end."""
    owners = {each.laddr: each.pid for each in psutil.net_connections() if each.raddr}
    connections = process.net_connections()
    kinds = Counter(f"{each.status} to pid {owners.get(each.raddr)}" for each in connections)
    kinds["others"] = process.num_fds() - len(connections)
    return dict(kinds)


def _record_memory(stack: Stack, history: History) -> None:
    for name in stack.servers:
        for process in stack.processes(name):
            samples = history.memory.setdefault(f"{name}, pid {process.pid}", [])
            samples.append(_mebibytes(process))


def _mebibytes(process: psutil.Process) -> float:
    return round(process.memory_info().rss / (1 << 20), 1)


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
