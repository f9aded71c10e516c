"""A caller whose requests cost as much as the limits allow. It hangs up at a random moment.

What they are answered matters little. No process may die of them, and the other clients' streams
must stay right, which the audit and the checks of those streams show.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from loadtest.chaos import http_client
from loadtest.chaos.history import Fault, History, Json
from loadtest.chaos.outages import Injector
from loadtest.chaos.stack import Stack
from loadtest.chaos.workload import ENDLESS_TOKENS, PATHS
from loadtest.harness.checkpoints import VOCAB_SIZE

HOSTILE_ID = "hostile"

_RETRY_SECONDS = 0.5
_MOST_SECONDS = 60
# The run has one caller, so the other clients queue behind a request for as long as it stays.
_MOST_SECONDS_ONCE_ACCEPTED = 2
_ENDLESS = {"max_tokens": ENDLESS_TOKENS, "ignore_eos": True, "stream": True}


class _Hostile(NamedTuple):
    path: str
    body: Callable[[], Json]
    patience: float = _MOST_SECONDS  # the most seconds that it waits for an answer
    copies: int = 1


def _large_grammar() -> Json:
    outputs = {"json": {"const": "a" * 240_000}}
    return _ENDLESS | {"prompt": ["a"] * 32, "n": 128, "structured_outputs": outputs}


def _many_biases() -> Json:
    ids = map(str, range(VOCAB_SIZE))
    return _ENDLESS | {"prompt": "a", "n": 64, "logit_bias": dict.fromkeys(ids, 1)}


def _penalties() -> Json:
    return _ENDLESS | {"prompt": ["a" * 1500] * 2, "n": 128, "repetition_penalty": 1.2}


def _many_messages() -> Json:
    return {"messages": [{"role": "user", "content": "a"}] * 8000}


def _empty_items() -> Json:
    return {"input": [{}] * 3_000_000}


def _many_prompts() -> Json:
    # As many tokens as a real tokenizer makes of 8,000 characters. Ours would make one of each.
    return _ENDLESS | {"prompt": [[5] * 2000] * 4096}


HOSTILE_REQUESTS = {
    "hostile-grammar": _Hostile(PATHS["completions"], _large_grammar),
    "hostile-biases": _Hostile(PATHS["completions"], _many_biases),
    "hostile-penalties": _Hostile(PATHS["completions"], _penalties),
    "hostile-messages": _Hostile(PATHS["chat"], _many_messages, patience=4, copies=2),
    "hostile-items": _Hostile("/v1/responses", _empty_items),
    "hostile-prompts": _Hostile(PATHS["completions"], _many_prompts),
}


class HostileCaller:
    def __init__(self, stack: Stack, history: History) -> None:
        self._stack = stack
        self._history = history

    def faults(self) -> dict[str, Injector]:
        return {kind: partial(self._send_copies, each) for kind, each in HOSTILE_REQUESTS.items()}

    async def _send_copies(self, hostile: _Hostile, fault: Fault, rng: random.Random) -> None:
        await asyncio.gather(*(self._send(hostile, fault, rng) for _ in range(hostile.copies)))

    async def _send(self, hostile: _Hostile, fault: Fault, rng: random.Random) -> None:
        """Again after each 503, since a request that is refused in a pause tests nothing."""
        body = hostile.body()
        ending = "hung up"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(0.5, 1) * hostile.patience):
                while (answer := await self._attempt(hostile.path, body, rng)) == "503":
                    await asyncio.sleep(_RETRY_SECONDS)
                ending = answer
        self._history.hostile_endings[f"{fault.kind} {ending}"] += 1
        # HAProxy answers 502 for a gateway that another fault has killed.
        if ending not in ("200", "400", "502", "hung up", "cut"):
            self._history.breach("no crash", f"{fault.kind} was answered with {ending}")

    async def _attempt(self, path: str, body: Json, rng: random.Random) -> str:
        port = self._stack.control_port
        try:
            async with http_client.request(port, path, body, HOSTILE_ID) as response:
                with contextlib.suppress(*http_client.CONNECTION_ERRORS):
                    async with asyncio.timeout(rng.uniform(0, _MOST_SECONDS_ONCE_ACCEPTED)):
                        await response.body()
                return str(response.status)
        except http_client.CONNECTION_ERRORS:
            return "cut"
