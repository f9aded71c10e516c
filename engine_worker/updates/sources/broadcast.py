"""A worker's place in a trainer's broadcast group."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import orjson

from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.updates.sources.in_place import InPlace
from engine_worker.updates.sources.tensor_stream import read_notice, read_tensor
from readiness.records import Announced, Group
from tidegate.runtime.tasks import run_in_background
from tidegate.runtime.threads import in_thread

_JOIN_SECONDS = 60


class Receiver:
    """The child process that holds the place (receiver.py). All but `kill` block."""

    def __init__(self, group: Group, worker: str, device: str) -> None:
        self.group_id = group.id
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "engine_worker.updates.sources.receiver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A trainer's exit is routine here, and torch would log a stack trace for it.
            env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ},
        )
        assert self._process.stdin and self._process.stdout
        self._orders = self._process.stdin
        self._tensors = self._process.stdout
        place = {
            "host": group.master_address,
            "port": group.master_port,
            "rank": group.rank_offset + group.members.index(worker),
            "world_size": group.world_size,
            "backend": group.backend,
            "device": device,
        }
        self._order(place)

    def join(self) -> None:
        read_notice(self._tensors)

    def receive(self, tensors: tuple[Announced, ...]) -> Iterator[RawTensor]:
        for tensor in tensors:
            self._order(tensor)
            yield read_tensor(self._tensors, tensor.name)

    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        """Also ends any read in progress, however hung the transfer is."""
        self._process.kill()

    def _order(self, message: object) -> None:
        line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        with contextlib.suppress(OSError):  # if the child has gone, the next read tells
            os.write(self._orders.fileno(), line)


class BroadcastGroup:
    """Follows the intent's group: joins a new one, and knows whether this worker is still in it."""

    def __init__(
        self, worker: str, device: str, in_place: InPlace | None, on_change: Callable[[], None]
    ) -> None:
        self.id: int | None = None  # of the last group that it tried to join
        self.error: str | None = None
        self._worker = worker
        self._device = device
        self._in_place = in_place
        self._on_change = on_change
        self._following: Group | None = None
        self._receiver: Receiver | None = None

    def follow(self, group: Group | None) -> None:
        if group == self._following:
            return
        self._following = group
        if self._receiver:
            self._receiver.kill()
            self._receiver = None
        if not group or self._worker not in group.members:
            return
        if not group.in_place:
            self._receiver = Receiver(group, self._worker, self._device)
            run_in_background(self._watch(self._receiver))
        elif self._in_place:
            run_in_background(self._join_in_place(group, self._in_place))

    def receive(self, tensors: tuple[Announced, ...]) -> Iterator[RawTensor]:
        if not self._receiver or self.id != self._receiver.group_id or self.error:
            raise WeightsError(f"it is in no broadcast group: {self.error or 'none was set up'}")
        return self._receiver.receive(tensors)

    def abandon(self) -> None:
        """After a broadcast was cut short, nobody knows how far the other ranks have come."""
        if self._receiver:
            self._receiver.kill()
            self._set(self._receiver.group_id, "a broadcast was cut short")

    async def _watch(self, receiver: Receiver) -> None:
        # torch's own timeouts add up to minutes, and don't cover a trainer that never joins.
        deadline = asyncio.get_running_loop().call_later(_JOIN_SECONDS, receiver.kill)
        error = None
        try:
            await in_thread(receiver.join)
        except WeightsError as failure:
            error = f"could not join the group within {_JOIN_SECONDS} s: {failure}"
        deadline.cancel()
        self._set(receiver.group_id, error)
        await in_thread(receiver.wait)
        self._set(receiver.group_id, self.error or "the trainer has left the group")

    async def _join_in_place(self, group: Group, in_place: InPlace) -> None:
        ranks_before = sum(group.ranks[: group.members.index(self._worker)])
        init_info = orjson.loads(group.raw or "{}")
        init_info["rank_offset"] = group.rank_offset + ranks_before
        error = None
        try:
            await in_place.join(init_info)
        except WeightsError as failure:
            error = f"could not join the group: {failure}"
        self._set(group.id, error)

    def _set(self, group_id: int, error: str | None) -> None:
        """News of a group that has been replaced meanwhile is dropped."""
        if self._following and self._following.id == group_id:
            self.id = group_id
            self.error = error
            self._on_change()
