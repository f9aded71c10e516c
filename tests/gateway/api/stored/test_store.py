"""Responses in the store."""

import asyncio
import random

import pytest

from gateway.api.stored.storage import Full, Storage
from gateway.api.stored.store import ResponseStore, StoredResponse
from gateway.settings import GatewaySettings
from loadtest.harness.waiting import wait_for


def text(size, seed=0):
    return random.Random(seed).randbytes(size // 2 + 1).hex().encode()[:size]


def response(conversation, output=b"out"):
    return StoredResponse(output, b"{}", conversation)


async def test_a_response_of_any_size_comes_back_to_its_owner_alone(open_store, url):
    opened = open_store(url)
    for size in (0, 3999, 4000, 4001, 124_000, 128_000, 300_001):
        stored = response(text(size, size), output=b"out" if size else b"")
        await opened.store.put("a", str(size), stored)
        assert await opened.get(str(size)) == stored
        assert await opened.get(str(size), owner="b") is None
        assert not await opened.store.delete("b", str(size))


async def test_a_long_chain_takes_room_in_step_with_its_length(open_store, url):
    opened = open_store(url)
    turns, per_turn = 100, 5000
    whole = text(turns * per_turn)
    for turn in range(1, turns + 1):
        await opened.store.put("a", str(turn), response(whole[: turn * per_turn]))
    assert opened.size() < 2 * len(whole)
    assert (await opened.get("50")).conversation == whole[: 50 * per_turn]


async def test_deleting_frees_all_that_no_other_response_needs(open_store, url):
    opened = open_store(url)
    whole = text(700_000)
    await opened.store.put("a", "early", response(whole[:50_000]))
    await opened.store.put("a", "late", response(whole))
    assert await opened.store.delete("a", "early")
    assert await opened.get("early") is None
    assert (await opened.get("late")).conversation == whole
    assert await opened.store.delete("a", "late")
    assert opened.is_empty()


async def test_the_oldest_give_way_unless_their_items_are_in_use(open_store, url):
    opened = open_store(url, store_size=100_000)
    for turn in range(30):
        await opened.store.put("a", str(turn), response(text(10_000, turn)))
        assert [each async for each in opened.store.use_outputs("a", ["0", "x", "0"])] == [b"out"]
        assert opened.size() <= 100_000
    kept = {turn for turn in range(30) if await opened.get(str(turn))}
    assert {0, 27, 28, 29} <= kept and kept.isdisjoint(range(1, 15))
    with pytest.raises(Full):
        await opened.store.put("a", "large", response(text(25_000)))


async def test_crowded_writers_never_get_a_wrong_conversation_or_leave_anything(open_store, url):
    opened = open_store(url, store_size=400_000)

    async def converse(seed):
        rng = random.Random(seed)
        conversation = b""
        for _ in range(20):
            name = f"{seed} {rng.randrange(6)}"  # so that some replace others
            conversation = conversation[: rng.randrange(80_000)] + text(9000, rng.randrange(3))
            await opened.store.put("a", name, response(conversation))
            assert await opened.get(name) in (response(conversation), None)
            if rng.random() < 0.2:
                await opened.store.delete("a", name)

    await asyncio.gather(*map(converse, range(6)))
    assert 0 < opened.size() <= 400_000
    for name in (f"{seed} {number}" for seed in range(6) for number in range(6)):
        await opened.store.delete("a", name)
    assert opened.is_empty()


async def test_what_has_expired_goes_but_a_later_turn_keeps_its_conversation(open_store, url):
    opened = open_store(url, store_ttl=0.05)
    whole = text(20_000)
    await opened.store.put("a", "alone", response(whole))
    wait_for(opened.is_empty)  # with no gateway's help

    await opened.store.put("a", "early", response(whole[:10_000]))
    patient = GatewaySettings(fleet=opened.records.split(":")[1])
    await ResponseStore(Storage(opened.redis, patient)).put("a", "late", response(whole))
    async with asyncio.timeout(30):
        while await opened.get("early"):
            pass
    await opened.store.storage.tidy()
    assert (await opened.get("late")).conversation == whole
    assert opened.size() < len(whole) * 1.2


async def test_it_leaves_most_of_a_small_redis_free(open_store, real):
    limit = real.client.info("memory")["used_memory"] + (3 << 20)
    real.client.config_set("maxmemory", limit)
    try:
        opened = open_store(real.url)
        for turn in range(50):
            await opened.store.put("a", str(turn), response(text(100_000, turn)))
        assert real.client.info("memory")["used_memory"] < limit - (1 << 20)
    finally:
        real.client.config_set("maxmemory", 0)


async def test_it_needs_no_more_than_the_documented_rights(open_store, real):
    rules = "on >secret ~tidegate:* &tidegate:* +@all -@dangerous -@admin"
    real.client.execute_command("ACL", "SETUSER", "fleet", *rules.split())
    opened = open_store(real.url.replace("//", "//fleet:secret@"))
    await opened.store.put("a", "name", response(text(30_000)))
    assert await opened.store.delete("a", "name")


@pytest.mark.parametrize("lost", ["records", "ends", "script", "connection"])
async def test_it_goes_on_after_redis_loses_something(open_store, real, lost):
    opened = open_store(real.url)
    stored = response(text(30_000))
    await opened.store.put("a", "before", stored)
    if lost == "script":
        real.client.script_flush()
    elif lost == "connection":
        real.client.client_kill_filter(_type="normal", skipme=True)
    else:
        real.client.delete(getattr(opened, lost))
    await opened.store.put("a", "after", stored)
    assert await opened.get("after") == stored
    assert await opened.get("before") == (stored if lost in ("script", "connection") else None)
    assert opened.size() < 40_000
