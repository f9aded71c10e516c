"""The trainer's side of the bucket format, which tidegate/transfer/buckets.py describes."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future

import orjson
from pydantic import TypeAdapter
from torch import Tensor

from tidegate.trainer.bucket_memory import Buckets
from tidegate.trainer.control import FleetError
from tidegate.trainer.packing import Packer
from tidegate.trainer.session import Call, Session
from tidegate.transfer import buckets
from tidegate.transfer.buckets import Answer, Backend, Route
from tidegate.transfer.routes import NoRoute, choose_route, describe_device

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
            session.result_of(session.start_broadcasts([self._buckets[0][:1]]), call)
        session.group_id = call.result()["group_id"]

    def send(self, update_id: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        session = self.session
        packer = Packer(tensors)
        call = session.announce(update_id, {"buckets": True})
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
                broadcast = session.start_broadcasts([bucket[: contents.size]])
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
        try:
            route = choose_route(describe_device(self._buckets.device), answers, self._backend)
        except NoRoute as error:
            raise FleetError(str(error), 400) from None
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
