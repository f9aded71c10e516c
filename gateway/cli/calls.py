"""Calling a gateway from the command line."""

import contextlib
import os
import re
import socket
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import tenacity

from gateway.cli.display import progress_lines
from gateway.settings import fleet_names
from tidegate.runtime.keys import bearer
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import keys, seconds, setting
from tidegate.runtime.threads import start_thread

_PROGRESS_SECONDS = 0.25
_PASSING_STATUSES = (None, 502, 503)  # no gateway answers, or one that is starting does
_PASSING_CODES = (
    "updating",
    "sleeping",
    # These come from workers or gateways that an upgrade may be about to replace.
    "adapters_not_enabled",
    "fleet_not_found",
    "fleet_required",
)


def _first_key(text: str) -> str | None:
    """A gateway reads the same variable, which may list several."""
    return next(iter(keys(text)), None)


def _one_fleet(text: str) -> str | None:
    """A gateway reads the same variable, which may list several. Those choose none."""
    listed = fleet_names(text)
    return None if "," in listed else listed


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    url: str = setting("http://127.0.0.1:8000", "a gateway's address")
    fleet: str | None = setting(None, "which fleet, if the gateway has several", _one_fleet)
    admin_key: str | None = setting(None, "the gateway's admin key", _first_key)


@dataclass(frozen=True, kw_only=True)
class WaitingSettings(ClientSettings):
    wait: float = setting(0, "seconds to keep trying while the fleet is starting or busy", seconds)


class CallFailed(Fatal):
    """`status` is None if no gateway answered."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def as_workers_see(source: str) -> str:
    """They would look for a relative path in their own working folder.

    A path that doesn't exist here may be a hub id, and is sent as it is.
    """
    return str(Path(source).absolute()) if Path(source).exists() else source


def post_with_progress(
    settings: ClientSettings, path: str, body: object, after_ctrl_c: str
) -> dict[str, Any]:
    """Until the reply comes, print how far each worker has come with the weights."""
    shown: list[str] = []
    try:
        call = start_thread(lambda: call_gateway(settings, "POST", path, body))
        while not wait([call], timeout=_PROGRESS_SECONDS).done:
            with contextlib.suppress(CallFailed):  # the call's own end is what counts
                lines = progress_lines(get_status(settings))
                for line in lines:
                    if line not in shown:
                        print(line, flush=True)
                shown = lines or shown
    except KeyboardInterrupt:
        raise Fatal(after_ctrl_c) from None
    return call.result()


def post_when_possible(
    settings: WaitingSettings, path: str, body: object, after_ctrl_c: str
) -> dict[str, Any]:
    """For a call that is safe to repeat, such as a rollout of the live weights."""
    causes: set[str] = set()

    def say_why(attempt: tenacity.RetryCallState) -> None:
        assert attempt.outcome
        cause = str(attempt.outcome.exception())
        if cause not in causes:
            causes.add(cause)
            print(f"waiting: {cause}", flush=True)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_delay(settings.wait),
        wait=tenacity.wait_fixed(1),
        before_sleep=say_why,
        reraise=True,
    )
    return retrying(post_with_progress, settings, path, body, after_ctrl_c)


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, CallFailed):
        return False
    return error.status in _PASSING_STATUSES or error.code in _PASSING_CODES


def get_status(settings: ClientSettings) -> dict[str, Any]:
    return call_gateway(settings, "GET", "/status")


def _who() -> str:
    """For the fleet's record of a pause or an update."""
    user = os.environ.get("USER") or os.getuid()
    return quote(f"tidegate command of {user}@{socket.gethostname()}", safe=" @")


def _address(settings: ClientSettings) -> str:
    address = settings.url.rstrip("/").removesuffix("/v1")
    if not settings.fleet or address.endswith(f"/fleets/{settings.fleet}"):
        return address
    if named := re.search(r"[^/]/fleets/([^/]+)$", address):
        raise Fatal(f"--url names the fleet {named[1]!r}, and --fleet names {settings.fleet!r}")
    return f"{address}/fleets/{settings.fleet}"


def call_gateway(
    settings: ClientSettings, method: str, path: str, body: object = None
) -> dict[str, Any]:
    address = _address(settings)
    base_url = address if "://" in address else f"http://{address}"
    # A URL can hold a password, which must not appear in an error.
    _, _, shown_address = address.rpartition("@")
    # A pause or an update may wait on the fleet for minutes, so a POST's reply has no time limit.
    read_timeout = None if method == "POST" else 10
    try:
        response = httpx.request(
            method,
            base_url + path,
            json=body,
            headers=bearer(settings.admin_key) | {"X-Tidegate-Client": _who()},
            timeout=httpx.Timeout(10, read=read_timeout),
            trust_env=False,
        )
        content: dict[str, Any] = response.json()
        if response.is_error:
            refusal = content["error"]
            status = response.status_code
            code = refusal.get("code")
            advice = "; choose one with --fleet" if code == "fleet_required" else ""
            raise CallFailed(f"{refusal['message']} ({status}){advice}", status, code)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise CallFailed(f"can't reach a gateway at {shown_address}: {error}; see --url") from error
    except (ValueError, KeyError, TypeError) as error:
        raise CallFailed(f"{shown_address} did not answer as a gateway does; see --url") from error
    return content
