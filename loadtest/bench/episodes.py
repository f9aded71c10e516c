"""What episodes cost beside the same chats with none: CPU, the memory of Redis, and delays.

Replies are unstreamed, where an episode compares worst: its streams come whole, and so cost less.
"""

import asyncio
import contextlib
import multiprocessing
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
import orjson
import psutil
import uvloop
from huggingface_hub import snapshot_download

from loadtest.bench.figures import Figure
from loadtest.bench.stacks import new_fleet
from loadtest.harness.fleet import Fleet

_WORDS = ("the", "sea", "and", "moon", "rise", "fall", "with", "each", "day", "water", "far")
_PROBE_SECONDS = 0.1


@dataclass(frozen=True)
class Load:
    conversations: int = 256
    turns: int = 20
    input_words: int = 1190  # of a turn; each is a token, and the template adds about ten
    output_tokens: int = 400
    in_episodes: bool = True
    # By conversation and turn: seconds from the start, before which it isn't sent.
    schedule: dict[tuple[int, int], float] = field(default_factory=dict)


@dataclass
class _Run:
    load: Load
    began_at: float = field(default_factory=time.perf_counter)
    schedule: dict[tuple[int, int], float] = field(default_factory=dict)  # as it turned out
    tokens: int = 0  # of all conversations, at their ends
    seconds: float = 0
    cpu_seconds: float = 0
    redis_bytes: int = 0
    pauses: list[float] = field(default_factory=list)
    heartbeats: list[float] = field(default_factory=list)


