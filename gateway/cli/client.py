"""The commands that talk to a gateway: status, pause, resume, drain and update."""

import time
from dataclasses import dataclass

import orjson
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from gateway.cli.calls import (
    ClientSettings,
    as_workers_see,
    call_gateway,
    get_status,
    post_with_progress,
    print_worker_versions,
)
from gateway.cli.tables import status_table, table_console
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import setting, switch

_REDRAW_SECONDS = 0.5
_REPRINT_SECONDS = 1.0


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


@dataclass(frozen=True, kw_only=True)
class DrainSettings(ClientSettings):
    undo: bool = setting(False, "put the worker back into routing", switch)


def status(settings: StatusSettings) -> None:
    if settings.json:
        _print_status_json(settings)
        return
    console = table_console()
    if settings.watch:
        _watch_status(settings, console)
    else:
        console.print(status_table(get_status(settings)))


def _print_status_json(settings: StatusSettings) -> None:
    if not settings.watch:
        indented = orjson.dumps(get_status(settings), option=orjson.OPT_INDENT_2)
        print(indented.decode(), flush=True)
        return
    while True:
        print(orjson.dumps(get_status(settings)).decode(), flush=True)
        time.sleep(_REPRINT_SECONDS)


def _watch_status(settings: StatusSettings, console: Console) -> None:
    def table_or_error() -> RenderableType:
        try:
            return status_table(get_status(settings))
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
    reply = call_gateway(settings, "POST", f"/pause?{query}")
    print(reply["status"])


def resume(settings: ClientSettings) -> None:
    reply = call_gateway(settings, "POST", "/resume")
    print(reply["status"])


def drain(worker: str, settings: DrainSettings) -> None:
    call_gateway(settings, "POST", "/drain_worker", {"worker": worker, "undo": settings.undo})
    if settings.undo:
        print(f"{worker} is in routing")
    else:
        print(f"{worker} is out of routing, and finishes what it has started")


def update(path: str | None, settings: UpdateSettings) -> None:
    if settings.cancel == bool(path):
        raise Fatal("give either PATH or --cancel")
    if path:
        _update_from(path, settings)
    else:
        _cancel_update(settings)


def _cancel_update(settings: ClientSettings) -> None:
    # The call's reply is the same whatever it did, so the status has to tell.
    before = get_status(settings)
    call_gateway(settings, "POST", "/cancel_weight_update")
    outcome = get_status(settings)["last_update"]
    if outcome == before["last_update"]:
        print("no update was open, so nothing was cancelled")
    elif outcome["result"] == "cancelled":
        print(f"cancelled update {outcome['update']}")
    else:
        print(f"update {outcome['update']} ended before it was cancelled: {outcome['result']}")


def _update_from(path: str, settings: UpdateSettings) -> None:
    body = {
        "model_path": as_workers_see(path),
        "weight_version": settings.version,
        "reuse_version": False,
    }
    try:
        reply = post_with_progress(settings, "/update_weights_from_disk", body)
    except KeyboardInterrupt:
        raise Fatal(
            "the update goes on without this command; `tidegate update --cancel` rolls it back"
        ) from None
    print_worker_versions(settings)
    print(f"committed as {reply['weight_version']}")
