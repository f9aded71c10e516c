"""Episodes in the store."""

import asyncio

import numpy as np
import pytest
from redis.exceptions import OutOfMemoryError
from redis.exceptions import TimeoutError as RedisTimeout

from gateway.api.stored import episode_script
from gateway.api.stored.episode_records import Terms, tag_of
from gateway.api.stored.episode_store import Lost, Missing, NotAllowed, OverBudget
from gateway.api.stored.episodes import Episodes
from gateway.api.stored.storage import Full
from gateway.api.stored.store import StoredResponse
from gateway.text.events import AdapterSpan
from loadtest.harness.processes import RedisServer
from tests.gateway.api.stored.calls import as_json, call
from tidegate.runtime.errors import ApiError


async def begin(opened, **terms):
    return await opened.episodes.open(await opened.episodes.create(Terms(**terms)))


async def read(opened, episode):
    return await opened.episodes.calls_of(await opened.episodes.open(episode.id))


async def converse(opened, episode, turns, prompt, output):
    calls = []
    for turn in range(turns):
        calls.append(call([turn] * prompt, range(output), calls[-1] if calls else None))
        await opened.episodes.record(episode, calls[-1])
    return calls


def key_of(opened, episode):
    return f"{opened.episode_ends}:{tag_of(episode.id)}"


async def test_calls_of_any_size_come_back_as_they_were_even_if_written_twice(open_store, url):
    opened = open_store(url)
    episode = await begin(opened, model="m", sampling={"top_p": 0.5}, token_budget=10**6)
    rng = np.random.default_rng(0)
    calls = []
    for size in (3, 0, 4000, 4001, 50_000):
        each = call(
            *rng.integers(200_000, size=(2, size)),
            calls[-1] if calls else None,
            note=b"a b\0",
            spans=[AdapterSpan("a", 0, size, "b")],
            facts={"size": size},
            masks=[np.arange(index % 3, dtype=np.int32) for index in range(size)],
            routed_experts=rng.integers(256, size=(2 * size - (not calls), 2, 2), dtype=np.uint8),
        )
        calls.append(each)
        await opened.episodes.record(episode, each)
        await opened.episodes.record(episode, each)
    assert as_json(await read(opened, episode)) == as_json(calls)
    later = await opened.episodes.open(episode.id)
    assert (later.terms, later.calls, later.output_tokens) == (episode.terms, 5, 58_004)

    keys = [b"other", *calls[0].keys, *calls[-1].keys, *[b"other"] * 300]
    earlier = await opened.episodes.find(episode, keys)
    assert (earlier.position, earlier.name, earlier.note) == (2, calls[-1].name, b"a b\0")
    assert earlier.tokens.tolist() == as_json(calls)["trajectories"][0]["token_ids"]
    assert await opened.episodes.find(await begin(opened), keys) is None


async def test_no_step_moves_much_however_large_the_episode(open_store, real, monkeypatch):
    opened = open_store(real.url)
    episode = await begin(opened)
    sizes = []
    run = opened.store.storage.run

    async def measured(*arguments):
        result = await run(*arguments)
        values = [*arguments, *(result if isinstance(result, list) else ())]
        assert len(values) < 2 * episode_script.FIELDS_PER_CALL + 10
        sizes.append(sum(len(value) for value in values if isinstance(value, bytes)))
        return result

    monkeypatch.setattr(opened.store.storage, "run", measured)
    (large,) = await converse(opened, episode, 1, 200_000, 200_000)
    *_, last = await converse(opened, episode, 300, 1, 1)
    assert len((await opened.episodes.find(episode, large.keys)).tokens) == 400_000
    assert len((await opened.episodes.find(episode, last.keys)).tokens) == 600
    assert len(await read(opened, episode)) == 301
    assert max(sizes) < 170_000


async def test_256_episodes_of_32_000_sampled_tokens_fit_by_default(open_store, real):
    opened = open_store(real.url)
    episode = await begin(opened)
    await converse(opened, episode, 20, 0, 1600)
    assert 256 * opened.episode_bytes() < 0.6 * opened.store.storage.size
    in_redis = real.client.memory_usage(key_of(opened, episode), samples=0)
    assert in_redis < 1.2 * opened.episode_bytes()


async def test_parallel_calls_cannot_overrun_the_budget(open_store, url):
    opened = open_store(url)
    episode = await begin(opened, token_budget=10)
    calls = [call([1], [index] * 4) for index in range(5)]
    recordings = [opened.episodes.record(episode, each) for each in calls]
    errors = await asyncio.gather(*recordings, return_exceptions=True)
    assert [type(error) for error in errors if error] == [OverBudget] * 3
    assert (await opened.episodes.open(episode.id)).tokens_left == 2
    await opened.episodes.abandon(episode, calls[1])
    assert [each.is_abandoned for each in await read(opened, episode)] == [False, True]


