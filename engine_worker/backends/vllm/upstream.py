"""vLLM's HTTP routes. The only module of the sidecar that knows httpx."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio
import httpx
import orjson

from tidegate.runtime.tasks import run_in_background

_IDLE_CLIENTS = 64
# vLLM closes a connection after 5 idle seconds. We drop it sooner, so no request races that close.
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=2)
_JSON = {"content-type": "application/json"}


class UpstreamError(Exception):
    """`status` is None if vLLM gave no whole answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Upstream:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        self._tls = httpx.create_ssl_context(verify=url.startswith("https:"))
        self._idle: list[httpx.AsyncClient] = []

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, None, self._timeout)

    async def post(self, path: str, body: object = None, *, patient: bool = False) -> Any:
        return await self._call("POST", path, body, None if patient else self._timeout)

    async def generate(
        self, body: dict[str, Any], on_event: Callable[[dict[str, Any]], None]
    ) -> None:
        """Returns at the stream's end. Cancelling it closes the connection, and vLLM aborts."""
        path = "/inference/v1/generate"
        with _translated(path):
            async with (
                self._client() as client,
                client.stream("POST", path, content=orjson.dumps(body)) as response,
            ):
                if response.status_code != 200:
                    await response.aread()
                    raise _refusal(path, response)
                rest = b""
                async for piece in response.aiter_raw():
                    *lines, rest = (rest + piece).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            on_event(_read_event(line))

    async def _call(self, method: str, path: str, body: object, timeout: float | None) -> Any:
        content = None if body is None else orjson.dumps(body)
        with _translated(path):
            async with self._client() as client:
                response = await client.request(method, path, content=content, timeout=timeout)
            if response.status_code != 200:
                raise _refusal(path, response)
            return orjson.loads(response.content or b"null")

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[httpx.AsyncClient]:
        """One connection each, since httpx scans a client's whole pool on every request."""
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            yield client
        finally:
            if len(self._idle) < _IDLE_CLIENTS:
                self._idle.append(client)
            else:
                with anyio.CancelScope(shield=True):
                    await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url,
            headers=_JSON,
            verify=self._tls,
            limits=_LIMITS,
            timeout=None,
            trust_env=False,
        )


def generate_in_background(
    upstream: Upstream,
    body: dict[str, Any],
    on_event: Callable[[dict[str, Any]], None],
    on_end: Callable[[UpstreamError | None], None],
) -> anyio.CancelScope:
    """Neither callback runs once the scope has been cancelled."""
    scope = anyio.CancelScope()  # cancelling the task instead can leak the socket

    def pass_on(event: dict[str, Any]) -> None:
        if not scope.cancel_called:
            on_event(event)

    async def run() -> None:
        failure = None
        with scope:
            try:
                if not scope.cancel_called:
                    await upstream.generate(body, pass_on)
            except UpstreamError as error:
                failure = error
        if not scope.cancel_called:
            on_end(failure)

    run_in_background(run())
    return scope


@contextlib.contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise UpstreamError(f"vLLM gave no answer to {path}: {error!r}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise UpstreamError(f"vLLM's answer to {path} makes no sense: {error!r}", 502) from error


def _read_event(line: bytes) -> dict[str, Any]:
    event: dict[str, Any] = orjson.loads(line.removeprefix(b"data: "))
    if "error" in event:
        raise UpstreamError(f"vLLM says: {_cause(event)}", event["error"]["code"])
    return event


def _refusal(path: str, response: httpx.Response) -> UpstreamError:
    try:
        cause = _cause(response.json())
    except (ValueError, LookupError, TypeError):
        cause = response.text[:300]
    return UpstreamError(
        f"vLLM answered {response.status_code} to {path}: {cause}", response.status_code
    )


def _cause(reply: dict[str, Any]) -> str:
    error = reply["error"]
    return str(error["message"] if isinstance(error, dict) else error)[:300]
