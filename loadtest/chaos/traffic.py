"""Clients: what they ask for, and a faithful record of what comes back through HAProxy."""

import asyncio
import random
import string

import orjson

from loadtest.chaos import wire
from loadtest.chaos.history import Ending, Exchange, History, Json, Order, Output, Period, Route
from loadtest.chaos.stack import Stack
from loadtest.harness.checkpoints import byte_tokenizer

# Minutes of work, so that a request whose cancellation was lost is still there at the next audit.
ENDLESS = 30_000
STUCK_SECONDS = 90
# Whole characters, since a reply's text takes up one that its prompt leaves unfinished.
_LETTERS = byte_tokenizer().encode(string.ascii_letters).ids
_PATHS: dict[Route, str] = {
    "generate": "/inference/v1/generate",
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
}


def random_prompt(rng: random.Random, length: int) -> tuple[int, ...]:
    return tuple(rng.choices(_LETTERS, k=length))


def random_order(rng: random.Random) -> Order:
    route = rng.choice(list(_PATHS))
    shared = random_prompt(random.Random(rng.randrange(20)), rng.choice((0, 32, 64)))
    max_tokens, stop, patience, draw = rng.randint(1, 40), None, None, rng.random()
    if draw < 0.15:
        max_tokens, patience = ENDLESS, rng.uniform(0, 0.6)
    elif draw < 0.2:
        max_tokens = rng.randint(100, 250)
    elif draw < 0.3 and route != "generate":
        max_tokens, stop = 100, rng.choice(string.ascii_letters)
    return Order(
        route,
        shared + random_prompt(rng, rng.randint(1, 20)),
        max_tokens,
        seed=rng.choice((0, rng.randint(1, 1 << 30))),
        n=rng.choice((1, 1, 1, 1, 2, 4)),
        stream=rng.random() < 0.85,
        stop=stop,
        patience=patience,
        trainer=rng.random() < 0.4,
    )


def _body(order: Order) -> Json:
    sampling = {"max_tokens": order.max_tokens, "n": order.n, "temperature": 1 if order.seed else 0}
    sampling |= {"seed": order.seed, "ignore_eos": True}
    body: Json = {
        "stream": order.stream,
        "stream_options": {"include_usage": True} if order.stream else None,
    }
    if order.route == "generate":
        return body | {"token_ids": order.prompt, "sampling_params": sampling}
    body |= sampling | {
        "stop": order.stop,
        "return_token_ids": True,
        "return_weight_versions": True,
    }
    if order.route == "completions":
        return body | {"prompt": order.prompt}
    text = "".join(string.ascii_lowercase[token % 26] for token in order.prompt)
    return body | {"messages": [{"role": "user", "content": text}]}


class Traffic:
    def __init__(self, stack: Stack, history: History) -> None:
        self._stack, self._history = stack, history

    async def client(self, rng: random.Random, stop: asyncio.Event) -> None:
        while not stop.is_set():
            exchange = await self.send(self.open(random_order(rng)))
            await asyncio.sleep(rng.uniform(0, 1 if exchange.ending == "refused" else 0.05))

    def open(self, order: Order) -> Exchange:
        history, outputs = self._history, [Output() for _ in range(order.n)]
        exchange = Exchange(
            f"r{len(history.exchanges)}", order, Period(history.now()), order.prompt, outputs
        )
        history.exchanges.append(exchange)
        return exchange

    async def send(self, exchange: Exchange) -> Exchange:
        order = exchange.order
        port = self._stack.control_port if order.trainer else self._stack.inference_port
        try:
            async with (
                asyncio.timeout(STUCK_SECONDS if order.patience is None else order.patience),
                wire.request(port, _PATHS[order.route], _body(order), exchange.id) as response,
            ):
                exchange.status, exchange.gateway = (
                    response.status,
                    response.headers.get("x-gateway"),
                )
                exchange.ending = await self._read(exchange, response)
        except TimeoutError:
            exchange.ending = "stuck" if order.patience is None else "hung up"
        except wire.BROKEN as error:
            exchange.ending, exchange.detail = "cut", type(error).__name__
        exchange.period.ended = self._history.now()
        return exchange

    async def _read(self, exchange: Exchange, response: wire.Response) -> Ending:
        if response.status != 200:
            body = await response.body()
            exchange.detail = body.decode()[:300]
            if response.status == 502 and not body.startswith(b"{"):
                return "cut"  # HAProxy's word for a gateway that broke off before its reply
            # A gateway also says 503 when it gives up on a whole reply that it had accepted.
            given_up = b"lost its worker" in body or b"shut down before" in body
            return "refused" if response.status == 503 and not given_up else "error"
        if not exchange.order.stream:
            self._note(exchange, orjson.loads(await response.body()))
            return "complete"
        rest, done = b"", False
        async for piece in response.pieces():
            *events, rest = (rest + piece).split(b"\n\n")
            for event in events:
                if done:
                    exchange.detail = f"after [DONE]: {event[:200]!r}"
                elif event == b"data: [DONE]":
                    done = True
                elif not event.startswith(b":"):
                    self._note(exchange, orjson.loads(event.removeprefix(b"data: ")))
        return "error" if exchange.detail else "complete" if done else "quiet"

    def _note(self, exchange: Exchange, event: Json) -> None:
        if "error" in event:
            exchange.detail = str(event["error"])
            return
        exchange.usage = event.get("usage") or exchange.usage
        if exchange.order.route == "chat" and event.get("prompt_token_ids"):
            exchange.prompt = tuple(event["prompt_token_ids"])
        for choice in event["choices"]:
            output, tokens = exchange.outputs[choice["index"]], choice.get("token_ids") or []
            output.chunks_after_finish += bool(output.finishes)
            output.tokens += tokens
            message = choice.get("delta") or choice.get("message") or {}
            output.text += choice.get("text") or message.get("content") or ""
            if exchange.order.stream and "system_fingerprint" in event:
                output.labels += [event["system_fingerprint"]] * len(tokens)
            if choice["finish_reason"]:
                output.finishes.append(choice["finish_reason"])
                output.spans = choice.get("weight_versions")
            self._history.arrivals[int(self._history.now() * 10)] += len(tokens)
