"""One attempt at a push: open an update, send its tensors, and commit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tidegate.trainer.bucket_sender import BucketSender
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.packing import Buckets
from tidegate.trainer.renewals import DEADLINE_SECONDS, post_when_free, renewing
from tidegate.trainer.session import Session
from tidegate.trainer.tensors import Pass
from tidegate.transfer.buckets import Backend

# On the CPU a bucket should stay in the cache between its uses. On a GPU each bucket costs a few
# turns of the scheduler that the trainer shares with the worker.
_BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_CANCEL_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Transport:
    """The user's choices. None leaves one to the client."""

    address: str | None
    port: int
    backend: Backend | None
    bucket_size: int | None


class Pusher:
    def __init__(self, control: ControlClient, transport: Transport) -> None:
        self._control = control
        self._transport = transport
        self._sender: BucketSender | None = None
        self._buckets: Buckets | None = None

    def push(
        self, tensors: Pass, version: str | None, partial: bool, check: Callable[[], None]
    ) -> str:
        control = self._control
        started = post_when_free(control, f"/start_weight_update?lease={DEADLINE_SECONDS}")
        update_id = started["update_id"]
        try:
            with renewing(control, update_id):
                check()
                self._send(started, tensors)
                body = {"update_id": update_id, "weight_version": version, "partial": partial}
                finished = control.post("/finish_weight_update", body, repeatable=True)
            return str(finished["weight_version"])
        except BaseException:
            # An update that is left open holds up the fleet, so it is rolled back even on Ctrl-C.
            with contextlib.suppress(FleetError):
                control.post_once(
                    "/cancel_weight_update", {"update_id": update_id}, _CANCEL_SECONDS
                )
            self._leave_group()
            raise

    def close(self) -> None:
        self._leave_group()
        self._give_back_buckets()

    def _give_back_buckets(self) -> None:
        if self._buckets:
            self._buckets.give_back()
        self._buckets = None

    def _leave_group(self) -> None:
        if self._sender:
            self._sender.session.close()
        self._sender = None

    def _send(self, started: dict[str, Any], tensors: Pass) -> None:
        update_id = started["update_id"]
        group_id = started["group_id"]
        if not self._sender or group_id is None or self._sender.session.group_id != group_id:
            self._leave_group()
            self._sender = self._new_sender(started["workers"], tensors.device)
            self._sender.form_group(update_id)
        self._sender.send(update_id, tensors)
        self._sender.session.admit_nobody_else()

    def _new_sender(self, workers: int, device: torch.device) -> BucketSender:
        transport = self._transport
        device = _sending_device(transport.backend, device)
        if not self._buckets or self._buckets.device != device:
            self._give_back_buckets()
            size = transport.bucket_size or _BUCKET_BYTES[device.type]
            self._buckets = Buckets.take(size, device, share=transport.backend is None)
        session = Session(self._control, transport.address, transport.port, workers)
        return BucketSender(session, self._buckets, transport.backend)


def _sending_device(backend: Backend | None, tensor_device: torch.device) -> torch.device:
    if tensor_device.type == "cuda" and backend != "gloo":
        return tensor_device
    if backend == "nccl" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
