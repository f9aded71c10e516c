"""A trainer's group with a fleet's workers: its store, its threads, and the calls that it needs.

A collective blocks until every rank takes part, which after a failure may be never. So each runs on
a thread, while the trainer's own thread watches both it and the call that makes the workers act.
"""

import contextlib
import socket
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import torch

from tidegate.runtime.threads import start_thread
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.transfer import group
from tidegate.transfer.buckets import Backend

T = TypeVar("T")
Call = Future[dict[str, Any]]

# Once a call or its collective has ended, how long to wait for the other one's outcome.
_OUTCOME_SECONDS = 15
_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 5


class Session:
    """It is kept from one update to the next, until the workers change or something fails."""

    def __init__(
        self, control: ControlClient, address: str | None, port: int, workers: int
    ) -> None:
        gateway = control.url
        self.workers = workers
        self.group_id: int | None = None
        self._control = control
        self._address = address or group.address_towards(gateway.host, gateway.port or 80)
        self._threads: list[Future[Any]] = []
        self._group: Any = None
        self._backend: Backend = "gloo"
        self._listener = group.listen(self._address, port)
        # Nothing else may hold this, since dropping it ends every rank's waiting.
        self.store: Any = group.host_store(self._listener, workers + 1)
        self._port: int = self.store.port

    def invite(self, update_id: int, backend: Backend) -> Call:
        """Have the workers connect to the store. The call ends once they have joined."""
        init_info = {
            "master_address": self._address,
            "master_port": self._port,
            "rank_offset": 1,
            "world_size": self.workers + 1,
            "backend": backend,
            "format": "tidegate",
        }
        body = {"update_id": update_id, "init_info": init_info}
        return start_thread(lambda: self._control.post("/init_weight_transfer_engine", body))

    def announce(self, update_id: int) -> Call:
        """Have the workers receive buckets. The call ends once they have staged the last."""
        body = {"update_id": update_id, "group_id": self.group_id, "update_info": {"buckets": True}}
        return start_thread(lambda: self._control.post("/update_weights", body))

    def join(self, call: Call, size: int, backend: Backend) -> None:
        """Become rank 0 of a broadcast group."""

        def join() -> Any:
            store = group.connect(self._address, self._port)
            return group.join(store, rank=0, size=size, backend=backend, address=self._address)

        self._backend = backend
        self._group = self.result_of(self._start(join), call)

    def start_broadcast(self, data: torch.Tensor) -> Future[None]:
        members = self._group
        on_host = self._backend == "gloo"
        return self._start(lambda: group.broadcast(members, data.cpu() if on_host else data))

    def result_of(self, collective: Future[T], call: Call) -> T:
        """Raises the call's FleetError if that fails, since it says more than torch's error."""
        both: list[Future[Any]] = [collective, call]
        wait(both, return_when=FIRST_COMPLETED)
        failure = collective.exception() if collective.done() else None
        if failure:
            with contextlib.suppress(TimeoutError):
                call.result(_OUTCOME_SECONDS)
            raise FleetError(f"the broadcast failed: {failure}", code="group_changed") from failure
        if not collective.done():
            call.result()
        try:
            return collective.result(_OUTCOME_SECONDS)
        except (TimeoutError, RuntimeError) as error:
            # The call succeeded, so our side is waiting for a worker that the fleet has dropped.
            message = f"the broadcast did not end: {error!r}"
            raise FleetError(message, code="group_changed") from error

    def wait_until(self, condition: Callable[[], bool], call: Call) -> None:
        """For something that the workers do before `call` can end."""
        while not condition():
            if wait([call], _POLL_SECONDS).done and not condition():
                call.result()
                raise FleetError("a worker has left the group", code="group_changed")

    def admit_nobody_else(self) -> None:
        """For when every worker has made all its connections to the store."""
        # Some sandboxes have no packet filters.
        with contextlib.suppress(OSError):
            group.admit_nobody_else(self._listener)

    def close(self) -> None:
        if self._group is not None and self._backend == "nccl":
            self._start(self._group.abort)  # NCCL can hang in this too
        self.store = None
        self._group = None
        # A forked data loader has the listener open too, so closing alone would not free the port.
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        # The workers see the store go and leave, which fails our collectives. A thread that came
        # back from one only while Python was exiting would abort the process.
        wait(self._threads, _CLOSE_SECONDS)
        self._threads.clear()

    def _start(self, collective: Callable[[], T]) -> Future[T]:
        self._threads = [thread for thread in self._threads if not thread.done()]
        self._threads.append(start_thread(collective))
        return self._threads[-1]
