"""The clients: they send requests through HAProxy, and record exactly what comes back."""

import asyncio
import random

import orjson

from loadtest.chaos import http_client
from loadtest.chaos.history import Ending, Exchange, Fault, History, Json, Output, Period, Request
from loadtest.chaos.stack import Stack
from loadtest.chaos.workload import PATHS, body_of, random_prompt, random_request
from loadtest.harness.checkpoints import byte_tokenizer

_TOKENIZER = byte_tokenizer()
_STUCK_SECONDS = 90
_NO_SUCH_MODEL = "model_not_found"
# Its choices all fit in one worker's queue, and its sockets under a limit of 1,024 open files.
_BURST_REQUESTS = 400


class Traffic:
    def __init__(self, stack: Stack, history: History) -> None:
        self._stack = stack
        self._history = history

    async def run_client(self, rng: random.Random, stop: asyncio.Event) -> None:
        # Only the simulated engine's text gives its tokens, and an earlier release cuts it short.
        may_be_text_only = self._stack.engine == "simulated" and not self._stack.versions
        while not stop.is_set():
            request = random_request(rng, may_be_text_only, self._history.adapter_names)
            exchange = self.new_exchange(request)
            await self.send(exchange)
            longest_rest = 1 if exchange.ending == "refused" else 0.05
            await asyncio.sleep(rng.uniform(0, longest_rest))

    async def burst(self, fault: Fault, rng: random.Random) -> None:
        """Many more requests at once than there are clients."""
        exchanges = []
        for _ in range(_BURST_REQUESTS):
            request = Request("completions", random_prompt(rng, 8), max_tokens=2, n=8, trainer=True)
            exchanges.append(self.new_exchange(request))
        await asyncio.gather(*map(self.send, exchanges))

    def new_exchange(self, request: Request) -> Exchange:
        """Give a request its id and its place in the history, without sending it yet."""
        exchange = Exchange(
            id=f"r{len(self._history.exchanges)}",
            request=request,
            period=Period(began=self._history.now()),
            prompt=request.prompt,
            outputs=[Output() for _ in range(request.n)],
        )
        self._history.exchanges.append(exchange)
        return exchange

    async def send(self, exchange: Exchange) -> None:
        request = exchange.request
        port = self._stack.control_port if request.trainer else self._stack.inference_port
        path = PATHS[request.route]
        body = body_of(request, with_logprobs=self._stack.engine == "torch")
        seconds = _STUCK_SECONDS if request.hang_up_after is None else request.hang_up_after
        try:
            async with (
                asyncio.timeout(seconds),
                http_client.request(port, path, body, exchange.id) as response,
            ):
                exchange.status = response.status
                exchange.gateway = response.headers.get("x-gateway")
                exchange.ending = await self._read(exchange, response)
        except TimeoutError:
            exchange.ending = "stuck" if request.hang_up_after is None else "hung up"
        except http_client.CONNECTION_ERRORS as error:
            exchange.ending = "cut"
            exchange.detail = type(error).__name__
        exchange.period.ended = self._history.now()

    async def _read(self, exchange: Exchange, response: http_client.Response) -> Ending:
        if response.status != 200:
            body = await response.body()
            exchange.detail = body.decode()
            return _ending_of_failure(response.status, body)
        if exchange.request.stream:
            return await self._read_stream(exchange, response)
        self._record_event(exchange, orjson.loads(await response.body()))
        return "complete"

    async def _read_stream(self, exchange: Exchange, response: http_client.Response) -> Ending:
        unfinished = b""
        done = False
        async for piece in response.pieces():
            *events, unfinished = (unfinished + piece).split(b"\n\n")
            for event in events:
                if done:
                    exchange.detail = f"after [DONE]: {event[:200]!r}"
                elif event == b"data: [DONE]":
                    done = True
                elif not event.startswith(b":"):  # a colon begins a comment
                    self._record_event(exchange, orjson.loads(event.removeprefix(b"data: ")))
        if done and _NO_SUCH_MODEL in exchange.detail:
            return "no adapter"
        if exchange.detail:
            return "interrupted" if done and _is_interruption(exchange.detail) else "error"
        return "complete" if done else "quiet"

    def _record_event(self, exchange: Exchange, event: Json) -> None:
        """`event` is one chunk of a stream, or a whole reply."""
        if "error" in event:
            exchange.detail = str(event["error"])
            return
        if event.get("usage"):
            exchange.usage = event["usage"]
        if exchange.request.route == "chat" and event.get("prompt_token_ids"):
            exchange.prompt = tuple(event["prompt_token_ids"])

        for choice in event["choices"]:
            output = exchange.outputs[choice["index"]]
            tokens = choice.get("token_ids") or []
            if exchange.request.text_only:
                tokens = _TOKENIZER.encode(_text_of(choice)).ids
            if output.finishes:
                output.chunks_after_finish += 1
            output.tokens += tokens
            output.logprobs += _logprobs_of(choice)
            output.text += _text_of(choice)
            if exchange.request.stream and "system_fingerprint" in event:
                output.labels += [event["system_fingerprint"]] * len(tokens)
            if choice["finish_reason"]:
                output.finishes.append(choice["finish_reason"])
                output.spans = choice.get("weight_versions")
            tenth_of_second = int(self._history.now() * 10)
            self._history.arrivals[tenth_of_second] += len(tokens)


def _text_of(choice: Json) -> str:
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or ""


def _logprobs_of(choice: Json) -> list[float]:
    logprobs = choice.get("logprobs") or {}
    if "token_logprobs" in logprobs:
        return list(logprobs["token_logprobs"])
    return [entry["logprob"] for entry in logprobs.get("content") or []]


def _is_interruption(error: str) -> bool:
    """A refusal during a pause has the same code, so the message tells the two apart."""
    return "ended the request before it had finished" in error


def _ending_of_failure(status: int, body: bytes) -> Ending:
    if _is_interruption(body.decode()):
        return "interrupted"
    if status == 404 and _NO_SUCH_MODEL in body.decode():
        return "no adapter"
    # When a gateway breaks off before its reply, HAProxy answers 502 with a page that is not JSON.
    if status == 502 and not body.startswith(b"{"):
        return "cut"
    # A gateway also says 503 when it gives up on an unstreamed request that it had accepted. That
    # request was lost, not refused.
    given_up = b"lost its worker" in body or b"shut down before" in body
    if status == 503 and not given_up:
        return "refused"
    return "error"
