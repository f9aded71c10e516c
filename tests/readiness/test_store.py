"""The store's scripts, on a real Redis server."""

import random
from dataclasses import replace

import pytest

from loadtest.harness.processes import RedisServer
from readiness.records import (
    CheckpointPart,
    FormatError,
    Intent,
    Model,
    Outcome,
    PastUpdate,
    Preparation,
    Report,
    Update,
    UpdateProgress,
    WeightsId,
)
from readiness.rules import Renewal, Write
from readiness.store import Store
from tests.support.model_store import ModelStore
from tidegate.runtime.redis_client import connect


@pytest.fixture
def server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture
async def store(server):
    async with connect(server.url, 5) as redis:
        yield Store(redis, "f")


async def test_scripts_do_what_the_state_machines_model_does(store):
    chance, now = random.Random(0), (await store.read()).now
    model, later = ModelStore(now), now + 3_600_000
    for _ in range(2000):
        real, modelled = await store.read(), model.read()
        assert replace(real, now=0, revision="") == replace(modelled, now=0, revision="")
        epoch = real.intent.epoch
        if chance.random() < 0.15:
            write = Write("", Intent(epoch=epoch + 1), recovering_until=chance.choice([0, later]))
            write = replace(write, keeps_ready_key=chance.random() < 0.5)
        elif chance.random() < 0.1:
            write = Write("", preparation=Preparation(chance.randrange(5), epoch, ("path",)))
        else:
            state = chance.choice(["serving", "stale"])
            report = Report(
                chance.choice("abc"), "", state=state, epoch=epoch - (chance.random() < 0.3)
            )
            write = Write(
                "",
                report=chance.choice([report, report, None]),
                lease_until=chance.choice([later, later, now - 1]),
                may_join=chance.random() < 0.8,
                ready_until=chance.choice([None, 0, later, later + 1, now - 1]),
            )
            if not write.report and chance.random() < 0.7:
                others = [replace(report, id=id) for id in chance.sample("abc", 2)]
                renewals = tuple(Renewal(each, chance.random() < 0.8) for each in others)
                write = replace(write, renewals=renewals)
        late = chance.random() < 0.3
        written = await store.write(replace(write, revision="old" if late else real.revision))
        assert written == model.write(replace(write, revision="old" if late else modelled.revision))


@pytest.mark.parametrize(
    ("before", "after", "stays"),
    [("draining", "draining", True), ("stale", "stale", True), ("serving", "draining", False)],
)
async def test_a_late_report_takes_the_ready_key_only_if_its_worker_stops_serving(
    store, before, after, stays
):
    fleet = await store.read()
    later = fleet.now + 60_000
    write = Write(fleet.revision, None, 0, Report("w", "", state=before), later, True)
    assert await store.write(replace(write, ready_until=later))
    progress = Report("w", "", state=after, preparing=UpdateProgress(1, tensors=2))
    assert not await store.write(replace(write, report=progress))
    assert bool((await store.read()).ready_until) == stays


async def test_the_history_keeps_the_last_hundred_writes_that_took_effect(store):
    for number in range(1, 121):
        entry = PastUpdate(began_at=number, result="committed")
        write = Write("", Intent(epoch=number), for_history=entry)
        if number % 2:
            write = Write("", preparation=Preparation(number, 0, ("path",)), for_history=entry)
        assert not await store.write(replace(write, revision="old"))
        assert await store.write(replace(write, revision=(await store.read()).revision))
    assert [each.began_at for each in await store.read_history()] == list(range(120, 20, -1))


async def test_adapters_push_no_update_out_of_the_latest_half_of_the_history(store):
    for number in range(1, 201):
        adapter = "a" if number > 60 else None
        entry = PastUpdate(number, "loaded", message='"adapter":"a"', adapter=adapter)
        revision = (await store.read()).revision
        assert await store.write(Write(revision, Intent(epoch=number), for_history=entry))
    kept = [each.began_at for each in await store.read_history()]
    assert kept == [*range(200, 150, -1), *range(60, 10, -1)]


async def test_a_brief_read_notices_every_change_of_the_members(server, store):
    brief = Store(store.redis, "f", brief=True)

    async def report(id, **fields):
        fleet = await store.read()
        write = Write(fleet.revision, None, 0, Report(id, "", **fields), fleet.now + 60_000, True)
        assert await store.write(write)

    async def check(ids):
        first, again = await brief.read(), await brief.read()
        assert first.reports == again.reports == (await store.read()).reports
        assert (sorted(first.leases), again.leases) == (ids, {})

    await report("a")
    await report("b")
    await check(["a", "b"])
    await report("a", frozen=True)
    await check(["a", "b"])
    server.client.zadd("tidegate:f:leases", {"b": 1})
    await check(["a"])
    assert server.client.hkeys("tidegate:f:reports") == [b"a"]


async def test_records_of_format_1_open_whole(server, store):
    """A release stored these bytes, and later ones must read them. Never edit them."""
    intent = (
        '{"format":1,"epoch":9,"model":{"name":"m","digest":"d"},"pause":"keep",'
        '"weights":{"generation":5,"version":"v5","fingerprint":"f","sources":["/a"]},'
        '"update":{"id":8,"members":["w"],"timeout":600000,"deadline":70,"parts":[{"path":"/b","tensors":[]}],'
        '"commit":true,"partial":false,"version":"v8"},"outcome":{"update":5,"result":"committed","message":""},'
        '"group":null,"pause_epoch":7,"abort_epoch":2,"recompute_epoch":3,"reset_epoch":4}'
    )
    report = (
        '{"id":"w","url":"http://w:1","role":"both","state":"serving","epoch":9,"frozen":true,"generation":5,'
        '"version":"v5","staging":{"update":8,"parts":1,"tensors":2,"total":3,"progressed_at":60,'
        '"fingerprint":null,"error":null,"rejected":false},"group":null,"group_error":null,"error":null}'
    )
    server.client.hset("tidegate:f:state", mapping={"intent": intent, "epoch": 9, "revision": "r"})
    server.client.hset("tidegate:f:reports", "w", report)
    server.client.zadd("tidegate:f:leases", {"w": 2**45})
    fleet = await store.read()
    update = Update(8, ("w",), 600_000, 70, (CheckpointPart("/b"),), True, False, "v8")
    weights = WeightsId(5, "v5", "f", ("/a",))
    assert fleet.intent == Intent(
        1, 9, Model("m", "d"), "keep", weights, update, Outcome(5, "committed"), None, 7, 2, 3, 4
    )
    assert fleet.reports == {
        "w": Report(
            "w", "http://w:1", "both", "serving", 9, True, 5, "v5", UpdateProgress(8, 1, 2, 3, 60)
        )
    }


async def test_a_later_format_is_refused_not_misread(server, store):
    server.client.hset("tidegate:f:state", mapping={"intent": '{"format":2,"epoch":1}', "epoch": 1})
    with pytest.raises(FormatError, match="format 2"):
        await store.read()
