"""The trainer's side of a broadcast: forming a group with the workers, and sending them tensors."""

import contextlib
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch

from tidegate.runtime.threads import start_thread
from tidegate.trainer import group
from tidegate.trainer.control import ControlClient, FleetError

T = TypeVar("T")

_STORE_TIMEOUT = timedelta(seconds=120)
# Once a call or its collective has ended, how long to wait for the other one's outcome.
_OUTCOME_SECONDS = 15


class BroadcastSender:
    """Rank 0 of the group. The group is kept from one update to the next."""

    def __init__(
        self, control: ControlClient, *, address: str | None, port: int, backend: str | None
    ) -> None:
        self._control = control
        self._address = address
        self._port = port
        self._backend = backend
        self._device = torch.device("cpu")
        self._store: Any = None
        self._group: Any = None
        self._group_id: int | None = None

    def is_in_group(self, group_id: int | None) -> bool:
        return self._group_id is not None and self._group_id == group_id

    def form_group(self, update_id: object, workers: int, tensor_device: torch.device) -> None:
        self.leave_group()
        backend = self._choose_backend(tensor_device)
        self._device = _sending_device(backend, tensor_device)
        gateway = self._control.url
        address = self._address or group.address_towards(gateway.host, gateway.port or 80)
        world_size = workers + 1
        store, port = _open_store(address, self._port, world_size)
        self._store = store

        def join() -> Any:
            return group.join(store, rank=0, size=world_size, backend=backend, address=address)

        init_info = {
            "master_address": address,
            "master_port": port,
            "rank_offset": 1,
            "world_size": world_size,
            "backend": backend,
            "format": "tidegate",
        }
        body = {"update_id": update_id, "init_info": init_info}
        reply, self._group = self._post_during(join, "/init_weight_transfer_engine", body)
        self._group_id = reply["group_id"]

    def send(self, update_id: object, tensors: Mapping[str, torch.Tensor]) -> None:
        # After a failure, the sending thread can outlive this group. It must not go on into the
        # next one, so it gets references of its own.
        process_group = self._group
        device = self._device

        def broadcast() -> None:
            for tensor in tensors.values():
                group.broadcast(process_group, group.as_bytes(tensor).to(device))

        body = {
            "update_id": update_id,
            "group_id": self._group_id,
            "update_info": _describe(tensors),
        }
        self._post_during(broadcast, "/update_weights", body)

    def leave_group(self) -> None:
        if self._group is not None and self._device.type == "cuda":
            self._group.abort()
        self._group = None
        self._store = None
        self._group_id = None

    def _choose_backend(self, tensor_device: torch.device) -> str:
        fleet_backend: str = self._control.get("/server_info")["tidegate_backend"]
        if self._backend:
            return self._backend
        return fleet_backend if tensor_device.type == "cuda" else "gloo"

    def _post_during(
        self, collective: Callable[[], T], path: str, body: object
    ) -> tuple[dict[str, Any], T]:
        """Run our side of a collective, and the call that makes the workers run theirs.

        If the call fails, the collective may never end. So each runs on a thread that can be
        abandoned.
        """
        call = start_thread(lambda: self._control.post(path, body))
        our_side = start_thread(collective)
        both: list[Future[Any]] = [call, our_side]
        wait(both, return_when=FIRST_COMPLETED)

        failure = our_side.exception() if our_side.done() else None
        if failure:
            # The gateway's error says more than torch's, so it gets time to arrive and be raised.
            with contextlib.suppress(TimeoutError):
                call.result(_OUTCOME_SECONDS)
            raise FleetError(f"the broadcast failed: {failure}") from failure

        reply = call.result()
        try:
            return reply, our_side.result(_OUTCOME_SECONDS)
        except (TimeoutError, RuntimeError) as error:
            # The call succeeded, so our side is waiting for a worker that the fleet has dropped.
            message = f"the broadcast did not end: {error!r}"
            raise FleetError(message, code="group_changed") from error


def _sending_device(backend: str, tensor_device: torch.device) -> torch.device:
    if backend == "gloo":
        return torch.device("cpu")
    return tensor_device if tensor_device.type == "cuda" else torch.device("cuda")


def _open_store(address: str, port: int, world_size: int) -> tuple[Any, int]:
    """The store through which the ranks find each other, and the port that it listens on."""
    # Left to itself the store would listen on every interface, so it is given a bound socket.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    bound_port = listener.getsockname()[1]
    store = group.dist.TCPStore(
        address,
        bound_port,
        world_size,
        is_master=True,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, bound_port


def _describe(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What the workers need in order to receive the tensors and check them."""
    values = tensors.values()
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in values],
        "shapes": [list(tensor.shape) for tensor in values],
        "checksums": [group.checksum(group.as_bytes(tensor)) for tensor in values],
    }
