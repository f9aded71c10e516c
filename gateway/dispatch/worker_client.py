"""A worker's HTTP routes, as a gateway calls them."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

import anyio
import httpcore
import httpx
import orjson

from gateway.dispatch.sockets import CONNECTION_ERRORS, LinkBroken, WorkerRoute
from readiness.records import WeightsId
from tidegate.protocol import wire
from tidegate.protocol.images import ImageText, parse_image_text
from tidegate.protocol.model import ModelCard, TokenizerFiles, parse_card, parse_tokenizer_files
from tidegate.runtime.keys import bearer

# What is to be expected of a worker or the network, and needs no traceback.
LINK_ERRORS = (httpx.HTTPError, *CONNECTION_ERRORS, LinkBroken, wire.NoCommonVersion)
# Images take only some of the connections, so that /status and a new link always get one.
_CALLS_FOR_IMAGES = 6
_IMAGE_TEXT_SECONDS = 60  # it may wait behind other gateways' calls
_PIECE_BYTES = 1 << 20


class WorkerClient:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url = url
        self.link_url = ""  # of the link that was opened last
        self._key = key
        self._timeout = timeout
        # Loading certificates would stall every stream, so it is done only where it is needed.
        self._tls = httpx.create_ssl_context(verify=url.startswith("https"), trust_env=False)
        self._http = self.separate_http()
        self._text_calls = asyncio.Semaphore(_CALLS_FOR_IMAGES)
        self._file_calls = asyncio.Semaphore(_CALLS_FOR_IMAGES)

    def separate_http(self) -> httpx.AsyncClient:
        """A client with connections of its own, which its caller closes."""
        return httpx.AsyncClient(
            base_url=self.url,
            headers=bearer(self._key),
            timeout=self._timeout,
            # httpx scans all of a pool's connections for every request, so there are few.
            limits=httpx.Limits(max_connections=16, max_keepalive_connections=2),
            verify=self._tls,
            trust_env=False,
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def card(self) -> ModelCard:
        try:
            return parse_card(await self._get("/model"))
        except ValueError as error:
            raise LinkBroken(f"the worker's /model is malformed: {wire.describe(error)}") from None

    async def tokenizer_files(self) -> TokenizerFiles:
        return parse_tokenizer_files(await self._get("/tokenizer"))

    async def try_get(self, path: str, seconds: float) -> bytes | None:
        # httpx raises RuntimeError once the client has been closed.
        with anyio.move_on_after(seconds), contextlib.suppress(httpx.HTTPError, RuntimeError):
            return await self._get(path)
        return None

    async def save(self, weights: WeightsId, path: str) -> httpx.Response:
        """It takes as long as the disk does, and fails when the worker's link is closed."""
        route = f"/weights/{weights.generation}/{weights.fingerprint}/save"
        timeout = httpx.Timeout(self._timeout, read=None)
        return await self._http.post(route, json={"path": path}, timeout=timeout)

    async def image_text(self, width: int, height: int) -> ImageText:
        size = {"width": width, "height": height}
        timeout = httpx.Timeout(self._timeout, read=_IMAGE_TEXT_SECONDS)
        async with self._text_calls:
            response = await self._call(
                lambda: self._http.get("/image-text", params=size, timeout=timeout)
            )
        return parse_image_text(response.content)

    async def put_image(self, choice_key: int, digest: str, file: bytes) -> None:
        url = f"{self.link_url}/images/{choice_key}/{digest}"
        async with self._file_calls:
            await self._call(lambda: self._http.put(url, content=_in_pieces(file)))

    async def _call(self, send: Callable[[], Awaitable[httpx.Response]]) -> httpx.Response:
        """Twice if need be, since the worker may just have closed an idle connection."""
        if not self._http.is_closed:
            with contextlib.suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                return (await send()).raise_for_status()
        if self._http.is_closed:
            raise LinkBroken("the worker has left")
        return (await send()).raise_for_status()

    @contextlib.asynccontextmanager
    async def open_link(self) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """Gives the endless response's lines as they arrive. The caller watches for silence."""
        self.link_url = f"{self.url}/links/{secrets.token_hex(8)}"
        route = self.link_route("", {wire.VERSION_HEADER: wire.VERSION})
        async with (
            route.new_connection() as connection,
            connection.stream("POST", route.url, headers=route.headers) as response,
        ):
            if response.status == 409:
                raise LinkBroken(orjson.loads(await response.aread())["error"]["message"])
            if response.status != 200:
                raise LinkBroken(f"the worker answered {response.status} to a new link")
            wire.check_version(httpx.Headers(response.headers))
            async with contextlib.aclosing(_lines_of(response)) as batches:
                yield batches

    def link_route(self, path: str, headers: dict[str, str] | None = None) -> WorkerRoute:
        return WorkerRoute(self.link_url + path, bearer(self._key) | (headers or {}), self._tls)

    async def _get(self, path: str) -> bytes:
        response = await self._http.get(path)
        return response.raise_for_status().content


async def _in_pieces(file: bytes) -> AsyncIterator[bytes]:
    """Each layer below copies what it is given, and the timeout holds for each write."""
    for start in range(0, len(file), _PIECE_BYTES):
        yield file[start : start + _PIECE_BYTES]


async def _lines_of(response: httpcore.Response) -> AsyncGenerator[list[bytes], None]:
    splitter = wire.LineSplitter()
    async for data in response.aiter_stream():
        yield splitter.push(data)  # even if none, since a long line's bytes are a sign of life
