"""Sleep and wake, as vLLM and SGLang spell them."""

from collections.abc import Collection
from typing import Annotated, Literal, get_args

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.bodies import ControlBody, read_body
from gateway.api.control.fields import harmless, read_parameters
from gateway.api.control.senders import sender_of
from gateway.api.control.service import ControlService, Woken
from gateway.api.control.vllm_bodies import pause_mode
from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.validation.bodies import FailFast, bad, validate
from gateway.settings import GatewaySettings
from readiness.records import PauseMode
from tidegate.runtime.errors import json_response

VllmTag = Literal["weights", "kv_cache", "scheduling"]
SglangTag = Literal["weights", "kv_cache", "cuda_graph"]

_LEVELS = (0, 1, 2)


class WakeRequest(ControlBody):
    tags: Annotated[list[VllmTag], FailFast] | None = None


class MemoryOccupationRequest(ControlBody):
    tags: Annotated[list[SglangTag], FailFast] | None = None


def sleep_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    return [*_vllm_routes(control, settings), *_sglang_routes(control, settings)]


def _vllm_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def sleep(request: Request) -> Response:
        given = read_parameters(request, settings)
        level = _level(given)
        mode = pause_mode(given)
        if level:
            await control.sleep(mode, sender_of(request), kv_cache=True, level=level)
        else:
            await control.pause(mode, sender_of(request), clear_cache=True)
        return json_response({"status": "sleeping", "level": level})

    async def release_kv_cache(request: Request) -> Response:
        await control.sleep(None, sender_of(request), kv_cache=True, level=0)
        return json_response({"status": "kv_cache_released"})

    async def wake_up(request: Request) -> Response:
        tags = read_body(request, WakeRequest, settings).tags or None
        if "tags" in request.query_params:
            in_query = validate(WakeRequest, {"tags": request.query_params.getlist("tags")}).tags
            if tags not in (None, in_query):
                raise bad("tags", "differs between the query and the body")
            tags = in_query
        woken = await control.wake_up(
            kv_cache=_covers(tags, "kv_cache"), weights=_covers(tags, "weights"), resumes=True
        )
        status = "awake" if woken.fully else "sleeping"
        return json_response({"status": status, "tags": tags, **_warning(woken)})

    async def is_sleeping(request: Request) -> Response:
        """As in vLLM, a pause is a sleep of level 0."""
        intent = await control.intent()
        return json_response({"is_sleeping": bool(intent.pause)})

    connector = harmless("reset_connector")  # there is no cache outside the workers
    sleep_parameters = [
        query_parameter("level", enum=_LEVELS, default=1),
        query_parameter("mode", enum=get_args(PauseMode), default="abort"),
        *connector,
    ]
    tags_parameter = query_parameter("tags", type="array", items={"enum": get_args(VllmTag)})
    return [
        Endpoint("POST", "/sleep", sleep, parameters=sleep_parameters),
        Endpoint("POST", "/release_kv_cache_memory", release_kv_cache, parameters=connector),
        Endpoint("POST", "/wake_up", wake_up, body=WakeRequest, parameters=[tags_parameter]),
        Endpoint("GET", "/is_sleeping", is_sleeping),
    ]


def _sglang_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def release(request: Request) -> Response:
        tags = read_body(request, MemoryOccupationRequest, settings).tags
        kv_cache = _covers(tags, "kv_cache")
        weights = _covers(tags, "weights")
        if not kv_cache and not weights:
            raise bad("tags", "cuda_graph is released only together with kv_cache or weights")
        await control.sleep(None, sender_of(request), kv_cache=kv_cache, level=2 if weights else 0)
        return json_response({"success": True})

    async def resume(request: Request) -> Response:
        tags = read_body(request, MemoryOccupationRequest, settings).tags
        woken = await control.wake_up(
            kv_cache=_covers(tags, "kv_cache"), weights=_covers(tags, "weights"), resumes=False
        )
        return json_response({"success": True, **_warning(woken)})

    return [
        Endpoint("POST", "/release_memory_occupation", release, body=MemoryOccupationRequest),
        Endpoint("POST", "/resume_memory_occupation", resume, body=MemoryOccupationRequest),
    ]


def _level(given: dict[str, object]) -> int:
    level = given.get("level")
    if level is None:
        return 1
    for known in _LEVELS:
        if str(level) in (f"{known}", f"{known}.0"):
            return known
    raise bad("level", "expected 0, 1 or 2")


def _covers(tags: Collection[str] | None, tag: str) -> bool:
    """No tags means all."""
    return not tags or tag in tags


def _warning(woken: Woken) -> dict[str, str]:
    """It is no error, since a trainer may well wake everything before it sends new weights."""
    if not woken.why_stale:
        return {}
    return {"warning": f"no worker can serve until an update: {woken.why_stale}"}
