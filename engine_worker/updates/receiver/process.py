"""The receiving child, as its worker sees it."""

import contextlib
import os
import signal
import subprocess
import sys

import orjson
from pydantic import TypeAdapter

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.receiver.messages import (
    TRAINER_GONE,
    GroupSetup,
    ListedTensor,
    ReceivePart,
    Reply,
)
from readiness.records import (
    Announced,
    BucketPart,
    ForeignPart,
    Group,
    ListedPart,
    SharedMemoryPart,
)

_REPLY = TypeAdapter(Reply)
# By the child's exit status.
_ENDINGS = {
    TRAINER_GONE: "the trainer has gone",
    -signal.SIGKILL: "the receiving child was killed",
    -signal.SIGABRT: "the receiving child aborted, as it does when it is sent too many bytes",
}


class TransferBroken(Exception):
    """Nothing is known to be wrong with the tensors, so the trainer may try again."""


class PartRefused(WeightsError):
    """The part was received to its end all the same, so the group can carry another."""


def _settings_for(group: Group) -> dict[str, str]:
    # A trainer's exit is routine here, and torch would log a stack trace for it.
    settings = {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    if group.protocol and group.protocol.kind == "sglang":
        settings["NCCL_CUMEM_ENABLE"] = "0"  # as in its trainers; ranks on one host must agree
    return settings


def _command_for(part: BucketPart | ListedPart | ForeignPart, tied: tuple[str, ...]) -> ReceivePart:
    match part:
        case BucketPart():
            return ReceivePart(tied)
        case ListedPart():
            return ReceivePart(tied, _listed(part.tensors))
        case SharedMemoryPart():
            return ReceivePart(tied, _listed(part.tensors), part.layout, shared=part.shared)
        case ForeignPart():
            return ReceivePart(tied, _listed(part.tensors), part.layout, part.sender)


def _listed(tensors: tuple[Announced, ...]) -> tuple[ListedTensor, ...]:
    return tuple(ListedTensor(each.name, each.dtype, each.shape, each.checksum) for each in tensors)


class Receiver:
    """All but `kill` and `end_update` block."""

    def __init__(self, group: Group, worker: str, device: str) -> None:
        self.group_id = group.id
        self.takes_buckets = False
        # Other servers' trainers don't form their group again after a refusal.
        self._outlasts_refusals = group.protocol is not None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_settings_for(group), **os.environ},
        )
        assert self._process.stdin and self._process.stdout
        self._commands = self._process.stdin
        self._replies = self._process.stdout
        setup = GroupSetup(
            host=group.master_address,
            port=group.master_port,
            rank=group.rank_offset + group.members.index(worker),
            world_size=group.world_size,
            backend=group.backend,
            device=device,
            protocol=group.protocol,
        )
        self._send(setup)

    def join(self) -> None:
        """Raises TransferBroken."""
        self.takes_buckets = self._read().takes_buckets

    def receive(self, checker: UpdateChecker, part: BucketPart | ListedPart | ForeignPart) -> None:
        """Stage one part. Raises WeightsError or TransferBroken."""
        command = _command_for(part, checker.tied_names)
        with checker.writing():
            try:
                self._send(command)
                refusal = self._lend_until_done(checker)
            except BaseException:
                # It may be in the middle of a write, so the buffers are in use until it is dead.
                self.kill()
                self.wait()
                raise
        if refusal:
            raise PartRefused(refusal)

    def end_update(self) -> None:
        """The child then lets go of the trainer's memory."""
        self._send(None)

    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        """Also ends any read in progress, however hung the transfer is."""
        self._process.kill()

    def _lend_until_done(self, checker: UpdateChecker) -> str | None:
        """Returns why the part is refused, if it is."""
        refusal = None
        while not (reply := self._read()).done:
            addresses = None
            try:
                for filled in reply.filled:
                    checker.end(filled.tensor, bytes.fromhex(filled.digest))
                addresses = [checker.begin(tensor).address for tensor in reply.wants]
            except WeightsError as error:
                if not self._outlasts_refusals:
                    raise
                refusal = refusal or str(error)
            if reply.wants:
                self._send(addresses)
        return refusal or reply.refusal

    def _send(self, message: object) -> None:
        line = memoryview(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))
        with contextlib.suppress(OSError):  # if the child has gone, the next read tells
            while line:
                line = line[os.write(self._commands.fileno(), line) :]

    def _read(self) -> Reply:
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            status = self._process.wait()
            raise TransferBroken(_ENDINGS.get(status, f"the receiving child exited with {status}"))
        reply = _REPLY.validate_json(line)
        if reply.error:
            raise WeightsError(reply.error) if reply.refused else TransferBroken(reply.error)
        return reply
