"""Pausing, resuming and aborting. A handler records what is wanted, then only waits for the reports."""

from collections.abc import Callable
from importlib.metadata import version
from typing import TypeVar, cast, get_args

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api import schemas
from gateway.api.parsing import bad, load_json, validate
from gateway.api.state import Gateway
from readiness import changes, rules
from readiness.changes import Snapshot
from readiness.records import Intent, PauseMode
from readiness.view import FleetView
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.settings import switch

M = TypeVar("M", bound=BaseModel)

# The release of vLLM whose API we follow. Trainers branch on it.
VLLM_VERSION = "0.35.0"


def read_body(request: Request, gateway: Gateway, model: type[M]) -> M:
    body = request.state.body
    empty = body.strip() in (b"", b"null")
    return validate(model, {} if empty else load_json(body, gateway.settings.max_json_depth))


async def apply(view: FleetView, change: Callable[[Snapshot], Intent]) -> Intent:
    """Record a change, and wait until every member has applied it."""
    intent = await view.record(change)
    await view.until(lambda fleet: rules.applied(fleet.reports.values(), intent.epoch))
    return intent


async def current_intent(view: FleetView) -> Intent:
    if view.redis_up:
        await view.refresh()
    if not view.intent.epoch and not view.trusted:
        raise ApiError(503, "the gateway is starting")
    return view.intent


def control_routes(gateway: Gateway) -> list[Route]:
    view = gateway.view

    async def await_pause_state(wanted: Intent) -> None:
        def reached(fleet: Snapshot) -> bool:
            if fleet.intent.pause != wanted.pause:
                raise ApiError(409, "a later pause or resume took this one's place")
            members = fleet.reports.values()
            return (
                rules.paused(fleet.intent, members)
                if wanted.pause
                else rules.applied(members, wanted.epoch)
            )

        await view.until(reached)

    async def pause(request: Request) -> Response:
        # vLLM reads the query only. A mode in the body would then quietly abort what it meant to keep.
        given = read_body(request, gateway, schemas.Body).model_dump() | dict(request.query_params)
        mode = given.get("mode") or (
            "wait" if _flag(given, "wait_for_inflight_requests", False) else "abort"
        )
        if mode not in get_args(PauseMode):
            raise bad("mode", "expected abort, wait or keep")
        clear_cache = _flag(given, "clear_cache", True)
        await await_pause_state(
            await view.record(
                lambda fleet: changes.pause(fleet, cast(PauseMode, mode), clear_cache)
            )
        )
        return json_response({"status": "paused"})

    async def resume(request: Request) -> Response:
        await await_pause_state(await view.record(changes.resume))
        return json_response({"status": "resumed"})

    async def is_paused(request: Request) -> Response:
        return json_response({"is_paused": bool((await current_intent(view)).pause)})

    async def abort_requests(request: Request) -> Response:
        ids = (
            []
            if request.state.body.strip() == b"[]"
            else read_body(request, gateway, schemas.AbortRequest).request_ids or []
        )
        return json_response(
            {"status": "aborted", "aborted": await gateway.aborts.abort_everywhere(ids)}
        )

    async def reset_prefix_cache(request: Request) -> Response:
        await apply(view, changes.reset_prefix_cache)
        return json_response({"success": True})

    async def versions(request: Request) -> Response:
        return json_response({"version": VLLM_VERSION, "tidegate_version": version("tidegate")})

    return [
        Route("/pause", pause, methods=["POST"]),
        Route("/resume", resume, methods=["POST"]),
        Route("/is_paused", is_paused),
        Route("/abort_requests", abort_requests, methods=["POST"]),
        Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]),
        Route("/version", versions),
    ]


def _flag(given: dict[str, object], name: str, default: bool) -> bool:
    try:
        return default if given.get(name) is None else switch(str(given[name])[:40])
    except ValueError as error:
        raise bad(name, str(error)) from None
