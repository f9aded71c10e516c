"""The commands that talk to a gateway: status, pause, resume and update."""

import threading
import time
from concurrent.futures import Future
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
from tidegate.runtime.settings import setting, switch

_REFRESH_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    url: str = setting("http://127.0.0.1:8000", "a gateway's address")
    admin_key: str | None = setting(None, "the gateway's admin key")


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
    def render() -> RenderableType:
        try:
            return status_table(_call(settings, "GET", "/status"))
        except Fatal as error:
            return Text(str(error))

    console = Console()
    if not console.is_terminal:
        console.width = 200
    if settings.watch and console.is_terminal and not settings.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(render(), refresh=True)
                time.sleep(_REFRESH_SECONDS)
    while True:
        if settings.json:
            layout = None if settings.watch else orjson.OPT_INDENT_2
            print(
                orjson.dumps(_call(settings, "GET", "/status"), option=layout).decode(), flush=True
            )
        else:
            console.print(
                render() if settings.watch else status_table(_call(settings, "GET", "/status"))
            )
        if not settings.watch:
            return
        time.sleep(2 * _REFRESH_SECONDS)


def pause(settings: PauseSettings) -> None:
    print(
        _call(settings, "POST", f"/pause?mode={settings.mode}&clear_cache={settings.clear_cache}")[
            "status"
        ]
    )


def resume(settings: ClientSettings) -> None:
    print(_call(settings, "POST", "/resume")["status"])


def update(path: str | None, settings: UpdateSettings) -> None:
    if settings.cancel == bool(path):
        raise Fatal("give either PATH or --cancel")
    if not path:
        print(_call(settings, "POST", "/cancel_weight_update")["message"])
        return
    # The workers have a working folder of their own.
    body = {
        "model_path": str(Path(path).absolute()) if Path(path).exists() else path,
        "weight_version": settings.version,
    }
    reply: Future[dict[str, Any]] = Future()

    def post() -> None:
        try:
            reply.set_result(_call(settings, "POST", "/update_weights_from_disk", body))
        except Fatal as error:
            reply.set_exception(error)

    poster = threading.Thread(target=post, daemon=True)
    poster.start()
    shown: list[str] = []
    try:
        while poster.is_alive():
            poster.join(_REFRESH_SECONDS / 2)
            if poster.is_alive() and (lines := progress_lines(_call(settings, "GET", "/status"))):
                print(
                    *(f"{line}\n" for line in lines if line not in shown),
                    sep="",
                    end="",
                    flush=True,
                )
                shown = lines
    except KeyboardInterrupt:
        raise Fatal(
            "the update goes on without this command; `tidegate update --cancel` rolls it back"
        ) from None
    version = reply.result()["weight_version"]
    for worker in _call(settings, "GET", "/status")["workers"]:
        print(f"{worker['id']}: {worker['state']} {worker['weight_version']}")
    print(f"committed as {version}")


def _call(settings: ClientSettings, method: str, path: str, body: object = None) -> dict[str, Any]:
    base = settings.url.rstrip("/").removesuffix("/v1")
    try:
        response = httpx.request(
            method,
            (base if "://" in base else f"http://{base}") + path,
            json=body,
            headers=bearer(settings.admin_key),
            # A pause or an update takes as long as it takes.
            timeout=httpx.Timeout(10, read=None if method == "POST" else 10),
            trust_env=False,
        )
        content: dict[str, Any] = response.json()
        if response.is_error:
            raise Fatal(f"{content['error']['message']} ({response.status_code})")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Fatal(
            f"can't reach a gateway at {base.rpartition('@')[2]}: {error}; see --url"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise Fatal(
            f"{base.rpartition('@')[2]} did not answer as a gateway does; see --url"
        ) from error
    return content
