"""How long a running stream stands still during an update."""

import asyncio
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import httpx
import orjson
import uvloop

from loadtest.bench.client import Client, completion, fresh_prompt
from loadtest.bench.figures import Figure
from loadtest.harness.fleet import Fleet

_PROMPT_TOKENS = 8
_TOKENS_BEFORE = 20
_TOKENS_AFTER = 50  # the old weights are freed meanwhile


class _Token(NamedTuple):
    arrival: float
    version: str


def gap_figure(load: str, fleet: Fleet, update: Callable[[], object], rounds: int) -> Figure:
    """Each value is the median of the updates'."""
    runs = [uvloop.run(_gaps_across(fleet, update)) for _ in range(rounds)]
    values = {name: statistics.median(run[name] for run in runs) * 1000 for name in runs[0]}
    return Figure(load, "ms between tokens", values)


async def _gaps_across(fleet: Fleet, update: Callable[[], object]) -> dict[str, float]:
    tokens = await _stream_across(fleet, update)
    gaps = [later.arrival - earlier.arrival for earlier, later in pairwise(tokens)]
    usual = statistics.median(gaps[: _TOKENS_BEFORE - 1])
    longest = max(gaps)

    # At the commit the stream's KV is computed again, which takes as long as a new prompt does.
    old_tokens = sum(token.version == tokens[0].version for token in tokens)
    prefill = await _seconds_to_first_token(fleet, _PROMPT_TOKENS + old_tokens)
    gaps[old_tokens - 1] -= prefill - usual
    return {"longest, less recomputing": max(gaps), "usual": usual, "longest": longest}


async def _stream_across(fleet: Fleet, update: Callable[[], object]) -> list[_Token]:
    body = completion(8000, fresh_prompt(_PROMPT_TOKENS))
    body |= {"return_weight_versions": True, "return_token_ids": True}
    tokens: list[_Token] = []
    updating = None
    async with (
        httpx.AsyncClient(base_url=fleet.gateway.url, timeout=300, trust_env=False) as http,
        http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        async for line in reply.raise_for_status().aiter_lines():
            if not line:
                continue
            event = orjson.loads(line.removeprefix("data: "))
            token = _Token(time.perf_counter(), event["system_fingerprint"])
            tokens += [token] * len(event["choices"][0]["token_ids"])
            if len(tokens) >= _TOKENS_BEFORE and not updating:
                updating = asyncio.create_task(asyncio.to_thread(update))
            if updating and updating.done():
                updating.result()
                if tokens[-_TOKENS_AFTER:][0].version != tokens[0].version:
                    break
    return tokens


async def _seconds_to_first_token(fleet: Fleet, prompt_tokens: int) -> float:
    client = await Client.connect(fleet.gateway.port)
    times = []
    for _ in range(3):
        await client.send(completion(1, fresh_prompt(prompt_tokens)))
        times.append(client.seconds_to_first_token())
    client.close()
    return statistics.median(times)
