import asyncio
import contextlib
from urllib.parse import unquote

import pytest

from gateway.images.fetching import fetch_all
from gateway.settings import GatewaySettings


class Site:
    """On loopback. `/to/URL` redirects, and `/endless` and `/silent` never finish."""

    def __init__(self):
        self.heads = []
        self.was_asked = asyncio.Event()
        self.was_left = asyncio.Event()

    async def answer(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
            self.was_asked.set()
            path = self.heads[-1].split()[1]
            ok = b"HTTP/1.1 200 OK\r\nconnection: close\r\nset-cookie: a=b\r\n"
            if path.startswith("/to/") or path == "/circle":
                target = unquote(path.removeprefix("/to/")).encode()
                writer.write(b"HTTP/1.1 302 Found\r\nlocation: %s\r\n\r\n" % target)
            elif path == "/missing":
                writer.write(b"HTTP/1.1 404 Not Found\r\n\r\n")
            elif path == "/cut":
                writer.write(ok + b"content-length: 9\r\n\r\nfile")
            elif path == "/huge":
                writer.write(ok + b"content-length: 999999999\r\n\r\n")
            elif path == "/silent":
                await reader.read()
                self.was_left.set()
            else:
                writer.write(ok + b"\r\nfile")
                while path == "/endless":
                    writer.write(bytes(1 << 16))
                    await writer.drain()


@contextlib.asynccontextmanager
async def serving():
    site = Site()
    async with await asyncio.start_server(site.answer, "127.0.0.1", 0) as server:
        site.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        site.url = f"http://{site.host}"
        yield site


@pytest.fixture
async def site():
    async with serving() as site:
        yield site


async def fetch(site, *paths, **settings):
    settings.setdefault("allowed_media_domains", (site.host,))
    files = await fetch_all([site.url + path for path in paths], GatewaySettings(**settings))
    return list(files.values())


async def test_a_named_host_is_fetched_and_no_cookie_passes_between_requests(site):
    assert await fetch(site, "/a", "/to//b") == [b"file", b"file"]
    assert await fetch(site, "/c", allowed_media_domains=("127.0.0.1",)) == [b"file"]
    assert "cookie" not in site.heads[-1]


async def test_no_other_host_is_called_at_first_or_by_a_redirect(site):
    async with serving() as other:
        settings = GatewaySettings(allowed_media_domains=(site.host,))
        urls = [other.url, f"http://{site.host}@{other.host}/", f"{site.url}/to/{other.url}"]
        for flaw in (await fetch_all(urls, settings)).values():
            assert "--allowed-media-domains" in flaw
        assert not other.heads
        both = (site.host, other.host)
        assert await fetch(site, f"/to/{other.url}", allowed_media_domains=both) == [b"file"]


async def test_nothing_is_fetched_by_default_and_never_a_file(site, tmp_path):
    [flaw] = await fetch(site, "/a", allowed_media_domains=None)
    assert "--allowed-media-domains" in flaw
    assert not site.heads
    (tmp_path / "cat.png").write_text("file")
    [flaw] = await fetch(site, f"/to/file://{site.host}{tmp_path}/cat.png")
    assert "--allowed-media-domains" in flaw


@pytest.mark.parametrize(
    ("path", "settings", "cause"),
    [
        ("/missing", {}, "answered 404"),
        ("/cut", {}, "could not be fetched"),
        ("/circle", {}, "more than 5 times"),
        ("/huge", {}, "--max-image-size"),
        ("/endless", {"max_image_size": 1 << 18}, "--max-image-size"),
        ("/endless", {"max_body_size": 1 << 18}, "--max-body-size"),
        ("/silent", {"media_fetch_timeout": 0.05}, "--media-fetch-timeout"),
    ],
)
async def test_a_failure_says_its_cause(site, path, settings, cause):
    [flaw] = await fetch(site, path, **settings)
    assert cause in flaw


async def test_fetching_stops_when_its_caller_leaves(site):
    fetching = asyncio.create_task(fetch(site, "/silent", media_fetch_timeout=600))
    await site.was_asked.wait()
    fetching.cancel()
    await site.was_left.wait()
    await asyncio.wait([fetching])
    assert fetching.cancelled()
