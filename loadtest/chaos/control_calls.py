"""What the control faults share: calls that are retried, and new weights to offer."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from loadtest.chaos import http_client
from loadtest.chaos.history import History, Json, WeightVersion
from loadtest.chaos.stack import Stack, write_model
from loadtest.chaos.watch import WAIT_SECONDS, Snapshot, Stalled, Watcher

UPDATE_FROM_DISK = "/update_weights_from_disk"
ROLL_OUT = "/roll_out_weights"
LOAD_ADAPTER = "/load_lora_adapter"
UNLOAD_ADAPTER = "/unload_lora_adapter"


class ControlCalls:
    def __init__(self, stack: Stack, history: History, watcher: Watcher) -> None:
        self._stack = stack
        self._history = history
        self._watcher = watcher

    async def call(self, path: str, body: Json | None = None, expect: int = 200) -> Json:
        return await self._fetch(path, body or {}, expect)

    async def call_and_hang_up(
        self, path: str, body: Json, is_recorded: Callable[[Snapshot], bool]
    ) -> None:
        """Hang up once Redis shows the call. Any sooner, and it need not take effect at all."""
        call = asyncio.create_task(self.call(path, body))
        try:
            await self._watcher.until(is_recorded, f"{path} to be recorded")
        finally:
            call.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await call

    async def fleet_label(self) -> str:
        reply = await self._fetch("/weight_info", body=None, expect=200)
        return str(reply["weight_version"])

    async def known_members(self) -> list[Json]:
        """The members' reports, or none while Redis is down or can't be trusted."""
        snapshot = await self._watcher.read()
        if snapshot is None or snapshot.recovering:
            return []
        return snapshot.members

    async def new_version(self, may_serve: bool = True) -> tuple[str, Path]:
        """A label and its checkpoint. No two share weights, so a token shows which one made it."""
        number = len(self._history.versions)
        label = f"v{number}"
        folder = self._stack.folder / label
        checkpoint = await asyncio.to_thread(write_model, folder, seed=number)
        keeps_kv = bool(self._stack.versions)  # as an earlier release's workers do
        self._history.versions[label] = WeightVersion(checkpoint, may_serve, keeps_kv=keeps_kv)
        return label, checkpoint

    async def check_commit(self, label: str) -> None:
        """The call that committed `label` has just returned, so the members must serve it."""
        self._history.versions[label].committed_by = self._history.now()
        for member in await self.known_members():
            if member["state"] != "stale" and member["version"] != label:
                detail = f"{member['id']} serves {member['version']}, not {label}"
                self._history.breach("invariant 8", detail)

    async def _fetch(self, path: str, body: Json | None, expect: int) -> Json:
        """Call through HAProxy, and try again after a 5xx or a lost reply."""
        port = self._stack.control_port
        deadline = self._history.now() + WAIT_SECONDS
        is_retry = False
        while True:
            status, reply = await http_client.fetch(port, path, body, seconds=WAIT_SECONDS)
            was_unloaded_already = status == 400 and is_retry and path == UNLOAD_ADAPTER
            if status == expect or was_unloaded_already:
                return reply
            # An attempt whose reply was lost may have opened the update that is now in the way.
            commits = path in (UPDATE_FROM_DISK, ROLL_OUT)
            blocked_by_own_update = status == 409 and is_retry and commits
            may_retry = status == http_client.NO_REPLY or status >= 500 or blocked_by_own_update
            if not may_retry or self._history.now() > deadline:
                raise Stalled(f"{path} answered {status}, not {expect}: {reply}")
            is_retry = True
            await asyncio.sleep(0.1)