def measure(load: Load) -> list[Figure]:
    short_turns = replace(load, input_words=load.input_words // 2)
    short_turns = replace(short_turns, output_tokens=load.output_tokens // 2)
    with new_fleet() as fleet:
        model = _with_long_context(fleet.model, fleet.folder / "model")
        fleet.start(model=model, step_ms=0, max_num_batched_tokens=1 << 16)
        _run(fleet, replace(load, conversations=2, turns=2))  # the first calls load code
        shorter = _run(fleet, short_turns)
        fewer = _run(fleet, replace(load, turns=load.turns // 2))
        whole = _run(fleet, load)
        chats = _run(fleet, replace(load, in_episodes=False))
        # Episodes go faster than chats, and so load the fleet more, unless they are held back.
        paced = _run(fleet, replace(load, schedule=chats.schedule))
    tokens = whole.tokens // load.conversations
    title = f"{load.conversations} of {load.turns} turns and {tokens:,} tokens"
    flat_out = {"episodes": whole, "chats": chats}
    return [
        *_per_token({"whole": whole, "turns of half the length": shorter}),
        *_per_token({"whole": whole, "half the turns": fewer}),
        Figure(title, "s", {name: run.seconds for name, run in flat_out.items()}),
        *_beside_chats("flat out", flat_out),
        *_beside_chats("on the chats' schedule", {"episodes": paced, "chats": chats}),
    ]


def _per_token(runs: dict[str, _Run]) -> list[Figure]:
    memory = {name: run.redis_bytes / run.tokens for name, run in runs.items()}
    cpu = {name: run.cpu_seconds / run.tokens * 1e6 for name, run in runs.items()}
    return [
        Figure("Episodes", "bytes in Redis per token", memory),
        Figure("Episodes", "µs of CPU per token", cpu),
    ]


def _beside_chats(pace: str, runs: dict[str, _Run]) -> list[Figure]:
    cpu = {name: run.cpu_seconds for name, run in runs.items()}
    return [
        Figure(f"The gateway, {pace}", "s of CPU", cpu),
        *_delays(f"A pause, {pace}", {name: run.pauses for name, run in runs.items()}),
        *_delays(f"A heartbeat, {pace}", {name: run.heartbeats for name, run in runs.items()}),
    ]


def _with_long_context(model: Path | str, folder: Path) -> Path:
    """Its config and tokenizer, which are all that a simulated worker reads."""
    source = (
        model if Path(model).is_dir() else snapshot_download(str(model), allow_patterns="*.json")
    )
    folder.mkdir()
    for file in Path(source).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = orjson.loads((folder / "config.json").read_bytes())
    config["max_position_embeddings"] = 1 << 16
    (folder / "config.json").write_bytes(orjson.dumps(config))
    return folder


def _delays(name: str, seconds: dict[str, list[float]]) -> list[Figure]:
    return [
        Figure(name, unit, {who: of(each) * 1000 for who, each in seconds.items()})
        for unit, of in (("median ms", statistics.median), ("longest ms", max))
    ]


def _run(fleet: Fleet, load: Load) -> _Run:
    """An episode's cost includes its beginning, its reading and its end."""
    run = _Run(load)
    cpu_before = _cpu_seconds(fleet)
    with _probing(fleet, run):
        uvloop.run(_converse_all(fleet, run))
    run.seconds = time.perf_counter() - run.began_at
    run.cpu_seconds = _cpu_seconds(fleet) - cpu_before
    return run


def _cpu_seconds(fleet: Fleet) -> float:
    """With the child that parses large bodies."""
    gateway = psutil.Process(fleet.gateway.pid)
    return sum(sum(each.cpu_times()[:4]) for each in [gateway, *gateway.children()])


async def _converse_all(fleet: Fleet, run: _Run) -> None:
    count = run.load.conversations
    async with contextlib.AsyncExitStack() as cleanup:
        # One pool for all would take time in the square of its connections.
        options: dict[str, Any] = {"timeout": 600, "trust_env": False, "verify": False}
        clients = [
            await cleanup.enter_async_context(
                httpx.AsyncClient(base_url=fleet.gateway.url, **options)
            )
            for _ in range(count)
        ]
        prefixes = [""] * count
        if run.load.in_episodes:
            begun = await asyncio.gather(*(_call(each, "POST", "/episodes") for each in clients))
            prefixes = [f"/episodes/{episode['id']}" for episode in begun]
        lengths = await asyncio.gather(
            *map(partial(_converse, run), range(count), clients, prefixes)
        )
        run.tokens = sum(lengths)
        if run.load.in_episodes:
            run.redis_bytes = await asyncio.to_thread(_episodes_bytes, fleet)
            await asyncio.gather(*map(_read_and_end, clients, prefixes, lengths))


async def _converse(run: _Run, number: int, client: httpx.AsyncClient, prefix: str) -> int:
    """Returns the conversation's length in tokens."""
    messages: list[dict[str, str]] = []
    body = {"messages": messages, "max_tokens": run.load.output_tokens, "ignore_eos": True}
    for turn in range(run.load.turns):
        due_at = run.began_at + run.load.schedule.get((number, turn), 0)
        await asyncio.sleep(max(0, due_at - time.perf_counter()))
        run.schedule[number, turn] = time.perf_counter() - run.began_at
        text = " ".join(random.choices(_WORDS, k=run.load.input_words))
        messages.append({"role": "user", "content": text})
        reply = await _call(client, "POST", f"{prefix}/v1/chat/completions", body)
        messages.append(reply["choices"][0]["message"])
    return int(reply["usage"]["total_tokens"])


async def _read_and_end(client: httpx.AsyncClient, path: str, tokens: int) -> None:
    episode = await _call(client, "GET", path)
    lengths = [len(trajectory["token_ids"]) for trajectory in episode["trajectories"]]
    if lengths != [tokens]:
        raise RuntimeError(f"expected one trajectory of {tokens} tokens, not {lengths}")
    await _call(client, "DELETE", path)


async def _call(client: httpx.AsyncClient, method: str, path: str, body: object = None) -> Any:
    reply = await client.request(method, path, content=orjson.dumps(body) if body else None)
    if reply.is_error:
        raise RuntimeError(f"refused: {reply.text}")
    return orjson.loads(reply.content)


def _episodes_bytes(fleet: Fleet) -> int:
    redis = fleet.redis.client
    keys = redis.scan_iter(f"tidegate:{fleet.name}:episodes:*")
    return sum(redis.memory_usage(key, samples=0) or 0 for key in keys)


@contextlib.contextmanager
def _probing(fleet: Fleet, run: _Run) -> Iterator[None]:
    """From another process, since this one's interpreter is busy with the conversations."""
    processes = multiprocessing.get_context("fork")
    ours, theirs = processes.Pipe()
    prober = processes.Process(target=_probe, args=(fleet.gateway.url, theirs))
    prober.start()
    theirs.close()
    try:
        yield
    finally:
        ours.send("stop")
        run.heartbeats, run.pauses = ours.recv()
        prober.join()


def _probe(url: str, parent: Connection) -> None:
    """/ready answers after the gateway's next heartbeat, which it asks for at once."""
    heartbeats: list[float] = []
    pauses: list[float] = []
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as gateway:
        while not parent.poll(_PROBE_SECONDS) or not pauses:
            began = time.perf_counter()
            gateway.get("/ready")
            heartbeats.append(time.perf_counter() - began)
            if len(heartbeats) % 5 == 1:
                began = time.perf_counter()
                gateway.post("/pause?mode=keep&clear_cache=false").raise_for_status()
                pauses.append(time.perf_counter() - began)
                gateway.post("/resume").raise_for_status()
    parent.send((heartbeats, pauses))
