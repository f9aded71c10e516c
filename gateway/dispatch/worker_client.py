"""A worker's HTTP routes, as a gateway calls them. Nothing else in dispatch knows httpx."""

import contextlib
import secrets
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self

import anyio
import httpcore
import httpx

from tidegate.protocol import versions
from tidegate.protocol.malformed import describe
from tidegate.protocol.model import ModelCard, TokenizerFiles, parse_card, parse_tokenizer_files
from tidegate.runtime.keys import bearer

_LEASES_PER_CALL = 4
_SLOWEST_BYTES_PER_SECOND = 100_000


class LinkBroken(Exception):
    pass


# What is to be expected of a worker or the network, and needs no traceback.
LINK_ERRORS = (httpx.HTTPError, LinkBroken, versions.NoCommonVersion)
_CONNECTION_ERRORS = (httpcore.NetworkError, httpcore.RemoteProtocolError)


class CommandConnection:
    """One connection for a link's calls, which are made one at a time.

    Every first token waits for such a call, and httpx's client and pool would add half to its
    cost. So this uses the connection class that lies beneath them.
    """

    def __init__(self, url: str, key: str | None, tls: ssl.SSLContext, timeout: float) -> None:
        parsed = httpx.URL(url)
        self._url = httpcore.URL(
            scheme=parsed.raw_scheme, host=parsed.raw_host, port=parsed.port, target=parsed.raw_path
        )
        self._headers = httpx.Headers({"host": parsed.netloc.decode(), **bearer(key)}).raw
        self._tls = tls
        self._timeout = timeout
        self._connection = httpcore.AsyncHTTPConnection(self._url.origin, tls)

    async def post(self, body: bytes) -> None:
        try:
            try:
                status = await self._post(body)
            except _CONNECTION_ERRORS:
                # An idle connection may have been closed just as it was reused.
                await self._reconnect()
                status = await self._post(body)
        except (*_CONNECTION_ERRORS, httpcore.TimeoutException) as error:
            raise LinkBroken(f"a command was not delivered: {error!r}") from error
        if status != 204:
            raise LinkBroken(f"the worker answered {status} to a command")

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._connection.aclose()

    async def _post(self, body: bytes) -> int:
        if self._connection.is_closed():
            await self._reconnect()
        # Heartbeats tell whether the worker is alive. This only catches a connection that is stuck
        # by itself, so it leaves time for a slow link and a busy worker.
        patience = _LEASES_PER_CALL * self._timeout + len(body) / _SLOWEST_BYTES_PER_SECOND
        timeouts = {"connect": patience, "write": patience, "read": patience}
        response = await self._connection.request(
            "POST", self._url, headers=self._headers, content=body, extensions={"timeout": timeouts}
        )
        return response.status

    async def _reconnect(self) -> None:
        await self.aclose()
        self._connection = httpcore.AsyncHTTPConnection(self._url.origin, self._tls)


class WorkerClient:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url = url
        self.link_url = ""  # of the link that was opened last, as is its version
        self.link_version = 0
        self._key = key
        self._timeout = timeout
        # Loading certificates would stall every stream, so it is done only where it is needed.
        self._tls = httpx.create_ssl_context(verify=url.startswith("https"), trust_env=False)
        self._http = httpx.AsyncClient(
            base_url=url,
            headers=bearer(key),
            timeout=timeout,
            # httpx scans all of a pool's connections for every request, so there are few.
            limits=httpx.Limits(max_connections=16, max_keepalive_connections=2),
            verify=self._tls,
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def card(self) -> ModelCard:
        try:
            return parse_card(await self._get("/model"))
        except ValueError as error:
            raise LinkBroken(f"the worker's /model is malformed: {describe(error)}") from None

    async def tokenizer_files(self) -> TokenizerFiles:
        return parse_tokenizer_files(await self._get("/tokenizer"))

    async def try_get(self, path: str, seconds: float) -> bytes | None:
        # httpx raises RuntimeError once the client has been closed.
        with anyio.move_on_after(seconds), contextlib.suppress(httpx.HTTPError, RuntimeError):
            return await self._get(path)
        return None

    @contextlib.asynccontextmanager
    async def open_link(self) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """Gives the endless response's lines as they arrive. The caller watches for silence."""
        self.link_url = f"{self.url}/links/{secrets.token_hex(8)}"
        offer = versions.as_header(*versions.SPOKEN)
        request = self._http.stream("POST", self.link_url, headers=offer, timeout=None)
        async with request as response:
            if response.status_code == 409:
                await response.aread()
                raise LinkBroken(response.json()["error"]["message"])
            response.raise_for_status()
            self.link_version = versions.agree(response.headers)
            async with contextlib.aclosing(_lines_of(response)) as batches:
                yield batches

    def command_connection(self) -> contextlib.AbstractAsyncContextManager[CommandConnection]:
        """For the link that is open."""
        url = f"{self.link_url}/commands"
        return contextlib.aclosing(CommandConnection(url, self._key, self._tls, self._timeout))

    async def _get(self, path: str) -> bytes:
        response = await self._http.get(path)
        return response.raise_for_status().content


async def _lines_of(response: httpx.Response) -> AsyncGenerator[list[bytes], None]:
    """httpx's own `aiter_lines` also splits at U+2028, which JSON may hold."""
    unfinished: list[bytes] = []
    async for data in response.aiter_raw():
        unfinished.append(data)
        lines: list[bytes] = []
        if b"\n" in data:
            *lines, rest = b"".join(unfinished).split(b"\n")
            unfinished = [rest]
        yield lines  # even if there are none, since a long line's bytes are a sign of life
