"""With no client left, nothing may be left of one in any process."""

import asyncio

import psutil

from loadtest.chaos import wire
from loadtest.chaos.history import History
from loadtest.chaos.stack import WORKERS, Stack

# Links, pooled connections and probes come to about 30. A leak per request or per fault passes this.
_MAX_OPEN_FILES = 64
# A silent link takes a lease to be noticed.
_LEASES_TO_SETTLE = 3


async def audit(stack: Stack, history: History) -> None:
    deadline = history.now() + _LEASES_TO_SETTLE * stack.lease
    while True:
        last_look = history.now() > deadline
        found = [each for name in stack.servers for each in await _leftovers(stack, name)]
        if not found or last_look:
            break
        await asyncio.sleep(0.05)
    for promise, detail in found:
        history.breach(promise, detail)


async def _leftovers(stack: Stack, name: str) -> list[tuple[str, str]]:
    server = stack.servers[name]
    status, state = await wire.fetch(
        server.port, "/stats" if name in WORKERS else "/status", seconds=10
    )
    if status != 200:
        return [("no crash", f"{name} does not answer; its exit status is {server.popen.poll()}")]
    found = []
    if name not in WORKERS:
        if state["gateway_requests"]:
            found.append(("invariant 6", f"{name} holds {state['gateway_requests']} requests"))
    elif choices := state["running"] + state["waiting"] + state["retained"]:
        found.append(("invariant 5", f"{name} works on {choices} choices that no client waits for"))
    elif state["kv_blocks_used"]:
        found.append(
            ("invariant 6", f"{name} holds {state['kv_blocks_used']} blocks for no request")
        )
    if (files := psutil.Process(server.pid).num_fds()) > _MAX_OPEN_FILES:
        found.append(("no leak", f"{name} has {files} files open"))
    return found
