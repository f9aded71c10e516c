"""Passing a trainer's adapter on to one worker, from which the others fetch it."""

import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator

import httpx

from gateway.dispatch.link import WorkerLink
from tidegate.runtime.errors import ApiError


@contextlib.asynccontextmanager
async def uploading(
    link: WorkerLink, pieces: AsyncIterable[bytes], size: int
) -> AsyncIterator[str]:
    """Gives the upload's URL. The worker keeps the adapter until the block ends.

    The bytes have a connection of their own, so no abort waits behind them.
    """
    url = f"{link.client.link_url}/adapters/{secrets.token_hex(16)}"
    async with link.client.separate_http() as http:
        request = http.build_request(
            "PUT", url, content=pieces, headers={"content-length": str(size)}
        )
        try:
            response = await http.send(request, stream=True)
            if response.status_code == 400:
                await response.aread()
                raise ApiError(400, response.json()["error"]["message"])
            response.raise_for_status()
        except httpx.HTTPError as error:
            raise _lost(link) from error
        try:
            yield url
        except Exception as error:
            if not await _is_held(http, url):
                raise _lost(link) from error
            raise


async def _is_held(http: httpx.AsyncClient, url: str) -> bool:
    try:
        return (await http.head(url)).is_success
    except httpx.HTTPError:
        return False


def _lost(link: WorkerLink) -> ApiError:
    message = f"worker {link.id} was lost while it held the adapter for the others; push it again"
    return ApiError(503, message, code="upload_lost")
