"""What a gateway asks of a worker with a backlog, on real links whose workers the test plays."""

import asyncio
from types import SimpleNamespace

import orjson
import pytest

from gateway.dispatch.link import WorkerLink
from gateway.dispatch.workers import Workers
from readiness.records import Intent, Report
from tidegate.protocol import messages
from tidegate.protocol.model import ModelCard

CARD = ModelCard("m", "d", 100, 50, "float32", "cpu", "raw_logprobs", [], {}, 100)


@pytest.fixture
async def workers(monkeypatch):
    """One has a backlog of 4, and the other has room for 2."""

    async def never_connect(link):
        pass

    monkeypatch.setattr(WorkerLink, "_run", never_connect)
    monkeypatch.setattr(WorkerLink, "has_requests", True)
    view = SimpleNamespace(intent=Intent(), lease=5)
    workers = Workers(view, None, policy=None)
    workers.model = SimpleNamespace(card=CARD)
    for id, room in {"full": -4, "idle": 2}.items():
        link = workers.links[id] = WorkerLink(Report(id, f"http://{id}"), view, None, workers)
        link.report = Report(id, "", "both", "serving")
        link.card = CARD
        link.room = room
    return workers


async def next_round(workers):
    """The commands that one round of moves sends to the full worker."""
    workers._balance()
    await asyncio.sleep(0)
    return orjson.loads(workers.links["full"]._outbox._next_call())["commands"]


async def test_room_is_not_asked_for_again_while_the_answer_is_on_its_way(workers):
    assert await next_round(workers) == [["give_back", 2]]
    assert await next_round(workers) == []
    workers.links["idle"].room = 3
    assert await next_round(workers) == [["give_back", 1]]


async def test_room_that_an_answer_left_free_is_asked_for_again(workers):
    assert await next_round(workers) == [["give_back", 2]]
    workers.links["full"]._read([messages.encode(messages.Acknowledged(1))])
    await asyncio.sleep(0)
    assert await next_round(workers) == [["give_back", 2]]
