"""A worker's place in a trainer's broadcast group, held by a child process."""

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
from tidegate.runtime.threads import in_thread

_JOIN_SECONDS = 60


class Receiver:
    def __init__(self, group: Group, worker: str, device: str) -> None:
        self.group = group.id
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "engine_worker.updates.sources.receiver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A trainer's exit is routine here, and torch would log a stack trace for it.
            env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ},
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._tensors = self._process.stdin, self._process.stdout
        rank = group.rank_offset + group.members.index(worker)
        self._order(
            [group.master_address, group.master_port, rank, group.world_size, group.backend, device]
        )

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
        with contextlib.suppress(OSError):  # the next read tells that the child has gone
            os.write(self._orders.fileno(), orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))


class Membership:
    """Follows the intent's group: joins a new one, and knows whether this worker is still in it."""

    def __init__(self, worker: str, device: str, on_change: Callable[[], None]) -> None:
        self.group: int | None = None
        self.error: str | None = None
        self._worker, self._device, self._on_change = worker, device, on_change
        self._receiver: Receiver | None = None
        self._task: asyncio.Task[None] | None = None
        self._raw: Group | None = None

    def follow(self, group: Group | None, in_place: InPlace | None) -> None:
        if self._receiver and (not group or group.id != self._receiver.group):
            self._receiver.kill()
            self._receiver = None
        mine = group if group and self._worker in group.members else None
        previous, self._raw = self._raw, mine if mine and mine.raw else None
        if self._raw:
            if in_place and self._raw != previous:
                self._task = asyncio.create_task(self._join_raw(self._raw, in_place))
        elif mine and not self._receiver:
            self._receiver = Receiver(mine, self._worker, self._device)
            self._task = asyncio.create_task(self._watch(self._receiver))

    def receive(self, tensors: tuple[Announced, ...]) -> Iterator[RawTensor]:
        if not self._receiver or self.group != self._receiver.group or self.error:
            raise WeightsError(f"it is in no broadcast group: {self.error or 'none was set up'}")
        return self._receiver.receive(tensors)

    def abandon(self) -> None:
        """After a broadcast was cut short, nobody knows where the others are in it."""
        if self._receiver:
            self._receiver.kill()
            self._set(self._receiver, "a broadcast was cut short")

    async def _join_raw(self, group: Group, in_place: InPlace) -> None:
        offset = group.rank_offset + sum(group.ranks[: group.members.index(self._worker)])
        failure = None
        try:
            await in_place.join({**orjson.loads(group.raw or "{}"), "rank_offset": offset})
        except WeightsError as error:
            failure = f"could not join the group: {error}"
        if group == self._raw:
            self.group, self.error = group.id, failure
            self._on_change()

    async def _watch(self, receiver: Receiver) -> None:
        # torch's own timeouts add up to minutes, and don't cover a trainer that never joins.
        deadline = asyncio.get_running_loop().call_later(_JOIN_SECONDS, receiver.kill)
        try:
            await in_thread(receiver.join)
            self._set(receiver, None)
        except WeightsError as error:
            self._set(receiver, f"could not join the group within {_JOIN_SECONDS} s: {error}")
        deadline.cancel()
        await in_thread(receiver.wait)
        self._set(receiver, self.error or "the trainer has left the group")

    def _set(self, receiver: Receiver, error: str | None) -> None:
        if receiver is self._receiver:
            self.group, self.error = receiver.group, error
            self._on_change()
