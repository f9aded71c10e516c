"""For trainers: push a model's tensors to a fleet, straight from memory, in one call."""

import contextlib
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Literal, Self

import torch

from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.sender import BroadcastSender

__all__ = ["FleetError", "Tensors", "TrainerClient"]

Tensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_ATTEMPTS = 3
# A worker joined or left during the push. Another attempt forms a group with the new members.
_RETRIED_CODES = ("group_changed", "world_size_mismatch")


class TrainerClient:
    """Use it from one thread of one rank. It leaves the trainer's own process groups alone.

    `master_address` is where the workers reach this process; by default, its address on the route
    to the gateway. `backend` is by default NCCL when both sides are on CUDA, and otherwise gloo.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        admin_key: str | None = None,
        master_address: str | None = None,
        master_port: int = 0,
        backend: Literal["gloo", "nccl"] | None = None,
    ) -> None:
        self._control = ControlClient(url, admin_key)
        self._sender = BroadcastSender(
            self._control, address=master_address, port=master_port, backend=backend
        )

    def push(self, tensors: Tensors, version: str | None = None, *, partial: bool = False) -> str:
        """Replace the fleet's weights, and return their label once every worker has committed.

        `tensors` is a `state_dict()` or `named_parameters()`, with a Hugging Face checkpoint's
        names. They must not change until this returns. A FleetError with a 4xx status means that
        the old weights serve on.
        """
        named = dict(tensors)
        if not named:
            raise ValueError("there are no tensors to push")
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._push_once(named, version, partial)
            except FleetError as error:
                if error.code not in _RETRIED_CODES:
                    raise
        return self._push_once(named, version, partial)

    def update_from_disk(self, path: str, version: str | None = None) -> str:
        body = {"model_path": path, "weight_version": version}
        reply = self._control.post("/update_weights_from_disk", body)
        return str(reply["weight_version"])

    def cancel(self) -> None:
        """Roll back the open update, such as one that an earlier run left behind."""
        self._control.post("/cancel_weight_update")

    def pause(
        self, mode: Literal["abort", "wait", "keep"] = "abort", *, clear_cache: bool = True
    ) -> None:
        self._control.post(f"/pause?mode={mode}&clear_cache={clear_cache}")

    def resume(self) -> None:
        self._control.post("/resume")

    def close(self) -> None:
        self._sender.leave_group()
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def _push_once(self, named: dict[str, torch.Tensor], version: str | None, partial: bool) -> str:
        started = self._control.post("/start_weight_update")
        update_id = started["update_id"]
        try:
            if not self._sender.is_in_group(started["group_id"]):
                first_tensor = next(iter(named.values()))
                self._sender.form_group(update_id, started["workers"], first_tensor.device)
            self._sender.send(update_id, named)
            body = {"update_id": update_id, "weight_version": version, "partial": partial}
            finished = self._control.post("/finish_weight_update", body)
            return str(finished["weight_version"])
        except BaseException:
            # An update that is left open holds up the fleet until it times out, so it is rolled
            # back even on Ctrl-C.
            with contextlib.suppress(FleetError):
                self._control.post("/cancel_weight_update", {"update_id": update_id})
            self._sender.leave_group()
            raise
