"""The commands that talk to a gateway."""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Any

import orjson
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from gateway.cli.calls import (
    CallFailed,
    ClientSettings,
    WaitingSettings,
    as_workers_see,
    call_gateway,
    get_status,
    post_when_possible,
    post_with_progress,
)
from gateway.cli.display import history_table, status_table, table_console
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import setting, switch

_REDRAW_SECONDS = 0.5
_REPRINT_SECONDS = 1.0
_AFTER_CTRL_C = "it goes on without this command; `tidegate rollout --cancel` stops it"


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


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(WaitingSettings):
    version: str | None = setting(None, "label for the new weights (default: a fresh one)")
    # Not `revision`, whose variable is that of the workers' first model.
    source_revision: str | None = setting(None, "branch, tag or commit of a SOURCE on the hub")
    boot: bool = setting(False, "roll out the weights that the workers started with", switch)
    prepare_only: bool = setting(False, "leave the commit to a later rollout of SOURCE", switch)
    cancel: bool = setting(False, "drop what is prepared, or being prepared", switch)


@dataclass(frozen=True, kw_only=True)
class HistorySettings(ClientSettings):
    json: bool = setting(False, "print it as JSON", switch)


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
        _print_json(get_status(settings))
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
    advice = "the update goes on without this command; `tidegate update --cancel` rolls it back"
    reply = post_with_progress(settings, "/update_weights_from_disk", body, advice)
    _print_worker_versions(settings)
    _print_commit(reply, "committed as")


def rollout(source: str | None, settings: RolloutSettings) -> None:
    if [bool(source), settings.boot, settings.cancel].count(True) != 1:
        raise Fatal("give one of SOURCE, --boot and --cancel")
    if settings.prepare_only and not source:
        raise Fatal("--prepare-only needs a SOURCE")
    if settings.cancel:
        cancelled = call_gateway(settings, "POST", "/cancel_prepare_weights")["cancelled"]
        print("cancelled the preparation" if cancelled else "nothing was being prepared")
        return

    body: dict[str, object] = {"revision": settings.source_revision}
    body |= {"model_path": as_workers_see(source)} if source else {"boot": True}
    if settings.prepare_only:
        revision = post_when_possible(settings, "/prepare_weights", body, _AFTER_CTRL_C)["revision"]
        print(f"prepared at commit {revision}" if revision else "prepared")
        return
    body["weight_version"] = settings.version
    reply = post_when_possible(settings, "/roll_out_weights", body, _AFTER_CTRL_C)
    _print_result(settings, reply, "committed as")


def rollback(settings: ClientSettings) -> None:
    reply = post_with_progress(settings, "/roll_back_weights", None, _AFTER_CTRL_C)
    _print_result(settings, reply, "rolled back to")


def save(folder: str, settings: ClientSettings) -> None:
    body = {"path": os.path.abspath(os.path.expanduser(folder))}
    reply = call_gateway(settings, "POST", "/save_weights", body)
    print(f"{reply['worker']} saved {reply['weight_version']} to {reply['path']}")


def history(settings: HistorySettings) -> None:
    updates = call_gateway(settings, "GET", "/weight_history")["updates"]
    if settings.json:
        _print_json(updates)
    elif updates:
        table_console().print(history_table(updates))
    else:
        print("no update is on record")


def _print_result(settings: ClientSettings, reply: dict[str, Any], verb: str) -> None:
    _print_worker_versions(settings)
    if reply["changed"]:
        _print_commit(reply, verb)
    else:
        print(f"the fleet has these weights already, as {reply['weight_version']}")


def _print_commit(reply: dict[str, Any], verb: str) -> None:
    print(f"{verb} {reply['weight_version']}")
    if "adapters" in reply.get("kept", ()):
        print("the adapters stay, and now apply to these weights")


def _print_worker_versions(settings: ClientSettings) -> None:
    # The change has been made. This call may reach a gateway that is being replaced.
    with contextlib.suppress(CallFailed):
        for worker in get_status(settings).get("workers", ()):
            print(f"{worker['id']}: {worker['state']} {worker['weight_version']}")


def _print_json(content: object) -> None:
    print(orjson.dumps(content, option=orjson.OPT_INDENT_2).decode(), flush=True)
