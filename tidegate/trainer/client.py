"""For trainers: push a model's tensors to a fleet, straight from memory, in one call."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import httpx
import torch

from tidegate.runtime.keys import bearer
from tidegate.runtime.threads import start_thread
from tidegate.trainer import group

T = TypeVar("T")
Tensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_ATTEMPTS = 3
# Once one side of a broadcast has ended, how long to wait for the other's account.
_EXPLANATION_SECONDS = 15


class FleetError(Exception):
    """A call failed. `status` is the gateway's, or None if it gave none."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class TrainerClient:
    """Use it from one thread of one rank. It leaves the trainer's own process groups alone.

    `master_address` is where the workers reach this process; by default, its address on the route to
    the gateway. `backend` is by default NCCL when both sides are on CUDA, and otherwise gloo.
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
        base = url.rstrip("/").removesuffix("/v1")
        timeout = httpx.Timeout(30, read=None)  # the fleet has its own deadline for an update
        self._http = httpx.Client(
            base_url=base, headers=bearer(admin_key), timeout=timeout, trust_env=False
        )
        self._address, self._port, self._backend = master_address, master_port, backend
        self._group: Any = None
        self._store: Any = None
        self._group_id: int | None = None
        self._device = torch.device("cpu")

    def push(self, tensors: Tensors, version: str | None = None, *, partial: bool = False) -> str:
        """Replace the fleet's weights, and return their label once every worker has committed.

        `tensors` is a `state_dict()` or `named_parameters()`, with a Hugging Face checkpoint's names.
        They must not change until this returns. A FleetError with a 4xx status means that the old
        weights serve on.
        """
        named = dict(tensors)
        if not named:
            raise ValueError("there are no tensors to push")
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._push_once(named, version, partial)
            except FleetError as error:
                if error.code not in ("group_changed", "world_size_mismatch"):
                    raise
        return self._push_once(named, version, partial)

    def update_from_disk(self, path: str, version: str | None = None) -> str:
        body = {"model_path": path, "weight_version": version}
        return str(self._call("POST", "/update_weights_from_disk", body)["weight_version"])

    def cancel(self) -> None:
        """Roll back the open update, such as one that an earlier run of this trainer left behind."""
        self._call("POST", "/cancel_weight_update")

    def pause(
        self, mode: Literal["abort", "wait", "keep"] = "abort", *, clear_cache: bool = True
    ) -> None:
        self._call("POST", f"/pause?mode={mode}&clear_cache={clear_cache}")

    def resume(self) -> None:
        self._call("POST", "/resume")

    def close(self) -> None:
        self._leave_group()
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def _push_once(self, named: dict[str, torch.Tensor], version: str | None, partial: bool) -> str:
        started = self._call("POST", "/start_weight_update")
        update = {"update_id": started["update_id"]}
        try:
            if self._group_id is None or self._group_id != started["group_id"]:
                self._form_group(started["workers"], next(iter(named.values())).device)
            info = {
                "names": list(named),
                "dtype_names": [
                    str(tensor.dtype).removeprefix("torch.") for tensor in named.values()
                ],
                "shapes": [list(tensor.shape) for tensor in named.values()],
                "checksums": [group.checksum(group.as_bytes(tensor)) for tensor in named.values()],
            }
            members, device = self._group, self._device

            def send() -> None:
                for tensor in named.values():
                    group.broadcast(members, group.as_bytes(tensor).to(device))

            self._beside("/update_weights", {**update, "update_info": info}, send)
            finish = {**update, "weight_version": version, "partial": partial}
            return str(self._call("POST", "/finish_weight_update", finish)["weight_version"])
        except BaseException:
            with contextlib.suppress(FleetError):
                self._call("POST", "/cancel_weight_update", update)
            self._leave_group()
            raise

    def _form_group(self, workers: int, device: torch.device) -> None:
        self._leave_group()
        theirs = self._call("GET", "/server_info")["tidegate_backend"]
        backend = self._backend or (theirs if device.type == "cuda" else "gloo")
        self._device = (
            torch.device("cpu")
            if backend == "gloo"
            else device
            if device.type == "cuda"
            else torch.device("cuda")
        )
        gateway = self._http.base_url
        address = self._address or group.address_towards(gateway.host, gateway.port or 80)
        # Bound here, since the store would listen on every interface.
        listener = socket.create_server(
            (address, self._port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        port, size = listener.getsockname()[1], workers + 1
        store = self._store = group.dist.TCPStore(
            address,
            port,
            size,
            True,
            timedelta(seconds=120),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        info = {
            "master_address": address,
            "master_port": port,
            "rank_offset": 1,
            "world_size": size,
            "backend": backend,
            "format": "tidegate",
        }
        reply, self._group = self._beside(
            "/init_weight_transfer_engine",
            {"init_info": info},
            lambda: group.join(store, 0, size, backend, address),
        )
        self._group_id = reply["group_id"]

    def _leave_group(self) -> None:
        if self._group is not None and self._device.type == "cuda":
            self._group.abort()
        self._group = self._store = self._group_id = None

    def _beside(
        self, path: str, body: object, collective: Callable[[], T]
    ) -> tuple[dict[str, Any], T]:
        """Make a call while doing this side of a collective, which may never end if the call fails."""
        reply, result = (
            start_thread(lambda: self._call("POST", path, body)),
            start_thread(collective),
        )
        both: list[Future[Any]] = [reply, result]
        wait(both, return_when=FIRST_COMPLETED)
        if result.done() and (error := result.exception()):
            with contextlib.suppress(TimeoutError):
                reply.result(_EXPLANATION_SECONDS)
            raise FleetError(f"the broadcast failed: {error}") from error
        answer = reply.result()
        try:
            return answer, result.result(_EXPLANATION_SECONDS)
        except (
            TimeoutError,
            RuntimeError,
        ) as error:  # it waits for a worker that the fleet has dropped
            raise FleetError(
                f"the broadcast did not end: {error!r}", code="group_changed"
            ) from error

    def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise FleetError(f"{path} got no answer: {error!r}") from error
        try:
            content: dict[str, Any] = response.json()
            if response.is_error:
                raise FleetError(
                    content["error"]["message"], response.status_code, content["error"]["code"]
                )
        except (ValueError, KeyError):
            raise FleetError(
                f"{path} answered {response.status_code}: {response.text[:200]}",
                response.status_code,
            ) from None
        return content
