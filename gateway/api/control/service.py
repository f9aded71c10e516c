"""Recording a trainer's or an operator's change and waiting for it, in no dialect.

A call records what is wanted, and then only waits for the members' reports. The workers act on the
intent alone, so a change completes even if its caller or this gateway dies. Calls raise one of
`readiness.refusals`.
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
from gateway.api.control.statuses import status_of
from gateway.dispatch.workers import Workers
from readiness.changes import Snapshot, groups, labels, pauses, rollback, sleep, updates
from readiness.records import (
    Broadcast,
    Group,
    Intent,
    Part,
    PastUpdate,
    PauseMode,
    Report,
    WeightsId,
    as_json,
    without_list,
)
from readiness.refusals import Conflict, ControlError, Incomplete, NotCommitted, Unavailable
from readiness.store import REDIS_ERRORS, explain
from readiness.view import Change, Ts
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError

_STATS_SECONDS = 1.5
_RENEWALS_PER_DEADLINE = 4
# Each is a thread on every worker, and its result must still be in the history when it is read.
_LOADS_AT_ONCE = 32


@dataclass(frozen=True, slots=True)
class Woken:
    fully: bool
    why_stale: str | None  # if no worker has got the fleet's weights back


class ControlService:
    def __init__(self, workers: Workers, aborts: AbortChannel, update_timeout: float) -> None:
        self.workers = workers
        self.view = workers.view
        self._aborts = aborts
        self.update_timeout_ms = as_ms(update_timeout)
        self.adapter_loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        # Many calls that compared and set at once would retry until Redis had no connection left.
        self.recording_adapters = asyncio.Lock()

    # Looking

    async def intent(self) -> Intent:
        """Never staler than the last control call that returned, while Redis is up."""
        view = self.view
        await self.workers.refresh()
        if not view.intent.epoch and not view.trusted:
            raise Unavailable("the gateway is starting")
        return view.intent

    async def members(self) -> list[Report]:
        await self.intent()
        return self.workers.members()

    def card(self) -> ModelCard:
        return self.workers.served_model().card

    async def model_config(self) -> object:
        """The model's config.json, or None if no worker gives it."""
        for link in [link for link in self.workers.links.values() if link.report]:
            if page := await link.client.try_get("/config", _STATS_SECONDS):
                return orjson.loads(page)
        return None

    async def count_requests(self) -> tuple[int, int]:
        """The choices that run on the workers, and those that wait there."""
        clients = [link.client for link in self.workers.links.values() if link.report]
        pages = await asyncio.gather(*(each.try_get("/stats", _STATS_SECONDS) for each in clients))
        stats = [orjson.loads(page) for page in pages if page]
        return sum(each["running"] for each in stats), sum(each["waiting"] for each in stats)

    async def history(self) -> list[PastUpdate]:
        try:
            return await self.view.store.read_history()
        except REDIS_ERRORS as error:
            raise Unavailable(f"Redis has failed: {explain(error)}") from error

    def broadcast_backend(self) -> str:
        """The torch.distributed backend that suits the workers' devices."""
        return "nccl" if self.card().device == "cuda" else "gloo"

    # Pausing and aborting

    async def pause(self, mode: PauseMode, sender: str, *, clear_cache: bool) -> None:
        await self._pause(pauses.pause, mode, clear_cache, sender)

    async def abort_and_pause(self, sender: str) -> None:
        await self._pause(pauses.abort_and_pause, sender)

    async def pause_while_renewed(
        self, mode: PauseMode, sender: str, renew_within: float, *, clear_cache: bool
    ) -> int:
        """Returns the pause's id. Its caller can't renew it without that, so until then we do."""
        recorded = await self.view.record(
            pauses.pause, mode, clear_cache, sender, as_ms(renew_within)
        )
        hold = recorded.holds[-1]
        waiting = asyncio.create_task(self._wait_for_pause(recorded))
        try:
            while not waiting.done():
                await asyncio.wait([waiting], timeout=renew_within / _RENEWALS_PER_DEADLINE)
                await self.renew_pause(hold.id, renew_within)
        finally:
            waiting.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await waiting
        return hold.id

    async def renew_pause(self, pause_id: int, renew_within: float) -> None:
        await self.view.record(pauses.renew_pause, pause_id, as_ms(renew_within))

    async def _pause(self, change: Change[*Ts], *arguments: *Ts) -> None:
        recorded = await self.view.record(change, *arguments)
        await self._wait_for_pause(recorded)
        self.view.check_kept()

    async def _wait_for_pause(self, recorded: Intent) -> None:
        holds = partial(conditions.pause_or_resume_holds, recorded)
        members = set(self.view.snapshot.reports)
        while (fleet := await self.until(holds)).intent.finishing:
            if members - set(fleet.reports):
                # A worker has just gone. Its requests need a moment to reach another one.
                members = set(fleet.reports)
                await asyncio.sleep(self.view.heartbeat)
            else:
                await self.view.record(pauses.close_wait_pause)

    async def resume(self, pause_id: int | None = None) -> Literal["resumed", "paused", "sleeping"]:
        """With an id, others' pauses stay. A fleet that sleeps resumes when it is woken."""
        if pause_id is None:
            recorded = await self.view.record(pauses.resume)
        else:
            recorded = await self.view.record(pauses.release_pause, pause_id)
        if recorded.pause:
            return "sleeping" if recorded.sleep else "paused"
        await self.until(partial(conditions.pause_or_resume_holds, recorded))
        self.view.check_kept()
        return "resumed"

    async def abort(self, request_ids: list[str]) -> int:
        """How many requests were ended. No ids means all."""
        return await self._aborts.abort_everywhere(request_ids)

    async def abort_running(self) -> None:
        """After a pause that aborted them, the only requests are new ones, which wait on."""
        intent = await self.intent()
        if not intent.pause or intent.abort_epoch < intent.pause_epoch:
            await self.abort([])

    # Sleeping

    async def sleep(
        self, mode: PauseMode | None, sender: str, *, kv_cache: bool, level: int
    ) -> None:
        recorded = await self.view.record(sleep.fall_asleep, mode, kv_cache, level, sender)
        await self._wait_for_pause(recorded)
        await self.until(partial(conditions.sleep_or_wake_holds, recorded))
        self.view.check_kept()

    async def wake_up(self, *, kv_cache: bool, weights: bool, resumes: bool) -> Woken:
        recorded = await self.view.record(
            partial(sleep.wake_up, kv_cache=kv_cache, weights=weights, resumes=resumes)
        )
        if recorded.finishing and recorded.memory:
            await self._wait_for_pause(recorded)  # until it ends, no worker gives anything back
        fleet = await self.until(partial(conditions.sleep_or_wake_holds, recorded))
        self.view.check_kept()
        if recorded.memory:
            return Woken(fully=False, why_stale=None)
        causes = (report.error for report in fleet.reports.values() if report.error)
        why_stale = next(causes, None) if conditions.all_are_stale(fleet) else None
        return Woken(fully=True, why_stale=why_stale)

    # Updating

    async def update_from_disk(
        self, path: str, version: str | None, sender: str, may_reuse_label: bool = True
    ) -> WeightsId:
        """Returns the new weights."""
        timeout = self.update_timeout_ms
        history = None if may_reuse_label else await self.history()
        recorded = await self.view.record(
            updates.update_from_disk, timeout, path, version, history, sender=sender
        )
        return await self.wait_for_commit(recorded)

    async def form_group(self, request: Group, update_id: int | None) -> int:
        """Returns the group's id."""
        recorded = await self.view.record(groups.set_group, request, update_id)
        await self.until(partial(conditions.group_has_formed, recorded, request.name))
        return recorded.epoch

    @contextlib.asynccontextmanager
    async def expecting_broadcast(self, group_name: str | None) -> AsyncIterator[None]:
        """For all that can refuse a part in another server's protocol, from reading its body on."""
        try:
            yield
        except NotCommitted:
            raise
        except (ControlError, ApiError) as error:
            cause = error.message
            with contextlib.suppress(ControlError):
                await self.apply(rollback.miss_part, group_name, cause)
            raise

    async def update_from_broadcast(
        self, part: Part, group_id: int, version: str | None, sender: str
    ) -> WeightsId:
        """A whole update in one part. Returns the new weights."""
        timeout = self.update_timeout_ms
        recorded = await self.view.record(
            updates.update_from_broadcast, timeout, part, group_id, version, sender=sender
        )
        with _never_repeated(part):
            return await self.wait_for_commit(recorded)

    async def add_part(self, update_id: int | None, part: Part, group_id: int | None) -> None:
        await self._stage(part, updates.add_part, update_id, part, group_id)

    async def _stage(
        self, part: Part, change: Change[*Ts], *arguments: *Ts, sender: str = ""
    ) -> None:
        has_list = without_list(part) is not part
        whole_part = await asyncio.to_thread(as_json, part) if has_list else b""
        recorded = await self.view.record(change, *arguments, whole_part=whole_part, sender=sender)
        assert recorded.update
        with _never_repeated(part):
            await self.until(partial(conditions.parts_are_staged, recorded.update))

    async def finish_update(
        self, update_id: int | None, version: str | None, *, is_partial: bool
    ) -> WeightsId:
        """Returns the new weights."""
        recorded = await self.view.record(updates.finish_update, update_id, version, is_partial)
        return await self.wait_for_commit(recorded)

    async def relabel(self, version: str, sender: str) -> None:
        await self.apply(labels.relabel, version, sender=sender)
        self.view.check_kept()

    # Training steps, whose calls carry no update's id

    async def add_to_training_step(self, part: Part, version: str | None, sender: str) -> None:
        timeout = self.update_timeout_ms
        await self._stage(part, updates.add_to_training_step, timeout, part, version, sender=sender)

    async def finish_training_step(self) -> None:
        """Commit the open step, if there is one. Raises if this pause's update was rolled back."""
        intent = await self.intent()
        outcome = intent.outcome
        if intent.update and intent.update.is_training_step:
            await self.finish_update(intent.update.id, None, is_partial=False)
        elif intent.pause and outcome and outcome.update > intent.pause_epoch:
            await self.until(partial(conditions.update_has_committed, outcome.update))

    # Waiting

    async def apply(self, change: Change[*Ts], *arguments: *Ts, sender: str = "") -> Intent:
        """Record a change, and wait until every member has acted on it."""
        recorded = await self.view.record(change, *arguments, sender=sender)
        await self.until(partial(conditions.is_applied, recorded))
        return recorded

    async def until(self, condition: Callable[[Snapshot], bool]) -> Snapshot:
        with_linked = self.workers.with_linked
        return with_linked(await self.view.until(lambda fleet: condition(with_linked(fleet))))

    async def wait_for_commit(self, recorded: Intent) -> WeightsId:
        # After a repeated finish, the update has already made the fleet's weights.
        update_id = recorded.update.id if recorded.update else recorded.weights.generation
        fleet = await self.until(partial(conditions.update_has_committed, update_id))
        if conditions.all_are_stale(fleet):
            causes = [f"worker {id}: {each.error or 'stale'}" for id, each in fleet.reports.items()]
            message = "the update is committed, but no worker has loaded it yet"
            raise Incomplete(f"{message}: {'; '.join(causes)}", "stale_weights")
        self.view.check_kept()
        return fleet.intent.weights


def as_ms(seconds: float) -> int:
    return round(seconds * 1000)


@contextlib.contextmanager
def _never_repeated(part: Part) -> Iterator[None]:
    """Trainers retry a 5xx, but a broadcast can't be repeated."""
    try:
        yield
    except ControlError as error:
        if isinstance(part, Broadcast) and status_of(error) >= 500:
            raise Conflict(error.message, "group_changed") from None
        raise
