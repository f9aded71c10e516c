"""Preparing weights, and the rollouts and rollbacks of weights that begin so."""

import contextlib
import time
from dataclasses import dataclass
from functools import partial

from gateway.api.control.service import ControlService
from readiness.changes import Snapshot, preparations
from readiness.records import BOOT_WEIGHTS, Intent, Preparation, WeightsId
from readiness.refusals import ControlError, Unavailable


@dataclass(frozen=True, slots=True)
class RolledOut:
    weights: WeightsId
    revision: str | None
    changed: bool


class WeightRollout:
    """One caller's steps. The fleet's state is all in Redis."""

    def __init__(self, control: ControlService, sender: str) -> None:
        self._control = control
        self._view = control.view
        self._sender = sender

    async def prepare(self, path: str, revision: str | None) -> Preparation:
        return await self._wait_until_prepared(await self._begin_from(path, revision))

    async def cancel(self) -> bool:
        """Whether a preparation was open."""
        cancelled = await self._view.record_preparation(preparations.cancel)
        return cancelled is not None

    async def roll_out(
        self, path: str, revision: str | None, version: str | None, may_reuse_label: bool = False
    ) -> RolledOut:
        begun = await self._begin_from(path, revision)
        return await self._see_through(begun, version, may_reuse_label)

    async def roll_out_boot_weights(self, version: str | None) -> RolledOut:
        """Workers may have been restarted with other weights, which then get a fresh label."""
        begun = await self._begin_from(BOOT_WEIGHTS, None)
        try:
            return await self._see_through(begun, version or WeightsId().version)
        except ControlError as refusal:
            if version or refusal.code != "version_taken":
                raise
        return await self.roll_out(BOOT_WEIGHTS, None, None)

    async def roll_back(self) -> RolledOut:
        version = None

        def begin(fleet: Snapshot) -> Preparation:
            nonlocal version
            previous = preparations.previous_weights(fleet.intent)
            version = previous.version
            paths = previous.sources_or_boot
            return preparations.begin(
                fleet,
                paths,
                previous.revision,
                previous.source_fingerprint,
                self._sender,
                previous.tower,
            )

        begun = await self._view.record_preparation(begin)
        return await self._see_through(begun, version, may_reuse_label=True)

    async def _begin_from(self, path: str, revision: str | None) -> Preparation:
        begin = partial(preparations.begin, sender=self._sender)
        return await self._view.record_preparation(begin, (path,), revision)

    async def _see_through(
        self, preparation: Preparation, version: str | None, may_reuse_label: bool = False
    ) -> RolledOut:
        """A repeated call shares its preparation with the first, and only one of them commits."""
        try:
            prepared = await self._wait_until_prepared(preparation)
            return await self._commit(prepared, version, may_reuse_label)
        except ControlError as refusal:
            if refusal.code not in ("superseded", "unchanged"):
                raise
            await self._view.refresh()
            fleet = self._view.snapshot
            shared = preparations.taken_up(fleet, preparation, version)
            if not shared:
                raise
        weights = await self._control.wait_for_commit(fleet.intent)
        return RolledOut(weights, shared.revision, changed=shared.result != "unchanged")

    async def _wait_until_prepared(self, preparation: Preparation) -> Preparation:
        """A download takes as long as it takes. Only a lack of Redis or of workers has a limit."""
        view = self._view
        timeout = self._control.update_timeout_ms / 1000
        await view.refresh()
        deadline = time.monotonic() + timeout
        while True:
            if view.meets(lambda fleet: bool(fleet.reports)):
                deadline = time.monotonic() + timeout
                preparation = preparations.as_it_stands(view.snapshot, preparation)
                if preparations.is_lost(view.snapshot, preparation):
                    await self._write_back(preparation)
                elif preparations.is_complete(view.snapshot, preparation):
                    return preparation
            elif time.monotonic() > deadline:
                cause = view.redis_error or "the fleet has no workers"
                raise Unavailable(f"the weights were not prepared: {cause}")
            await view.next_cycle()

    async def _write_back(self, preparation: Preparation) -> None:
        with contextlib.suppress(ControlError):  # the next cycle tries again
            await self._view.record_preparation(
                lambda fleet: preparation if preparations.is_lost(fleet, preparation) else None
            )

    async def _commit(
        self, preparation: Preparation, version: str | None, may_reuse_label: bool
    ) -> RolledOut:
        fleet = self._view.snapshot
        if preparations.changes_nothing(fleet, preparation, version):
            await self._view.record_preparation(preparations.end_as_unchanged, preparation)
            return RolledOut(fleet.intent.weights, preparation.revision, changed=False)

        timeout = self._control.update_timeout_ms
        # It stays current, since any update from here on would end the preparation.
        history = None if may_reuse_label else await self._control.history()

        def commit(fleet: Snapshot) -> Intent:
            return preparations.commit(fleet, timeout, preparation, version, history)

        while not (recorded := await self._view.record(commit, sender=self._sender)).update:
            await self._wait_until_prepared(preparation)
        weights = await self._control.wait_for_commit(recorded)
        return RolledOut(weights, preparation.revision, changed=True)
