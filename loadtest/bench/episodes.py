"""What episodes cost beside the same chats with none: CPU, the memory of Redis, and delays.

Replies are unstreamed, where an episode compares worst: its streams come whole, and so cost less.
"""

import asyncio
import contextlib
import random
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from tidegate.runtime.threads import start_thread

EPISODES = 256
TURNS = 20
INPUT_WORDS = 1190  # of a turn; each is a token, and the template adds about ten
OUTPUT_TOKENS = 400
_WORDS = ("the", "sea", "and", "moon", "rise", "fall", "with", "each", "day", "water", "far")
_PROBE_SECONDS = 0.1


@dataclass
class _Run:
    tokens: int = 0  # of all conversations, at their ends
    cpu_seconds: float = 0
    redis_bytes: int = 0
    pauses: list[float] = field(default_factory=list)
    heartbeats: list[float] = field(default_factory=list)


def measure() -> list[Figure]:
    with new_fleet() as fleet:
        model = _with_long_context(fleet.model, fleet.folder / "model")
        fleet.start(model=model, step_ms=0, max_num_batched_tokens=1 << 16)
        _run(fleet, conversations=2, turns=2, in_episodes=True)  # the first calls load code
        half = _run(fleet, EPISODES, TURNS // 2, in_episodes=True)
        whole = _run(fleet, EPISODES, TURNS, in_episodes=True)
        chats = _run(fleet, EPISODES, TURNS, in_episodes=False)
    sizes = {f"{TURNS} turns": whole, f"{TURNS // 2} turns": half}
    memory = {size: run.redis_bytes / run.tokens for size, run in sizes.items()}
    cpu = {size: run.cpu_seconds / run.tokens * 1e6 for size, run in sizes.items()}
    both = {"episodes": whole, "chats": chats}
    load = f"{EPISODES} of {TURNS} turns and {whole.tokens // EPISODES:,} tokens"
    return [
        Figure(f"{EPISODES} episodes", "bytes in Redis per token", memory),
        Figure(f"{EPISODES} episodes", "µs of CPU per token", cpu),
        Figure(load, "s of CPU", {name: run.cpu_seconds for name, run in both.items()}),
        *_delays("A pause", {name: run.pauses for name, run in both.items()}),
        *_delays("A heartbeat", {name: run.heartbeats for name, run in both.items()}),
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
        Figure(f"{name} meanwhile", unit, {who: of(each) * 1000 for who, each in seconds.items()})
        for unit, of in (("median ms", statistics.median), ("longest ms", max))
    ]


def _run(fleet: Fleet, conversations: int, turns: int, in_episodes: bool) -> _Run:
    """An episode's cost includes its beginning, its reading and its end."""
    run = _Run()
    cpu_before = _cpu_seconds(fleet)
    with _probing(fleet, run):
        uvloop.run(_converse_all(fleet, run, conversations, turns, in_episodes))
    run.cpu_seconds = _cpu_seconds(fleet) - cpu_before
    return run


def _cpu_seconds(fleet: Fleet) -> float:
    """With the child that parses large bodies."""
    gateway = psutil.Process(fleet.gateway.pid)
    return sum(sum(each.cpu_times()[:4]) for each in [gateway, *gateway.children()])


async def _converse_all(fleet: Fleet, run: _Run, count: int, turns: int, in_episodes: bool) -> None:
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
        if in_episodes:
            begun = await asyncio.gather(*(_call(each, "POST", "/episodes") for each in clients))
            prefixes = [f"/episodes/{episode['id']}" for episode in begun]
        lengths = await asyncio.gather(*map(_converse, clients, prefixes, [turns] * count))
        run.tokens = sum(lengths)
        if in_episodes:
            run.redis_bytes = await asyncio.to_thread(_episodes_bytes, fleet)
            await asyncio.gather(*map(_read_and_end, clients, prefixes, lengths))


async def _converse(client: httpx.AsyncClient, prefix: str, turns: int) -> int:
    """Returns the conversation's length in tokens."""
    messages: list[dict[str, str]] = []
    body = {"messages": messages, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    for _ in range(turns):
        text = " ".join(random.choices(_WORDS, k=INPUT_WORDS))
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
    """/ready answers after the gateway's next heartbeat, which it asks for at once."""
    stopped = threading.Event()

    def probe() -> None:
        while not stopped.wait(_PROBE_SECONDS) or not run.pauses:
            began = time.perf_counter()
            fleet.gateway.get("/ready")
            run.heartbeats.append(time.perf_counter() - began)
            if len(run.heartbeats) % 5 == 1:
                began = time.perf_counter()
                fleet.gateway.call("/pause", mode="keep", clear_cache=False)
                run.pauses.append(time.perf_counter() - began)
                fleet.gateway.call("/resume")

    probing = start_thread(probe)
    try:
        yield
    finally:
        stopped.set()
        probing.result()
