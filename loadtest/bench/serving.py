"""The whole stack on a real model: its speed beside other servers."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

import httpx
import orjson
import uvloop

from loadtest.bench.client import completion, fresh_prompt
from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.stacks import new_fleet

PROMPT_TOKENS = 128
OUTPUT_TOKENS = 64
_LONG_PROMPT_TOKENS = 4000
# One stream takes under a second, so a median of a few would be mostly noise.
_SHORT_TURNS_PER_ROUND = 5


def measure(model: str, peers: Mapping[str, str], rounds: int) -> list[Figure]:
    """`peers` has the URLs of other servers of the same model, by name."""
    with new_fleet() as fleet:
        fleet.model = model
        fleet.start(engine="torch", threads=None, served_model_name="bench")
        servers = {"Tidegate": fleet.gateway.url, **peers}
        for url in servers.values():
            tokens_per_second(url, streams=1)  # to warm it up

        def figure(load: str, turns: int, streams: int, prompt_tokens: int) -> Figure:
            run = partial(tokens_per_second, streams=streams, prompt_tokens=prompt_tokens)
            return Figure(load, "output tokens/s", medians_in_turns(servers, turns, run))

        return [
            figure("1 at a time", rounds * _SHORT_TURNS_PER_ROUND, 1, PROMPT_TOKENS),
            figure("16 at a time", rounds, 16, PROMPT_TOKENS),
            figure(f"After a prompt of {_LONG_PROMPT_TOKENS:,}", rounds, 1, _LONG_PROMPT_TOKENS),
        ]


def tokens_per_second(url: str, streams: int, prompt_tokens: int = PROMPT_TOKENS) -> float:
    """The time includes the prompts'."""
    return uvloop.run(_tokens_per_second(url, streams, prompt_tokens))


async def _tokens_per_second(url: str, streams: int, prompt_tokens: int) -> float:
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        models = (await http.get("/v1/models")).json()["data"]
        bodies = []
        for _ in range(streams):
            body = completion(OUTPUT_TOKENS, fresh_prompt(prompt_tokens))
            body["model"] = models[0]["id"]
            body["stream_options"] = {"include_usage": True}
            bodies.append(body)

        began = time.perf_counter()
        requests = [http.post("/v1/completions", json=body) for body in bodies]
        replies = await asyncio.gather(*requests)
        seconds = time.perf_counter() - began
    return sum(_completion_tokens(reply.content) for reply in replies) / seconds


def _completion_tokens(stream: bytes) -> int:
    """Read the count from the usage in the stream's last event."""
    events = [line for line in stream.split(b"\n") if line.startswith(b"data: {")]
    last_event = orjson.loads(events[-1].removeprefix(b"data: "))
    tokens: int = last_event["usage"]["completion_tokens"]
    return tokens
