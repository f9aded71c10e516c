"""What a chat request costs the gateway, and what storing adds to the cost of a response.

Replies have one token, since a longer one would hide the cost of the request itself.
"""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import uvloop

from loadtest.bench.client import Client
from loadtest.bench.figures import Figure, median_of, medians_in_turns
from loadtest.bench.stacks import Relay, gateway_relay, simulated_fleet
from loadtest.harness.fleet import Fleet
from loadtest.harness.versions import Version

# The kernel counts CPU time in steps of 10 ms, so a turn lasts until this much has been used.
CPU_SECONDS_PER_TURN = 0.6
_REQUESTS_BETWEEN_LOOKS = 128
TURNS_PER_ROUND = 3
_CHAT = "/v1/chat/completions"
_RESPONSES = "/v1/responses"
# Near the end of a stream that went well.
_ENDINGS = {_CHAT: b"[DONE]", _RESPONSES: b'"system_fingerprint"'}
_COMMON = {"model": "bench", "temperature": 0, "ignore_eos": True}
_QUESTION = {"role": "user", "content": "Why are there tides?"}
_EARLIER_TURNS = [
    _QUESTION,
    {"role": "assistant", "content": "The Moon pulls the near side of the sea hardest. " * 8},
] * 10


@dataclass(frozen=True)
class _Subject:
    relay: Relay
    path: str
    body: Mapping[str, object]


def measure(versions: Mapping[str, Version], rounds: int) -> list[Figure]:
    """Chat under each version, and Responses under the first."""
    # Two fleets of the same code differ by several percent, so each round has new ones.
    by_round = [_round(versions, TURNS_PER_ROUND) for _ in range(rounds)]
    return [median_of(figures) for figures in zip(*by_round, strict=True)]


def _round(versions: Mapping[str, Version], turns: int) -> list[Figure]:
    with ExitStack() as cleanup:
        fleets = {
            name: cleanup.enter_context(simulated_fleet(version, step_ms=0))
            for name, version in versions.items()
        }
        return _chat(fleets, turns) + _responses(next(iter(fleets.values())), turns)


def _chat(fleets: Mapping[str, Fleet], turns: int) -> list[Figure]:
    def subjects(messages: list[dict[str, str]]) -> dict[str, _Subject]:
        body = {"messages": messages, "max_tokens": 1}
        return {name: _Subject(gateway_relay(each), _CHAT, body) for name, each in fleets.items()}

    return [
        _figure("Chat, a first turn", subjects([_QUESTION]), 32, turns),
        _figure("Chat, an eleventh turn", subjects([*_EARLIER_TURNS, _QUESTION]), 32, turns),
    ]


def _responses(fleet: Fleet, turns: int) -> list[Figure]:
    def subject(**fields: object) -> _Subject:
        return _Subject(gateway_relay(fleet), _RESPONSES, {"max_output_tokens": 1, **fields})

    # With `store: true`, a response that isn't stored fails the run.
    first = {
        "stored": subject(input=[_QUESTION], store=True),
        "unstored": subject(input=[_QUESTION], store=False),
    }
    figures = [_figure("Responses, a first turn", first, count, turns) for count in (1, 32)]

    tenth = fleet.gateway.call(_RESPONSES, {"input": _EARLIER_TURNS[:-1], "max_output_tokens": 64})
    whole = [*_EARLIER_TURNS[:-1], *tenth["output"], _QUESTION]
    later = {
        "stored": subject(previous_response_id=tenth["id"], input=[_QUESTION], store=True),
        "unstored": subject(input=whole, store=False),
    }
    return [*figures, _figure("Responses, an eleventh turn", later, 32, turns)]


def _figure(name: str, subjects: Mapping[str, _Subject], connections: int, turns: int) -> Figure:
    def run(subject: _Subject) -> float:
        return uvloop.run(_cpu_seconds_per_request(subject, connections)) * 1e6

    load = f"{name}, {connections} at a time"
    return Figure(load, "µs of CPU per request", medians_in_turns(subjects, turns, run))


async def _cpu_seconds_per_request(subject: _Subject, connections: int) -> float:
    body = {**_COMMON, **subject.body, "stream": True}
    each = _REQUESTS_BETWEEN_LOOKS // connections

    async def send_requests(client: Client) -> None:
        for _ in range(each):
            await client.send(body, subject.path, _ENDINGS[subject.path])

    clients = [await Client.connect(subject.relay.port) for _ in range(connections)]
    cpu_before = subject.relay.cpu_seconds()
    requests = 0
    while (used := subject.relay.cpu_seconds() - cpu_before) < CPU_SECONDS_PER_TURN:
        await asyncio.gather(*map(send_requests, clients))
        requests += each * connections
    for client in clients:
        client.close()
    return used / requests
