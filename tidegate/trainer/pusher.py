"""One attempt at a push: open an update, send its tensors in a format that suits, and commit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tidegate.trainer.bucket_memory import Buckets
from tidegate.trainer.bucket_sender import BucketSender
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.lease import LEASE_SECONDS, post_when_free, renewing
from tidegate.trainer.list_sender import ListSender
from tidegate.trainer.session import Session
from tidegate.trainer.sources import Pass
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
        self._sender: BucketSender | ListSender | None = None
        self._buckets: Buckets | None = None
        self._old_gateway_refused_buckets = False

    def push(
        self, tensors: Pass, version: str | None, partial: bool, check: Callable[[], None]
    ) -> str:
        control = self._control
        started = post_when_free(control, f"/start_weight_update?lease={LEASE_SECONDS}")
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
            self._sender = self._new_sender(started, tensors.device)
            self._sender.form_group(update_id)
        try:
            self._sender.send(update_id, tensors)
            self._sender.session.admit_nobody_else()
        except FleetError as error:
            # A 0.1.0 gateway beside the one that opened the update. The fleet's own refusals have
            # a code.
            if isinstance(self._sender, BucketSender) and (error.status, error.code) == (400, None):
                self._old_gateway_refused_buckets = True
                raise FleetError(str(error), 409, "group_changed") from error
            raise

    def _new_sender(
        self, started: dict[str, Any], device: torch.device
    ) -> BucketSender | ListSender:
        transport = self._transport
        device = _sending_device(transport.backend, device)
        size = transport.bucket_size or _BUCKET_BYTES[device.type]
        takes_buckets = started.get("takes_buckets") and not self._old_gateway_refused_buckets
        self._old_gateway_refused_buckets = False
        if not takes_buckets:
            fleet_backend = self._control.get("/server_info")["tidegate_backend"]
            backend = transport.backend or (fleet_backend if device.type == "cuda" else "gloo")
            return ListSender(self._new_session(started), backend, device, size)

        if not self._buckets or self._buckets.device != device:
            self._give_back_buckets()
            self._buckets = Buckets.take(size, device, share=transport.backend is None)
        return BucketSender(self._new_session(started), self._buckets, transport.backend)

    def _new_session(self, started: dict[str, Any]) -> Session:
        transport = self._transport
        return Session(self._control, transport.address, transport.port, started["workers"])


def _sending_device(backend: Backend | None, tensor_device: torch.device) -> torch.device:
    if tensor_device.type == "cuda" and backend != "gloo":
        return tensor_device
    if backend == "nccl" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
