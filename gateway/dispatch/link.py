"""The gateway's end of a link: one endless response up, and ordered commands down.

All waiting on httpx is ended through anyio scopes, since a bare `task.cancel()` can leak its socket.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

import anyio
import httpx
import orjson

from gateway.dispatch.choice import Choice
from gateway.dispatch.routing import PrefixAffinity
from readiness.records import Report, parse_intent, parse_report
from readiness.view import BEATS_PER_LEASE, FleetView
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.runtime.keys import bearer
from tidegate.runtime.wakeup import Signal

log = logging.getLogger("tidegate.link")

# Each attempt gets fresh keys, so that what an earlier one still sends is dropped.
new_key = itertools.count(1).__next__


class LinkListener(Protocol):
    """A request, as its link sees it. Every call is synchronous, so no client can hold up a link."""

    def on_accepted(self) -> None: ...
    def on_refused(self, refusal: Refusal) -> None: ...
    def on_output(
        self, choice: Choice, generation: int, version: str, output: list[Any]
    ) -> None: ...
    def on_end(self, choice: Choice, reason: str) -> None: ...
    def on_lost(self) -> None: ...
    def flush(self) -> None: ...


class _Broken(Exception):
    pass


class WorkerLink:
    def __init__(
        self,
        member: Report,
        view: FleetView,
        key: str | None,
        learn_model: Callable[
            [ModelCard, Callable[[], Awaitable[TokenizerFiles]]], Awaitable[None]
        ],
        on_change: Callable[[], None],
    ) -> None:
        self.id, self.url = member.id, member.url
        self.card: ModelCard | None = None
        self.report: Report | None = None  # the worker's latest; None while the link is down
        self.error: str | None = None
        self.warmth = PrefixAffinity()
        self.last_chosen = 0
        self.choices: dict[int, tuple[LinkListener, Choice]] = {}
        self.submits: dict[int, LinkListener] = {}
        self._view, self._learn_model, self._on_change = view, learn_model, on_change
        # A pool with few connections, since httpx scans all of them for every request.
        self._transport = httpx.AsyncHTTPTransport(
            limits=httpx.Limits(max_connections=16, max_keepalive_connections=2),
            trust_env=False,
            verify=member.url.startswith("https"),  # loading certificates would stall every stream
        )
        self._headers = bearer(key)
        self._client = httpx.AsyncClient(
            base_url=member.url,
            headers=self._headers,
            timeout=view.lease,
            transport=self._transport,
            trust_env=False,
        )
        self._path = ""
        self._touched: dict[LinkListener, None] = {}
        self._others_load = 0
        self._commands: list[tuple[str, object]] = []
        self._queued = self._delivered = 0
        self._has_commands = asyncio.Event()
        self._progress = Signal()
        self.epoch = 0  # of the newest intent that the worker has sent
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._run())

    @property
    def load(self) -> int:
        return self._others_load + len(self.choices)

    def submit(self, submit: Submit) -> None:
        self.warmth.add(submit.marks)
        self._queue("submit", submit)

    def abort(self, keys: list[int], reason: Literal["abort", "stop"]) -> None:
        """Synchronous, so that no cancellation can come between a request's end and its abort."""
        for key in keys:
            del self.choices[key]
        if keys and self.report:
            self._queue(reason, keys)

    def give_source(self, keys: list[int], url: str | None, generation: int) -> None:
        self._queue("source", (keys, url, generation))

    def blocks_url(self, key: int) -> str:
        return f"{self.url}{self._path}/blocks/{key}"

    async def delivered(self) -> None:
        """Wait until the worker has the commands queued so far, or has been lost."""
        target = self._queued
        while self._delivered < target:
            await self._progress.wait()

    async def get(self, path: str, seconds: float) -> bytes | None:
        with anyio.move_on_after(seconds), contextlib.suppress(httpx.HTTPError, RuntimeError):
            return (await self._client.get(path)).raise_for_status().content
        return None

    def close(self) -> None:
        self._scope.cancel()
        self._lose()

    def _queue(self, name: str, argument: object) -> None:
        self._commands.append((name, argument))
        self._queued += 1
        self._has_commands.set()

    def _lose(self) -> None:
        self._flush()
        self.report = None
        self._commands, self._delivered = [], self._queued
        for rider in list(self.submits.values()):
            rider.on_lost()
        self._progress.notify()
        self._on_change()

    async def _run(self) -> None:
        async with self._client:
            with self._scope:
                while True:
                    try:
                        await self._connect()
                    except* Exception as errors:  # whatever a worker sends, the gateway lives on
                        self._log_failure(errors.exceptions[0])
                    self._lose()
                    await anyio.sleep(self._view.lease / 20)

    def _log_failure(self, error: BaseException) -> None:
        expected = isinstance(error, httpx.HTTPError | _Broken)
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        if not self.error and not (self.report and self.report.state == "draining"):
            fields = {"worker": self.id, "url": self.url, "cause": cause}
            log.warning("link down", extra={"fields": fields}, exc_info=None if expected else error)
        self.error = cause

    async def _connect(self) -> None:
        async def fetch(path: str) -> Any:
            return orjson.loads((await self._client.get(path)).raise_for_status().content)

        async def fetch_tokenizer() -> TokenizerFiles:
            return TokenizerFiles(**await fetch("/tokenizer"))

        self.card = ModelCard(**await fetch("/model"))
        await self._learn_model(self.card, fetch_tokenizer)
        path = self._path = f"/links/{secrets.token_hex(8)}"
        async with self._client.stream("POST", path) as response:
            response.raise_for_status()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_commands, f"{path}/commands")
                rest: list[bytes] = []
                async for data in response.aiter_raw():
                    rest.append(data)
                    if b"\n" in data:
                        # Not aiter_lines(), which also splits at U+2028.
                        *lines, last = b"".join(rest).split(b"\n")
                        rest = [last]
                        self._read(lines)
                raise _Broken("the worker closed the link")

    def _read(self, lines: list[bytes]) -> None:
        if self._scope.cancel_called:
            return
        # httpx gives each step that has piled up by itself, but with no turn of the loop between them. So
        # this makes one write per stream for all of them, ahead of any task that they wake.
        if not self._touched:
            asyncio.get_running_loop().call_soon(self._flush)
        choices, touched = self.choices, self._touched
        for line in lines:
            message = orjson.loads(line)
            if message[0] == "step":
                _, generation, version, outputs = message
                for output in outputs:
                    if entry := choices.get(output[0]):
                        rider, choice = entry
                        rider.on_output(choice, generation, version, output)
                        touched[rider] = None
            else:
                self._handle(*message)

    def _flush(self) -> None:
        touched, self._touched = self._touched, {}
        for rider in touched:
            rider.flush()

    def _handle(self, kind: str, subject: Any, detail: Any = None) -> None:
        if kind == "end" and (entry := self.choices.get(subject)):
            entry[0].on_end(entry[1], detail)
        elif kind == "accepted" and (rider := self.submits.get(subject)):
            rider.on_accepted()
        elif kind == "refused" and (rider := self.submits.get(subject)):
            rider.on_refused(Refusal(*detail))
        elif kind == "warm":
            self.warmth.add(subject)
        elif kind == "intent":
            self.epoch = subject["epoch"]
            if self.epoch > self._view.intent.epoch:
                self._view.offer(parse_intent(subject))
        elif kind == "beat":
            if subject["id"] != self.id:
                raise _Broken("another worker has taken its address")
            previous, self.report, self.error = self.report, parse_report(subject), None
            self._others_load = max(0, detail - len(self.choices))
            if previous != self.report:
                self._on_change()

    async def _send_commands(self, path: str) -> None:
        loop, number = asyncio.get_running_loop(), 0
        url, options = httpx.URL(self.url + path), {"timeout": self._client.timeout.as_dict()}

        async def post(body: bytes) -> None:
            # Past the client, whose merging of URLs, cookies and redirects would delay every first token.
            request = httpx.Request(
                "POST", url, headers=self._headers, content=body, extensions=options
            )
            response = await self._transport.handle_async_request(request)
            await response.aread()
            if response.status_code != 204:
                raise _Broken(f"the worker answered {response.status_code} to a command")

        while True:
            heartbeat = loop.call_later(self._view.lease / BEATS_PER_LEASE, self._has_commands.set)
            await self._has_commands.wait()
            heartbeat.cancel()
            self._has_commands.clear()
            commands, self._commands, queued = self._commands, [], self._queued
            number += 1
            # The intent travels ahead of the commands, so a continuation never meets older weights.
            intent = self._view.intent if self._view.intent.epoch > self.epoch else None
            body = orjson.dumps({"number": number, "intent": intent, "commands": commands})
            del commands
            try:
                await post(body)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                # An idle connection may have been closed just as it was reused.
                await post(body)
            self._delivered = queued
            self._progress.notify()
