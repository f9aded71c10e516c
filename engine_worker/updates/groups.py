"""A worker's membership of trainers' broadcast groups."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import orjson

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.receiver.process import Receiver, TransferBroken
from engine_worker.updates.target import Passthrough
from readiness.records import Group, Intent, Joined, Report
from tidegate.runtime.tasks import run_in_background
from tidegate.runtime.threads import in_thread

_JOIN_SECONDS = 60


class BroadcastGroups:
    """Follows the intent's groups, by name. One of them has none."""

    def __init__(
        self,
        worker: str,
        device: str,
        passthrough: Passthrough | None,
        on_change: Callable[[], None],
    ) -> None:
        self._new_group = partial(BroadcastGroup, worker, device, passthrough, on_change)
        self._by_name: dict[str | None, BroadcastGroup] = {None: self._new_group()}

    def named(self, name: str | None) -> "BroadcastGroup":
        return self._by_name.get(name) or self._new_group()

    def follow(self, intent: Intent) -> None:
        wanted = {group.name: group for group in intent.named_groups} | {None: intent.group}
        for name in self._by_name.keys() - wanted.keys():
            self._by_name.pop(name).follow(None)
        for name, group in wanted.items():
            self._by_name[name] = self.named(name)
            self._by_name[name].follow(group)

    def end_update(self) -> None:
        for group in self._by_name.values():
            group.end_update()

    def add_to(self, report: Report) -> Report:
        unnamed, *others = self._by_name.values()
        named = tuple(Joined(each.id, each.error) for each in others if each.id)
        return replace(report, group=unnamed.id, group_error=unnamed.error, named_groups=named)


@dataclass
class BroadcastGroup:
    """Follows one group: joins a new one, and knows whether this worker is still in it."""

    worker: str
    device: str
    passthrough: Passthrough | None
    on_change: Callable[[], None]
    id: int | None = None  # of the last group that it tried to join
    error: str | None = None
    _following: Group | None = None
    _receiver: Receiver | None = None

    def follow(self, group: Group | None) -> None:
        if group == self._following:
            return
        self._following = group
        if self._receiver:
            self._receiver.kill()
            self._receiver = None
        if not group or group.broken or self.worker not in group.members:
            return
        if not group.is_passthrough:
            self._receiver = Receiver(group, self.worker, self.device)
            run_in_background(self._watch(self._receiver))
        elif self.passthrough:
            run_in_background(self._join_passthrough(group, self.passthrough))

    def receiver(self) -> Receiver:
        if not self._receiver or self.id != self._receiver.group_id or self.error:
            raise TransferBroken(f"it is in no broadcast group: {self.error or 'none was set up'}")
        return self._receiver

    def end_update(self) -> None:
        if self._receiver:
            self._receiver.end_update()

    def abandon(self) -> None:
        """After a broadcast was cut short, nobody knows how far the other ranks have come."""
        if self._receiver:
            self._receiver.kill()
            self._set(self._receiver.group_id, "a broadcast was cut short")

    async def _watch(self, receiver: Receiver) -> None:
        # torch's own timeouts add up to minutes, and don't cover a trainer that never joins.
        error = None
        try:
            # Unlike `wait_for`, this leaves no cycle with the error that would keep the pipes open.
            async with asyncio.timeout(_JOIN_SECONDS):
                await in_thread(receiver.join)
        except TransferBroken as failure:
            error = f"could not join the group: {failure}"
        except TimeoutError:
            receiver.kill()
            error = f"could not join the group within {_JOIN_SECONDS} s; see master_address"
        self._set(receiver.group_id, error)
        await in_thread(receiver.wait)
        self._set(receiver.group_id, self.error or "the trainer has left the group")

    async def _join_passthrough(self, group: Group, passthrough: Passthrough) -> None:
        ranks_before = sum(group.ranks[: group.members.index(self.worker)])
        init_info = orjson.loads(group.raw or "{}")
        init_info["rank_offset"] = group.rank_offset + ranks_before
        error = None
        try:
            await passthrough.join(init_info)
        except WeightsError as failure:
            error = f"could not join the group: {failure}"
        self._set(group.id, error)

    def _set(self, group_id: int, error: str | None) -> None:
        """Does nothing for a group that has been replaced meanwhile."""
        if self._following and self._following.id == group_id:
            self.id = group_id
            self.error = error
            self.on_change()
