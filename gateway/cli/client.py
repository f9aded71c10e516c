"""The commands that talk to a gateway: status, pause, resume and update."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import orjson
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from gateway.cli.tables import progress_lines, status_table
from tidegate.runtime.keys import bearer
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import key, setting, switch
from tidegate.runtime.threads import start_thread

_REDRAW_SECONDS = 0.5
_REPRINT_SECONDS = 1.0
_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    url: str = setting("http://127.0.0.1:8000", "a gateway's address")
    admin_key: str | None = setting(None, "the gateway's admin key", key)


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    watch: bool = setting(False, "keep it up to date until Ctrl-C", switch)
    json: bool = setting(False, "print /status as JSON", switch)


@dataclass(frozen=True, kw_only=True)
class PauseSettings(ClientSettings):
    mode: str = setting(
        "abort", "whether requests end, finish first or freeze", choices=("abort", "wait", "keep")
    )
    clear_cache: str = setting("true", "whether to drop all KV", choices=("true", "false"))


@dataclass(frozen=True, kw_only=True)
class UpdateSettings(ClientSettings):
    version: str | None = setting(None, "label for the new weights (default: a fresh one)")
    cancel: bool = setting(False, "roll back the open update", switch)


def status(settings: StatusSettings) -> None:
    if settings.json:
        _print_status_json(settings)
        return
    console = Console()
    if not console.is_terminal:
        # rich would assume 80 columns, and fold the rows that a script wants to read whole.
        console.width = 200
    if settings.watch:
        _watch_status(settings, console)
    else:
        console.print(status_table(_get_status(settings)))


def _print_status_json(settings: StatusSettings) -> None:
    if not settings.watch:
        indented = orjson.dumps(_get_status(settings), option=orjson.OPT_INDENT_2)
        print(indented.decode(), flush=True)
        return
    while True:
        print(orjson.dumps(_get_status(settings)).decode(), flush=True)
        time.sleep(_REPRINT_SECONDS)


def _watch_status(settings: StatusSettings, console: Console) -> None:
    def table_or_error() -> RenderableType:
        try:
            return status_table(_get_status(settings))
        except Fatal as error:
            return Text(str(error))

    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(table_or_error(), refresh=True)
                time.sleep(_REDRAW_SECONDS)
    else:
        while True:
            console.print(table_or_error())
            time.sleep(_REPRINT_SECONDS)


def pause(settings: PauseSettings) -> None:
    query = f"mode={settings.mode}&clear_cache={settings.clear_cache}"
    reply = _call(settings, "POST", f"/pause?{query}")
    print(reply["status"])


def resume(settings: ClientSettings) -> None:
    reply = _call(settings, "POST", "/resume")
    print(reply["status"])


def update(path: str | None, settings: UpdateSettings) -> None:
    if settings.cancel == bool(path):
        raise Fatal("give either PATH or --cancel")
    if path:
        _update_from(path, settings)
    else:
        _cancel_update(settings)


def _cancel_update(settings: ClientSettings) -> None:
    # The call's reply is the same whatever it did, so the status has to tell.
    before = _get_status(settings)
    _call(settings, "POST", "/cancel_weight_update")
    outcome = _get_status(settings)["last_update"]
    if outcome == before["last_update"]:
        print("no update was open, so nothing was cancelled")
    elif outcome["result"] == "cancelled":
        print(f"cancelled update {outcome['update']}")
    else:
        print(f"update {outcome['update']} ended before it was cancelled: {outcome['result']}")


def _update_from(path: str, settings: UpdateSettings) -> None:
    # The workers would look for a relative path in their own working folder. A path that doesn't
    # exist here may be a hub id, and is sent as it is.
    if Path(path).exists():
        path = str(Path(path).absolute())
    body = {"model_path": path, "weight_version": settings.version}
    call = start_thread(lambda: _call(settings, "POST", "/update_weights_from_disk", body))
    try:
        _print_progress_until_done(call, settings)
    except KeyboardInterrupt:
        raise Fatal(
            "the update goes on without this command; `tidegate update --cancel` rolls it back"
        ) from None
    version = call.result()["weight_version"]
    for worker in _get_status(settings)["workers"]:
        print(f"{worker['id']}: {worker['state']} {worker['weight_version']}")
    print(f"committed as {version}")


def _print_progress_until_done(call: Future[Any], settings: ClientSettings) -> None:
    shown: list[str] = []
    while True:
        wait([call], timeout=_PROGRESS_SECONDS)
        if call.done():
            return
        lines = progress_lines(_get_status(settings))
        for line in lines:
            if line not in shown:
                print(line, flush=True)
        if lines:
            shown = lines


def _get_status(settings: ClientSettings) -> dict[str, Any]:
    return _call(settings, "GET", "/status")


def _call(settings: ClientSettings, method: str, path: str, body: object = None) -> dict[str, Any]:
    address = settings.url.rstrip("/").removesuffix("/v1")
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
            headers=bearer(settings.admin_key),
            timeout=httpx.Timeout(10, read=read_timeout),
            trust_env=False,
        )
        content: dict[str, Any] = response.json()
        if response.is_error:
            raise Fatal(f"{content['error']['message']} ({response.status_code})")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Fatal(f"can't reach a gateway at {shown_address}: {error}; see --url") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Fatal(f"{shown_address} did not answer as a gateway does; see --url") from error
    return content
