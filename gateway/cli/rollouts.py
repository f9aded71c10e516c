"""The commands that change weights under traffic: rollout, rollback, save and history."""

import os
from dataclasses import dataclass
from typing import Any

import orjson
import tenacity

from gateway.cli.calls import (
    CallFailed,
    ClientSettings,
    as_workers_see,
    call_gateway,
    post_with_progress,
    print_worker_versions,
)
from gateway.cli.tables import history_table, table_console
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import seconds, setting, switch

# No gateway answers, or one that is starting or of an older release does.
_PASSING_STATUSES = (None, 404, 502, 503)
_PASSING_CODES = ("updating", "sleeping", "older_release")


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(ClientSettings):
    version: str | None = setting(None, "label for the new weights (default: a fresh one)")
    # Not `revision`, whose variable is that of the workers' first model.
    source_revision: str | None = setting(None, "branch, tag or commit of a SOURCE on the hub")
    boot: bool = setting(False, "roll out the weights that the workers started with", switch)
    prepare_only: bool = setting(False, "leave the commit to a later rollout of SOURCE", switch)
    cancel: bool = setting(False, "drop what is prepared, or being prepared", switch)
    wait: float = setting(0, "seconds to keep trying while the fleet is starting or busy", seconds)


@dataclass(frozen=True, kw_only=True)
class HistorySettings(ClientSettings):
    json: bool = setting(False, "print it as JSON", switch)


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
        revision = _post_when_possible(settings, "/prepare_weights", body)["revision"]
        print(f"prepared at commit {revision}" if revision else "prepared")
        return
    body["weight_version"] = settings.version
    reply = _post_when_possible(settings, "/roll_out_weights", body)
    _print_result(settings, reply, "committed as")


def rollback(settings: ClientSettings) -> None:
    _print_result(settings, _post(settings, "/roll_back_weights"), "rolled back to")


def save(folder: str, settings: ClientSettings) -> None:
    body = {"path": os.path.abspath(os.path.expanduser(folder))}
    reply = call_gateway(settings, "POST", "/save_weights", body)
    print(f"{reply['worker']} saved {reply['weight_version']} to {reply['path']}")


def history(settings: HistorySettings) -> None:
    updates = call_gateway(settings, "GET", "/weight_history")["updates"]
    if settings.json:
        print(orjson.dumps(updates, option=orjson.OPT_INDENT_2).decode())
    elif updates:
        table_console().print(history_table(updates))
    else:
        print("no update is on record")


def _post_when_possible(settings: RolloutSettings, path: str, body: object) -> dict[str, Any]:
    """Repeating a rollout is safe, since one of the live weights changes nothing."""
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
    return retrying(_post, settings, path, body)


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, CallFailed):
        return False
    return error.status in _PASSING_STATUSES or error.code in _PASSING_CODES


def _post(settings: ClientSettings, path: str, body: object = None) -> dict[str, Any]:
    try:
        return post_with_progress(settings, path, body)
    except KeyboardInterrupt:
        message = "it goes on without this command; `tidegate rollout --cancel` stops it"
        raise Fatal(message) from None


def _print_result(settings: ClientSettings, reply: dict[str, Any], verb: str) -> None:
    print_worker_versions(settings)
    if reply["changed"]:
        print(f"{verb} {reply['weight_version']}")
    else:
        print(f"the fleet has these weights already, as {reply['weight_version']}")