async def test_a_call_that_failed_though_redis_wrote_it_is_in_no_trajectory(
    open_store, real, monkeypatch
):
    opened = open_store(real.url)
    episode = await begin(opened)
    storage = opened.store.storage
    run = storage.run

    async def answer_too_late(action, *arguments):
        result = await run(action, *arguments)
        if action == "write_call":
            raise RedisTimeout
        return result

    monkeypatch.setattr(storage, "run", answer_too_late)
    with pytest.raises(ApiError, match="down"):
        await Episodes({opened.fleet: storage}).record(episode, call([1], [2]))
    assert as_json(await read(opened, episode))["left_out"] == [{"reason": "abandoned"}]


async def test_responses_give_way_to_episodes_and_a_full_store_refuses(open_store, url):
    opened = open_store(url, store_size=200_000)
    response = StoredResponse(b"", b"{}", b"x" * 30_000)
    await opened.store.put("a", "old", response)
    episode = await begin(opened)
    calls = await converse(opened, episode, 9, 5000, 1)
    assert await opened.get("old") is None
    for refused in (
        opened.episodes.record(episode, call([1] * 5000, [1])),
        opened.episodes.create(Terms()),
        opened.store.put("a", "new", response),
    ):
        with pytest.raises(Full):
            await refused
    assert opened.size() + opened.episode_bytes() <= 200_000
    assert as_json(await read(opened, episode)) == as_json(calls)

    assert await opened.episodes.delete(episode.id)
    await opened.store.put("a", "new", response)
    await opened.store.delete("a", "new")
    with pytest.raises(Missing):
        await opened.episodes.record(episode, call([1], [1]))
    assert opened.is_empty()


async def test_an_unused_episode_ends_by_itself_and_each_use_puts_that_off(open_store, url):
    opened = open_store(url)
    used, *unused = [await begin(opened) for _ in range(12)]
    soon = opened.client.zscore(opened.episode_ends, tag_of(used.id)) - 1000
    ends = {tag_of(each.id): 1 for each in unused} | {tag_of(used.id): soon}
    opened.client.zadd(opened.episode_ends, ends)
    with pytest.raises(Missing):
        await opened.episodes.open(unused[0].id)
    await opened.store.storage.tidy()
    await opened.episodes.open(used.id)
    assert opened.client.zscore(opened.episode_ends, tag_of(used.id)) >= soon + 1000
    assert opened.client.ttl(key_of(opened, used)) > 3600  # for when no gateway is left
    await opened.episodes.delete(used.id)
    assert opened.is_empty()


async def test_the_loss_of_any_part_of_an_episode_is_an_error(open_store, real):
    opened = open_store(real.url)
    episode = await begin(opened)
    await converse(opened, episode, 2, 3, 3)
    key = key_of(opened, episode)
    for field, value in real.client.hgetall(key).items():
        real.client.hdel(key, field)
        with pytest.raises(Lost):
            await read(opened, episode)
        real.client.hset(key, field, value)
    size = opened.episode_bytes()
    for accounts in (opened.episode_sizes, opened.episode_ends):  # which are no part of it
        real.client.delete(accounts)
        assert len(await read(opened, episode)) == 2
        assert opened.episode_bytes() == size
    real.client.delete(key)
    with pytest.raises(Missing):
        await read(opened, episode)
    assert opened.is_empty()


async def test_a_redis_that_restarts_from_a_snapshot_gives_no_shorter_episode(open_store, tmp_path):
    server = RedisServer(tmp_path)
    try:
        opened = open_store(server.url)
        episode = await begin(opened)
        await converse(opened, episode, 1, 3, 3)
        server.client.save()
        await converse(opened, episode, 1, 3, 3)
        server.kill()
        server.start()
        with pytest.raises(Lost, match="restarted"):
            await read(opened, episode)
        assert await opened.episodes.delete(episode.id)
        assert await read(opened, await begin(opened)) == []
    finally:
        server.kill()


async def test_it_begins_no_episode_whose_loss_it_could_not_see(open_store, real):
    rules = "on >secret ~tidegate:* &tidegate:* +@all -@dangerous -@admin"
    real.client.execute_command("ACL", "SETUSER", "trainer", *rules.split())
    opened = open_store(real.url.replace("//", "//trainer:secret@"))
    with pytest.raises(NotAllowed):
        await begin(opened)
    real.client.execute_command("ACL", "SETUSER", "trainer", "+info")
    episode = await begin(opened)
    await converse(opened, episode, 1, 3, 3)
    assert len(await read(opened, episode)) == 1


async def test_episodes_can_be_read_and_deleted_while_redis_is_out_of_memory(open_store, real):
    opened = open_store(real.url)
    episode = await begin(opened)
    await converse(opened, episode, 1, 3, 3)
    real.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(OutOfMemoryError):
            await converse(opened, episode, 1, 3, 3)
        assert len(await read(opened, episode)) == 1
        assert await opened.episodes.delete(episode.id)
    finally:
        real.client.config_set("maxmemory", 0)
