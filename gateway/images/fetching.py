"""Fetching images, from the hosts that --allowed-media-domains names and from no others."""

import asyncio
import functools
import ssl
from contextlib import aclosing

import anyio
import httpx

from gateway.images.files import too_large
from gateway.settings import GatewaySettings
from tidegate.protocol.image_files import BadImage

_MOST_REDIRECTS = 5
_CONNECTIONS_PER_REQUEST = 8
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "accept-encoding": "identity",  # a compressed body could grow past any limit in one piece
    "user-agent": "tidegate",
}


def allowed_url(text: str, settings: GatewaySettings) -> httpx.URL:
    """Raises BadImage. What is fetched must be the result, so that no second parser reads it."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        raise BadImage("has a URL that is not valid") from None
    if url.scheme not in _DEFAULT_PORTS:
        raise BadImage("needs a data URL, such as data:image/png;base64,iVBORw0...")
    if not _is_allowed(url, settings):
        raise BadImage("is on a host that is not among the --allowed-media-domains; use a data URL")
    return url


def _is_allowed(url: httpx.URL, settings: GatewaySettings) -> bool:
    if url.scheme not in _DEFAULT_PORTS:
        return False
    host = url.raw_host.decode("ascii")
    host = f"[{host}]" if ":" in host else host
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    allowed = settings.allowed_media_domains or ()
    return host in allowed or f"{host}:{port}" in allowed


async def fetch_all(urls: list[str], settings: GatewaySettings) -> dict[str, bytes | str]:
    """One request's images, as `Found.files` has them."""
    seconds = settings.media_fetch_timeout
    late = f"did not arrive within {seconds:g} s (--media-fetch-timeout)"
    files: dict[str, bytes | str] = dict.fromkeys(urls, late)

    async def fetch(url: str) -> None:
        try:
            files[url] = await fetcher.file_at(allowed_url(url, settings))
        except BadImage as flaw:
            files[url] = str(flaw)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            files[url] = f"could not be fetched ({type(error).__name__})"

    # Each request has a client of its own, so that no cookie passes between callers.
    async with httpx.AsyncClient(
        headers=_HEADERS,
        timeout=None,
        limits=httpx.Limits(max_connections=_CONNECTIONS_PER_REQUEST),
        verify=await asyncio.to_thread(_certificates),
        trust_env=False,
    ) as client:
        fetcher = _Fetcher(client, settings)
        with anyio.move_on_after(seconds):
            async with anyio.create_task_group() as tasks:
                for url in urls:
                    tasks.start_soon(fetch, url)
    return files


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class _Fetcher:
    def __init__(self, client: httpx.AsyncClient, settings: GatewaySettings) -> None:
        self._client = client
        self._settings = settings
        self._room = settings.max_body_size  # URLs get no more than data URLs would

    async def file_at(self, url: httpx.URL) -> bytes:
        request = self._client.build_request("GET", url)
        for _ in range(_MOST_REDIRECTS + 1):
            async with aclosing(await self._client.send(request, stream=True)) as response:
                if not response.next_request:
                    return await self._read(response)
            request = response.next_request
            if not _is_allowed(request.url, self._settings):
                raise BadImage("is redirected to a host outside the --allowed-media-domains")
        raise BadImage(f"is redirected more than {_MOST_REDIRECTS} times")

    async def _read(self, response: httpx.Response) -> bytes:
        settings = self._settings
        if response.status_code != 200:
            raise BadImage(f"could not be fetched: its server answered {response.status_code}")
        if int(response.headers.get("content-length", 0)) > settings.max_image_size:
            raise too_large(settings)
        file = bytearray()
        try:
            async for piece in response.aiter_raw():
                file += piece
                self._room -= len(piece)
                if len(file) > settings.max_image_size:
                    raise too_large(settings)
                if self._room < 0:
                    limit = f"{settings.max_body_size} bytes (--max-body-size)"
                    raise BadImage(f"brings what the request fetches to over {limit}")
        except BaseException:
            self._room += len(file)
            raise
        return bytes(file)
