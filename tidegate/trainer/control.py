"""A trainer's HTTP calls to a gateway's control routes."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import httpx
import tenacity

from tidegate.runtime.episode_ids import without_episode_ids
from tidegate.runtime.keys import bearer
from tidegate.transfer.adapter_files import AdapterBody

# The gateway has done nothing, and another one or a later moment may do better.
_RETRIED_CODES = ("draining", "starting", "store_unavailable")
_LONGEST_NAME = 80  # the gateway keeps 200 characters of the header


class FleetError(Exception):
    """A call failed. `status` is the gateway's, or None if it gave none."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(without_episode_ids(message))
        self.status = status
        self.code = code


def _describe_client(name: str | None) -> bytes:
    """Who is calling, as the fleet's status and history show it. By default, this program."""
    name = (name or Path(sys.argv[0]).name or "python")[:_LONGEST_NAME]
    described = f"{name} (process {os.getpid()} on {socket.gethostname()})"
    printable = "".join(letter if letter.isprintable() else " " for letter in described)
    return printable.strip().encode()


class ControlClient:
    """Each call returns the reply's JSON, or raises FleetError. Threads may share it."""

    def __init__(
        self, url: str, admin_key: str | None, retry_seconds: float, name: str | None = None
    ) -> None:
        key = httpx.Headers(bearer(admin_key)).raw
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers=[*key, (b"x-tidegate-client", _describe_client(name))],
            # An update can take minutes, and the fleet has its own deadline for it.
            timeout=httpx.Timeout(30, connect=5, read=None),
            # With many episodes at once, none of their calls, nor a push, should wait for another.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            trust_env=False,
        )
        self.url = self._http.base_url
        self._retry_seconds = retry_seconds

    def get(self, path: str) -> dict[str, Any]:
        return self._call_with_retries("GET", path, None, repeatable=True)

    def post(self, path: str, body: object = None, *, repeatable: bool = False) -> dict[str, Any]:
        """A `repeatable` call is made again even if it may have had its effect."""
        return self._call_with_retries("POST", path, body, repeatable)

    def delete(self, path: str) -> dict[str, Any]:
        return self._call_with_retries("DELETE", path, None, repeatable=True)

    def get_once(self, path: str, seconds: float) -> dict[str, Any]:
        return self._call("GET", path, None, timeout=seconds)

    def post_once(self, path: str, body: object, seconds: float) -> None:
        self._call("POST", path, body, timeout=seconds)

    def close(self) -> None:
        self._http.close()

    def _call_with_retries(
        self, method: str, path: str, body: object, repeatable: bool
    ) -> dict[str, Any]:
        def may_retry(error: BaseException) -> bool:
            return _had_no_effect(error) or (repeatable and _lost_its_gateway(error))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_retry),
            stop=tenacity.stop_after_delay(self._retry_seconds),
            wait=tenacity.wait_exponential(multiplier=0.05, max=1),
            reraise=True,
        )
        return retrying(self._call, method, path, body)

    def _call(self, method: str, path: str, body: object, **options: Any) -> dict[str, Any]:
        if isinstance(body, AdapterBody):
            options |= {"content": body, "headers": body.headers}
        else:
            options |= {"json": body}
        try:
            response = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise FleetError(f"{path} got no answer: {error!r}") from error
        status = response.status_code
        try:
            content: dict[str, Any] = response.json()
            if response.is_error:
                refusal = content["error"]
                raise FleetError(refusal["message"], status, refusal["code"])
        except (ValueError, KeyError, TypeError):
            raise FleetError(f"{path} answered {status}: {response.text[:200]}", status) from None
        return content


def _had_no_effect(error: BaseException) -> bool:
    if isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
        return True
    return isinstance(error, FleetError) and error.code in _RETRIED_CODES


def _lost_its_gateway(error: BaseException) -> bool:
    """The connection broke, or a load balancer says that its own did."""
    if isinstance(error.__cause__, httpx.NetworkError | httpx.RemoteProtocolError):
        return True
    return isinstance(error, FleetError) and error.status in (502, 503) and not error.code
