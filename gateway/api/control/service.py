"""Everything that a trainer or an operator can ask of a fleet, in no dialect.

A call records what is wanted, and then only waits for the members' reports. The workers act on the
intent alone, so a change completes even if its caller or this gateway dies. Calls raise `Refused`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import orjson

from gateway.api.control import conditions
from gateway.api.control.aborts import AbortChannel
from gateway.dispatch.workers import Workers
from readiness import changes, labels, sleep
from readiness.changes import GroupRequest, Refused, Snapshot
from readiness.records import (
    Broadcast,
    Group,
    Intent,
    Part,
    PastUpdate,
    PauseMode,
    Report,
    as_json,
    without_list,
)
from readiness.store import REDIS_ERRORS, explain
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError

_STATS_SECONDS = 1.5
_RENEWALS_PER_LEASE = 4


@dataclass(frozen=True, slots=True)
class OpenUpdate:
    id: int
    group_id: int | None  # of the group that can carry it, if there is one
    workers: int


@dataclass(frozen=True, slots=True)
class Woken:
    fully: bool
    why_stale: str | None  # if no worker has got the fleet's weights back


class ControlService:
    def __init__(self, workers: Workers, aborts: AbortChannel, update_timeout: float) -> None:
        self._workers = workers
        self._view = workers.view
        self._aborts = aborts
        self._update_timeout_ms = round(update_timeout * 1000)

    # Looking

    async def intent(self) -> Intent:
        """Never staler than the last control call that returned, while Redis is up."""
        view = self._view
        await self._workers.refresh()
        if not view.intent.epoch and not view.trusted:
            raise Refused(503, "the gateway is starting")
        return view.intent

    async def members(self) -> list[Report]:
        await self.intent()
        return self._workers.members()

    def known_members(self) -> list[Report]:
        """Without asking Redis again."""
        return self._workers.members()

    def card(self) -> ModelCard:
        return self._workers.served_model().card

    async def model_config(self) -> object:
        """The model's config.json, or None if no worker gives it."""
        for link in [link for link in self._workers.links.values() if link.report]:
            if page := await link.client.try_get("/config", _STATS_SECONDS):
                return orjson.loads(page)
        return None

    async def count_requests(self) -> tuple[int, int]:
        """The choices that run on the workers, and those that wait there."""
        clients = [link.client for link in self._workers.links.values() if link.report]
        pages = await asyncio.gather(*(each.try_get("/stats", _STATS_SECONDS) for each in clients))
        stats = [orjson.loads(page) for page in pages if page]
        return sum(each["running"] for each in stats), sum(each["waiting"] for each in stats)

    async def history(self) -> list[PastUpdate]:
        try:
            return await self._view.store.read_history()
        except REDIS_ERRORS as error:
            raise Refused(503, f"Redis has failed: {explain(error)}") from error

    def broadcast_backend(self) -> str:
        """The torch.distributed backend that suits the workers' devices."""
        return "nccl" if self.card().device == "cuda" else "gloo"

    # Pausing and aborting

    async def pause(self, mode: PauseMode, sender: str, *, clear_cache: bool) -> None:
        await self._pause(lambda fleet: changes.pause(fleet, mode, clear_cache, sender))

    async def abort_and_pause(self, sender: str) -> None:
        await self._pause(lambda fleet: changes.abort_and_pause(fleet, sender))

    async def pause_under_lease(
        self, mode: PauseMode, sender: str, lease: float, *, clear_cache: bool
    ) -> int:
        """Returns the pause's id. Its caller can't renew it without that, so until then we do."""
        recorded = await self._view.record(
            lambda fleet: changes.pause(fleet, mode, clear_cache, sender, round(lease * 1000))
        )
        hold = recorded.holds[-1]
        waiting = asyncio.create_task(self._wait_for_pause(recorded))
        try:
            while not waiting.done():
                await asyncio.wait([waiting], timeout=lease / _RENEWALS_PER_LEASE)
                await self.renew_pause(hold.id, lease)
        finally:
            waiting.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await waiting
        return hold.id

    async def renew_pause(self, pause_id: int, lease: float) -> None:
        lease_ms = round(lease * 1000)
        await self._view.record(lambda fleet: changes.renew_pause(fleet, pause_id, lease_ms))

    async def _pause(self, change: Callable[[Snapshot], Intent]) -> None:
        recorded = await self._view.record(change)
        await self._wait_for_pause(recorded)
        self._view.check_kept()

    async def _wait_for_pause(self, recorded: Intent) -> None:
        holds = partial(conditions.pause_or_resume_holds, recorded)
        members = set(self._view.snapshot.reports)
        while (fleet := await self._until(holds)).intent.finishing:
            if members - set(fleet.reports):
                # A worker has just gone. Its requests need a moment to reach another one.
                members = set(fleet.reports)
                await asyncio.sleep(self._view.heartbeat)
            else:
                await self._view.record(changes.close_wait_pause)

    async def resume(self, pause_id: int | None = None) -> Literal["resumed", "paused", "sleeping"]:
        """With an id, others' pauses stay. A fleet that sleeps resumes when it is woken."""
        if pause_id is None:
            recorded = await self._view.record(changes.resume)
        else:
            recorded = await self._view.record(lambda fleet: changes.release_pause(fleet, pause_id))
        if recorded.pause:
            return "sleeping" if recorded.sleep else "paused"
        await self._until(partial(conditions.pause_or_resume_holds, recorded))
        self._view.check_kept()
        return "resumed"

    async def abort(self, request_ids: list[str]) -> int:
        """How many requests were ended. No ids means all."""
        return await self._aborts.abort_everywhere(request_ids)

    async def abort_running(self) -> None:
        """After a pause that aborted them, the only requests are new ones, which wait on."""
        intent = await self.intent()
        if not intent.pause or intent.abort_epoch < intent.pause_epoch:
            await self.abort([])

    async def reset_prefix_cache(self, *, recompute: bool = False) -> None:
        await self._apply(lambda fleet: changes.reset_prefix_cache(fleet, recompute))

    async def set_drained(self, worker: str, drained: bool) -> None:
        change = changes.drain_worker if drained else changes.undrain_worker
        await self._apply(lambda fleet: change(fleet, worker))

    # Sleeping

    async def sleep(
        self, mode: PauseMode | None, sender: str, *, kv_cache: bool, level: int
    ) -> None:
        recorded = await self._view.record(
            lambda fleet: sleep.fall_asleep(fleet, mode, kv_cache, level, sender)
        )
        await self._wait_for_pause(recorded)
        await self._until(partial(conditions.sleep_or_wake_holds, recorded))
        self._view.check_kept()

    async def wake_up(self, *, kv_cache: bool, weights: bool, resumes: bool) -> Woken:
        recorded = await self._view.record(
            partial(sleep.wake_up, kv_cache=kv_cache, weights=weights, resumes=resumes)
        )
        if recorded.finishing and recorded.memory:
            await self._wait_for_pause(recorded)  # until it ends, no worker gives anything back
        fleet = await self._until(partial(conditions.sleep_or_wake_holds, recorded))
        self._view.check_kept()
        if recorded.memory:
            return Woken(fully=False, why_stale=None)
        causes = (report.error for report in fleet.reports.values() if report.error)
        why_stale = next(causes, None) if conditions.all_are_stale(fleet) else None
        return Woken(fully=True, why_stale=why_stale)

    # Updating

    async def update_from_disk(
        self, path: str, version: str | None, sender: str, *, may_reuse_label: bool = True
    ) -> str:
        """Returns the new weights' label."""
        history = [] if may_reuse_label else await self.history()

        def begin(fleet: Snapshot) -> Intent:
            intent = changes.update_from_disk(fleet, self._update_timeout_ms, path, version)
            if may_reuse_label:
                return intent
            allowed = labels.fingerprints_for(version, (path,), fleet.intent, history)
            return labels.with_fingerprint_check(intent, allowed)

        return await self.wait_for_commit(await self._view.record(begin, sender=sender))

    async def form_group(self, request: GroupRequest, update_id: int | None) -> int:
        """Returns the group's id."""
        recorded = await self._view.record(
            lambda fleet: changes.set_group(fleet, request, update_id)
        )
        name = request.protocol.name if request.protocol else None
        await self._until(partial(conditions.group_has_formed, recorded, name))
        return recorded.epoch

    async def leave_group(self, name: str | None) -> None:
        await self._apply(lambda fleet: changes.leave_group(fleet, name))

    def why_broken(self, group: Group) -> str | None:
        return changes.why_broken(self._view.snapshot, group)

    @contextlib.asynccontextmanager
    async def expecting_broadcast(self, group_name: str | None) -> AsyncIterator[None]:
        """For all that can refuse a part in another server's protocol, from reading its body on."""
        try:
            yield
        except conditions.RolledBack:
            raise
        except (Refused, ApiError) as error:
            cause = error.message
            with contextlib.suppress(Refused):
                await self._apply(lambda fleet: changes.miss_part(fleet, group_name, cause))
            raise

    async def update_from_broadcast(
        self, part: Part, group_id: int, version: str | None, sender: str
    ) -> str:
        """A whole update in one part. Returns the new weights' label."""
        timeout = self._update_timeout_ms
        recorded = await self._view.record(
            lambda fleet: changes.update_from_broadcast(fleet, timeout, part, group_id, version),
            sender=sender,
        )
        with _never_repeated(part):
            return await self.wait_for_commit(recorded)

    async def start_update(self, lease: float | None, sender: str) -> OpenUpdate:
        """With a `lease`, the update is rolled back if it goes unrenewed for that long."""
        timeout = self._update_timeout_ms
        lease_ms = round(lease * 1000) if lease else None
        recorded = await self._apply(
            lambda fleet: changes.start_update(fleet, timeout, lease_ms), sender
        )
        assert recorded.update
        fleet = self._view.snapshot
        group = changes.whole_group(fleet)
        return OpenUpdate(
            id=recorded.update.id,
            group_id=group.id if group else None,
            workers=len(changes.participants(fleet)),
        )

    async def renew_update(self, update_id: int, lease: float) -> None:
        lease_ms = round(lease * 1000)
        await self._view.record(lambda fleet: changes.renew_update(fleet, update_id, lease_ms))

    async def add_part(self, update_id: int | None, part: Part, group_id: int | None) -> None:
        await self._stage(part, lambda fleet: changes.add_part(fleet, update_id, part, group_id))

    async def _stage(
        self, part: Part, change: Callable[[Snapshot], Intent], sender: str = ""
    ) -> None:
        has_list = without_list(part) is not part
        whole_part = await asyncio.to_thread(as_json, part) if has_list else b""
        recorded = await self._view.record(change, whole_part, sender)
        assert recorded.update
        with _never_repeated(part):
            await self._until(partial(conditions.parts_are_staged, recorded.update))

    async def finish_update(
        self, update_id: int | None, version: str | None, *, is_partial: bool
    ) -> str:
        """Returns the new weights' label."""
        recorded = await self._view.record(
            lambda fleet: changes.finish_update(fleet, update_id, version, is_partial)
        )
        return await self.wait_for_commit(recorded)

    async def cancel_update(self, update_id: int | None) -> None:
        await self._apply(lambda fleet: changes.cancel_update(fleet, update_id))

    async def relabel(self, version: str, sender: str) -> None:
        await self._apply(lambda fleet: changes.relabel(fleet, version), sender)
        self._view.check_kept()

    # Training steps, whose calls carry no update's id

    async def start_training_step(self, sender: str) -> None:
        await self._apply(
            lambda fleet: changes.start_training_step(fleet, self._update_timeout_ms), sender
        )

    async def add_to_training_step(self, part: Part, version: str | None, sender: str) -> None:
        timeout = self._update_timeout_ms
        await self._stage(
            part, lambda fleet: changes.add_to_training_step(fleet, timeout, part, version), sender
        )

    async def finish_training_step(self) -> None:
        """Commit the open step, if there is one. Raises if this pause's update was rolled back."""
        intent = await self.intent()
        outcome = intent.outcome
        if intent.update and intent.update.is_training_step:
            await self.finish_update(intent.update.id, None, is_partial=False)
        elif intent.pause and outcome and outcome.update > intent.pause_epoch:
            await self._until(partial(conditions.update_has_committed, outcome.update))

    async def _apply(self, change: Callable[[Snapshot], Intent], sender: str = "") -> Intent:
        recorded = await self._view.record(change, sender=sender)
        await self._until(partial(conditions.is_applied, recorded))
        return recorded

    async def _until(self, condition: Callable[[Snapshot], bool]) -> Snapshot:
        with_linked = self._workers.with_linked
        return with_linked(await self._view.until(lambda fleet: condition(with_linked(fleet))))

    async def wait_for_commit(self, recorded: Intent) -> str:
        # After a repeated finish, the update has already made the fleet's weights.
        update_id = recorded.update.id if recorded.update else recorded.weights.generation
        fleet = await self._until(partial(conditions.update_has_committed, update_id))
        if conditions.all_are_stale(fleet):
            causes = [f"worker {id}: {each.error or 'stale'}" for id, each in fleet.reports.items()]
            message = "the update is committed, but no worker has loaded it yet"
            raise Refused(500, f"{message}: {'; '.join(causes)}", "stale_weights")
        self._view.check_kept()
        return fleet.intent.weights.version


@contextlib.contextmanager
def _never_repeated(part: Part) -> Iterator[None]:
    """Trainers retry a 5xx, but a broadcast can't be repeated."""
    try:
        yield
    except Refused as error:
        if isinstance(part, Broadcast) and error.status >= 500:
            raise Refused(409, error.message, "group_changed") from None
        raise
