"""The trainer's side of the bucket format, which tidegate/transfer/buckets.py describes."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

import orjson
from pydantic import TypeAdapter
from torch import Tensor

from tidegate.trainer.control import FleetError
from tidegate.trainer.packing import Buckets, Packer
from tidegate.trainer.session import Call, Session
from tidegate.transfer import buckets
from tidegate.transfer.buckets import Answer, Backend, Route

log = logging.getLogger("tidegate.trainer")

_ANSWER = TypeAdapter(Answer)


class BucketSender:
    def __init__(self, session: Session, memory: Buckets, backend: Backend | None) -> None:
        self.session = session
        self._buckets = memory
        self._backend = backend
        self._broadcasts = False
        self._sent = 0

    def form_group(self, update_id: int) -> None:
        session = self.session
        session.store.set(buckets.INVITATION_KEY, orjson.dumps(self._buckets.invitation()))
        call = session.invite(update_id, self._backend or "gloo")
        route = self._agree_on_route(call)
        self._broadcasts = bool(route.ranks)
        if self._broadcasts:
            session.join(call, len(route.ranks) + 1, route.backend)
            # NCCL connects at its first operation, and a failure should show before any tensor.
            session.result_of(session.start_broadcast(self._buckets[0][:1]), call)
        session.group_id = call.result()["group_id"]

    def send(self, update_id: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        session = self.session
        packer = Packer(tensors)
        call = session.announce(update_id)
        broadcast: Future[None] | None = None
        while True:
            number = self._sent
            self._wait_until_staged(number - buckets.BUCKETS, call)
            bucket = self._buckets[number]
            contents = packer.pack(bucket)
            session.store.set(buckets.contents_key(number), orjson.dumps(contents))
            self._sent += 1
            if broadcast:
                session.result_of(broadcast, call)
            if self._broadcasts:
                broadcast = session.start_broadcast(bucket[: contents.size])
            if contents.last:
                break
        if broadcast:
            session.result_of(broadcast, call)
        call.result()

    def _agree_on_route(self, call: Call) -> Route:
        session = self.session
        keys = [buckets.answer_key(rank + 1) for rank in range(session.workers)]
        session.wait_until(lambda: session.store.check(keys), call)
        answers = [_ANSWER.validate_json(session.store.get(key)) for key in keys]
        route = choose_route(buckets.describe_device(self._buckets.device), answers, self._backend)
        session.store.set(buckets.ROUTE_KEY, orjson.dumps(route))
        sharing = session.workers - len(route.ranks)
        log.info(
            "%d workers read this process's memory, and %d get %s broadcasts",
            sharing,
            len(route.ranks),
            route.backend,
        )
        return route

    def _wait_until_staged(self, number: int, call: Call) -> None:
        if number < 0:
            return
        session = self.session
        key = buckets.staged_key(number)
        session.wait_until(lambda: session.store.add(key, 0) >= session.workers, call)
        session.store.delete_key(key)
        session.store.delete_key(buckets.contents_key(number))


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
