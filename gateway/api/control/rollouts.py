"""Preparing weights, and the rollouts and rollbacks that begin so. Calls raise `Refused`."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gateway.api.control.service import ControlService
from gateway.dispatch.workers import Workers
from readiness import labels, preparing
from readiness.changes import Refused, Snapshot
from readiness.records import BOOT_WEIGHTS, Intent, PastUpdate, Preparation, WeightsId


@dataclass(frozen=True, slots=True)
class RolledOut:
    version: str
    revision: str | None
    changed: bool


class Rollouts:
    def __init__(self, control: ControlService, workers: Workers, update_timeout: float) -> None:
        self._control = control
        self._view = workers.view
        self._timeout = update_timeout

    async def prepare(self, path: str, revision: str | None, sender: str) -> Preparation:
        return await self._wait_until_prepared(await self._begin_from(path, revision, sender))

    async def cancel(self) -> bool:
        """Whether a preparation was open."""
        cancelled = await self._view.record_preparation(preparing.cancel)
        return cancelled is not None

    async def roll_out(
        self, path: str, revision: str | None, version: str | None, sender: str
    ) -> RolledOut:
        begun = await self._begin_from(path, revision, sender)
        return await self._see_through(begun, version, sender)

    async def update_from_disk(
        self,
        path: str,
        revision: str | None,
        version: str | None,
        sender: str,
        *,
        abort_first: bool,
        may_reuse_label: bool,
    ) -> str:
        """Returns the weights' label. Only a preparation has the workers agree on a revision."""
        if abort_first:
            await self._control.abort_running()
        if not revision:
            return await self._control.update_from_disk(
                path, version, sender, may_reuse_label=may_reuse_label
            )
        begun = await self._begin_from(path, revision, sender)
        rolled_out = await self._see_through(
            begun, version, sender, may_reuse_label=may_reuse_label
        )
        return rolled_out.version

    async def roll_out_boot_weights(self, version: str | None, sender: str) -> RolledOut:
        """Workers may have been restarted with other weights, which then get a fresh label."""
        begun = await self._begin_from(BOOT_WEIGHTS, None, sender)
        try:
            return await self._see_through(begun, version or WeightsId().version, sender)
        except Refused as refusal:
            if version or refusal.code != "version_taken":
                raise
        return await self.roll_out(BOOT_WEIGHTS, None, None, sender)

    async def roll_back(self, sender: str) -> RolledOut:
        version = None

        def begin(fleet: Snapshot) -> Preparation:
            nonlocal version
            previous = preparing.previous_weights(fleet.intent)
            version = previous.version
            paths = preparing.sources_of(previous)
            return preparing.begin(
                fleet, paths, previous.revision, previous.source_fingerprint, sender
            )

        begun = await self._begin(begin)
        return await self._see_through(begun, version, sender, may_reuse_label=True)

    async def history(self) -> list[PastUpdate]:
        return await self._control.history()

    async def _begin_from(self, path: str, revision: str | None, sender: str) -> Preparation:
        return await self._begin(
            lambda fleet: preparing.begin(fleet, (path,), revision, sender=sender)
        )

    async def _begin(self, change: Callable[[Snapshot], Preparation]) -> Preparation:
        preparation = await self._view.record_preparation(change)
        assert preparation
        return preparation

    async def _see_through(
        self,
        preparation: Preparation,
        version: str | None,
        sender: str,
        *,
        may_reuse_label: bool = False,
    ) -> RolledOut:
        """A repeated call shares its preparation with the first, and only one of them commits."""
        try:
            prepared = await self._wait_until_prepared(preparation)
            return await self._commit(prepared, version, sender, may_reuse_label)
        except Refused as refusal:
            if refusal.code not in ("superseded", "unchanged"):
                raise
            await self._view.refresh()
            fleet = self._view.snapshot
            shared = preparing.taken_up(fleet, preparation, version)
            if not shared:
                raise
        label = await self._control.wait_for_commit(fleet.intent)
        return RolledOut(label, shared.revision, changed=shared.result != "unchanged")

    async def _wait_until_prepared(self, preparation: Preparation) -> Preparation:
        """A download takes as long as it takes. Only a lack of Redis or of workers has a limit."""
        view = self._view
        await view.refresh()
        deadline = time.monotonic() + self._timeout
        while True:
            if view.meets(lambda fleet: bool(fleet.reports)):
                deadline = time.monotonic() + self._timeout
                preparation = preparing.as_it_stands(view.snapshot, preparation)
                if preparing.is_lost(view.snapshot, preparation):
                    await self._write_back(preparation)
                elif preparing.is_complete(view.snapshot, preparation):
                    return preparation
            elif time.monotonic() > deadline:
                cause = view.redis_error or "the fleet has no workers"
                raise Refused(503, f"the weights were not prepared: {cause}")
            await view.next_cycle()

    async def _write_back(self, preparation: Preparation) -> None:
        with contextlib.suppress(Refused):  # the next cycle tries again
            await self._view.record_preparation(
                lambda fleet: preparation if preparing.is_lost(fleet, preparation) else None
            )

    async def _commit(
        self, preparation: Preparation, version: str | None, sender: str, may_reuse_label: bool
    ) -> RolledOut:
        fleet = self._view.snapshot
        if preparing.changes_nothing(fleet, preparation, version):
            await self._view.record_preparation(partial(_end_as_unchanged, preparation))
            return RolledOut(fleet.intent.weights.version, preparation.revision, changed=False)

        timeout_ms = round(self._timeout * 1000)
        # It stays current, since any update from here on would end the preparation.
        history = [] if may_reuse_label else await self._control.history()

        def commit(fleet: Snapshot) -> Intent:
            intent = preparing.commit(fleet, timeout_ms, preparation, version)
            if may_reuse_label or not intent.update:
                return intent
            allowed = labels.fingerprints_for(version, preparation.paths, fleet.intent, history)
            prepared = preparing.prepared_fingerprints(fleet, preparation).values()
            if not labels.may_take_label(prepared, allowed):
                raise labels.taken(version)
            return labels.with_fingerprint_check(intent, allowed)

        while not (recorded := await self._view.record(commit, sender=sender)).update:
            await self._wait_until_prepared(preparation)
        label = await self._control.wait_for_commit(recorded)
        return RolledOut(label, preparation.revision, changed=True)


def _end_as_unchanged(preparation: Preparation, fleet: Snapshot) -> Preparation:
    current = preparing.as_it_stands(fleet, preparation)
    return replace(current, result="unchanged", message="the fleet has these weights already")
