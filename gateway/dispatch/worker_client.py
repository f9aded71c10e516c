"""A worker's HTTP routes, as a gateway calls them. Nothing else in dispatch knows httpx."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self

import anyio
import httpx

from tidegate.protocol import versions
from tidegate.protocol.malformed import describe
from tidegate.protocol.model import ModelCard, TokenizerFiles, parse_card, parse_tokenizer_files
from tidegate.runtime.keys import bearer


class LinkBroken(Exception):
    pass


# What is to be expected of a worker or the network, and needs no traceback.
LINK_ERRORS = (httpx.HTTPError, LinkBroken, versions.NoCommonVersion)


class WorkerClient:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url = url
        self.link_url = ""  # of the link that was opened last, as is its version
        self.link_version = 0
        self._commands_url = httpx.URL()
        host = {"host": httpx.URL(url).netloc.decode()}
        self._command_headers = httpx.Headers(host | bearer(key)).raw
        self._transport = httpx.AsyncHTTPTransport(
            # httpx scans all of a pool's connections for every request, so there are few.
            limits=httpx.Limits(max_connections=16, max_keepalive_connections=2),
            verify=url.startswith("https"),  # loading certificates would stall every stream
            trust_env=False,
        )
        self._http = httpx.AsyncClient(
            base_url=url,
            headers=bearer(key),
            timeout=timeout,
            transport=self._transport,
            trust_env=False,
        )
        self._extensions = {"timeout": self._http.timeout.as_dict()}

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
        """Gives the lines of the worker's endless response, in batches as they arrive."""
        self.link_url = f"{self.url}/links/{secrets.token_hex(8)}"
        self._commands_url = httpx.URL(f"{self.link_url}/commands")
        offer = versions.as_header(*versions.SPOKEN)
        async with self._http.stream("POST", self.link_url, headers=offer) as response:
            if response.status_code == 409:
                await response.aread()
                raise LinkBroken(response.json()["error"]["message"])
            response.raise_for_status()
            self.link_version = versions.agree(response.headers)
            async with contextlib.aclosing(_lines_of(response)) as batches:
                yield batches

    async def post_commands(self, body: bytes) -> None:
        try:
            await self._post(body)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            # An idle connection may have been closed just as it was reused.
            await self._post(body)

    async def _get(self, path: str) -> bytes:
        response = await self._http.get(path)
        return response.raise_for_status().content

    async def _post(self, body: bytes) -> None:
        # The client's merging of URLs, cookies and headers would delay every first token. So this
        # goes straight to the transport, and a body given as a stream gets no headers added.
        request = httpx.Request(
            "POST",
            self._commands_url,
            headers=[*self._command_headers, (b"content-length", b"%d" % len(body))],
            stream=httpx.ByteStream(body),
            extensions=self._extensions,
        )
        response = await self._transport.handle_async_request(request)
        await response.aread()
        if response.status_code != 204:
            raise LinkBroken(f"the worker answered {response.status_code} to a command")


async def _lines_of(response: httpx.Response) -> AsyncGenerator[list[bytes], None]:
    """httpx's own `aiter_lines` also splits at U+2028, which JSON may hold."""
    unfinished: list[bytes] = []
    async for data in response.aiter_raw():
        unfinished.append(data)
        if b"\n" in data:
            *lines, rest = b"".join(unfinished).split(b"\n")
            unfinished = [rest]
            yield lines
