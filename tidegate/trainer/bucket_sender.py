"""The trainer's side of the bucket format, which tidegate/transfer/buckets.py describes.

A collective blocks until every rank takes part, which after a failure may be never. So each runs on
a thread, while the trainer's own thread watches both it and the call that makes the workers act.
"""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter
from torch import Tensor

from tidegate.runtime.threads import start_thread
from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.packing import Buckets, Packer
from tidegate.transfer import buckets, group
from tidegate.transfer.buckets import Answer, Backend, Route

log = logging.getLogger("tidegate.trainer")

T = TypeVar("T")
Call = Future[dict[str, Any]]

_ANSWER = TypeAdapter(Answer)
# Once a call or its collective has ended, how long to wait for the other one's outcome.
_OUTCOME_SECONDS = 15
_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 5


class BucketSender:
    """It is kept from one update to the next, until the workers change or something fails."""

    def __init__(
        self, control: ControlClient, address: str | None, port: int, workers: int, memory: Buckets
    ) -> None:
        gateway = control.url
        self.group_id: int | None = None
        self._control = control
        self._address = address or group.address_towards(gateway.host, gateway.port or 80)
        self._workers = workers
        self._buckets = memory
        self._sent = 0
        self._threads: list[Future[Any]] = []
        self._group: Any = None  # unless every worker reads our memory
        self._backend: Backend = "gloo"
        self._listener = group.listen(self._address, port)
        # Nothing else may hold this, since dropping it ends every rank's waiting.
        self._store: Any = group.host_store(self._listener, workers + 1)
        self._port: int = self._store.port

    def form_group(self, update_id: int, backend: Backend | None) -> None:
        self._store.set(buckets.INVITATION_KEY, orjson.dumps(self._buckets.invitation()))
        init_info = {
            "master_address": self._address,
            "master_port": self._port,
            "rank_offset": 1,
            "world_size": self._workers + 1,
            "backend": backend or "gloo",
            "format": "tidegate",
        }
        body = {"update_id": update_id, "init_info": init_info}
        # The call ends once the workers have joined.
        call = start_thread(lambda: self._control.post("/init_weight_transfer_engine", body))
        route = self._agree_on_route(backend, call)
        if route.ranks:
            self._join(route, call)
        self.group_id = call.result()["group_id"]

    def send(self, update_id: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        packer = Packer(tensors)
        body = {"update_id": update_id, "group_id": self.group_id, "update_info": {"buckets": True}}
        # The call ends once the workers have staged the last bucket.
        call = start_thread(lambda: self._control.post("/update_weights", body))
        broadcast: Future[None] | None = None
        while True:
            number = self._sent
            self._wait_until_staged(number - buckets.BUCKETS, call)
            bucket = self._buckets[number]
            contents = packer.pack(bucket)
            self._store.set(buckets.contents_key(number), orjson.dumps(contents))
            self._sent += 1
            if broadcast:
                self._result_of(broadcast, call)
            if self._group is not None:
                broadcast = self._start_broadcast(bucket[: contents.size])
            if contents.last:
                break
        if broadcast:
            self._result_of(broadcast, call)
        call.result()
        # Every worker has made all its connections by now. Some sandboxes have no packet filters.
        with contextlib.suppress(OSError):
            group.admit_nobody_else(self._listener)

    def close(self) -> None:
        if self._group is not None and self._backend == "nccl":
            self._start(self._group.abort)  # NCCL can hang in this too
        self._store = None
        self._group = None
        # A forked data loader has the listener open too, so closing alone would not free the port.
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        # The workers see the store go and leave, which fails our collectives. A thread that came
        # back from one only while Python was exiting would abort the process.
        wait(self._threads, _CLOSE_SECONDS)
        self._threads.clear()

    def _agree_on_route(self, asked: Backend | None, call: Call) -> Route:
        keys = [buckets.answer_key(rank + 1) for rank in range(self._workers)]
        self._wait_until(lambda: self._store.check(keys), call)
        answers = [_ANSWER.validate_json(self._store.get(key)) for key in keys]
        route = choose_route(buckets.describe_device(self._buckets.device), answers, asked)
        self._store.set(buckets.ROUTE_KEY, orjson.dumps(route))
        message = "%d workers read this process's memory, and %d get %s broadcasts"
        log.info(message, self._workers - len(route.ranks), len(route.ranks), route.backend)
        return route

    def _join(self, route: Route, call: Call) -> None:
        """Become rank 0 of a broadcast group."""

        def join() -> Any:
            store = group.connect(self._address, self._port)
            size = len(route.ranks) + 1
            return group.join(store, 0, size, route.backend, self._address)

        self._backend = route.backend
        self._group = self._result_of(self._start(join), call)
        # NCCL connects at its first operation, and a failure should show before any tensor.
        self._result_of(self._start_broadcast(self._buckets[0][:1]), call)

    def _wait_until_staged(self, number: int, call: Call) -> None:
        if number < 0:
            return
        key = buckets.staged_key(number)
        self._wait_until(lambda: self._store.add(key, 0) >= self._workers, call)
        self._store.delete_key(key)
        self._store.delete_key(buckets.contents_key(number))

    def _start_broadcast(self, data: Tensor) -> Future[None]:
        members = self._group
        on_host = self._backend == "gloo"
        return self._start(lambda: group.broadcast(members, data.cpu() if on_host else data))

    def _start(self, collective: Callable[[], T]) -> Future[T]:
        self._threads = [thread for thread in self._threads if not thread.done()]
        self._threads.append(start_thread(collective))
        return self._threads[-1]

    def _result_of(self, collective: Future[T], call: Call) -> T:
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

    def _wait_until(self, condition: Callable[[], bool], call: Call) -> None:
        """For something that the workers do before `call` can end."""
        while not condition():
            if wait([call], _POLL_SECONDS).done and not condition():
                call.result()
                raise FleetError("a worker has left the group", code="group_changed")


def choose_route(trainer: Answer, workers: Sequence[Answer], asked: Backend | None) -> Route:
    """For those that can't read our memory. `workers` are in the order of their ranks, from 1."""
    distant = {rank: each for rank, each in enumerate(workers, 1) if not each.shares_memory}
    for error in {each.sharing_error for each in workers} - {None}:
        log.warning("Broadcasting to a worker that can't open this process's memory: %s", error)
    ranks = tuple(distant)
    obstacle = _why_not_nccl(trainer, list(distant.values()))
    if asked == "nccl" and obstacle:
        raise FleetError(f"NCCL can't be used: {obstacle}", 400)
    if asked:
        return Route(asked, ranks)

    gpus = [member.gpu for member in (trainer, *distant.values())]
    if not distant or None in gpus:
        return Route("gloo", ranks)
    if len(set(gpus)) < len(gpus):
        obstacle = "two processes are on one GPU"
    if obstacle:
        log.warning("Pushing with gloo, which is slower than NCCL, because %s", obstacle)
    return Route("gloo" if obstacle else "nccl", ranks)


def _why_not_nccl(trainer: Answer, workers: Sequence[Answer]) -> str | None:
    for worker in workers:
        if not worker.nccl_version or worker.nccl_version != trainer.nccl_version:
            ours = trainer.nccl_version or "none"
            return f"the trainer's NCCL is {ours} and a worker's is {worker.nccl_version or 'none'}"
    return None
