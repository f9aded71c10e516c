"""Sleep and wake, as vLLM and SGLang spell them."""

from collections.abc import Collection
from typing import Literal, get_args

from gateway.api.control.calls import Call, Json, RouteTable
from gateway.api.control.fields import ControlBody, harmless
from gateway.api.control.service import Woken
from gateway.api.control.vllm_bodies import pause_mode
from gateway.api.endpoint import query_parameter
from gateway.api.validation.bodies import bad, validate
from readiness.records import PauseMode

VllmTag = Literal["weights", "kv_cache", "scheduling"]
SglangTag = Literal["weights", "kv_cache", "cuda_graph"]

_LEVELS = (0, 1, 2)
_CONNECTOR = harmless("reset_connector")  # there is no cache outside the workers
_SLEEP_PARAMETERS = [
    query_parameter("level", enum=_LEVELS, default=1),
    query_parameter("mode", enum=get_args(PauseMode), default="abort"),
    *_CONNECTOR,
]
_TAGS = query_parameter("tags", type="array", items={"enum": get_args(VllmTag)})

routes = RouteTable()


class WakeRequest(ControlBody):
    tags: list[VllmTag] | None = None


class MemoryOccupationRequest(ControlBody):
    tags: list[SglangTag] | None = None


@routes.add("POST", "/sleep", parameters=_SLEEP_PARAMETERS)
async def sleep(call: Call) -> Json:
    given = call.parameters()
    level = _level(given)
    mode = pause_mode(given)
    if level:
        await call.control.sleep(mode, call.sender, kv_cache=True, level=level)
    else:
        await call.control.pause(mode, call.sender, clear_cache=True)
    return {"status": "sleeping", "level": level}


@routes.add("POST", "/release_kv_cache_memory", parameters=_CONNECTOR)
async def release_kv_cache(call: Call) -> Json:
    await call.control.sleep(None, call.sender, kv_cache=True, level=0)
    return {"status": "kv_cache_released"}


@routes.add("POST", "/wake_up", body=WakeRequest, parameters=[_TAGS])
async def wake_up(call: Call) -> Json:
    tags = call.body(WakeRequest).tags or None
    if listed := call.request.query_params.getlist("tags"):
        in_query = validate(WakeRequest, {"tags": listed}).tags
        if tags not in (None, in_query):
            raise bad("tags", "differs between the query and the body")
        tags = in_query
    woken = await call.control.wake_up(
        kv_cache=_covers(tags, "kv_cache"), weights=_covers(tags, "weights"), resumes=True
    )
    status = "awake" if woken.fully else "sleeping"
    return {"status": status, "tags": tags, **_warning(woken)}


@routes.add("GET", "/is_sleeping")
async def is_sleeping(call: Call) -> Json:
    """As in vLLM, a pause is a sleep of level 0."""
    intent = await call.control.intent()
    return {"is_sleeping": bool(intent.pause)}


@routes.add("POST", "/release_memory_occupation", body=MemoryOccupationRequest)
async def release(call: Call) -> Json:
    tags = call.body(MemoryOccupationRequest).tags
    kv_cache = _covers(tags, "kv_cache")
    weights = _covers(tags, "weights")
    if not kv_cache and not weights:
        raise bad("tags", "cuda_graph is released only together with kv_cache or weights")
    await call.control.sleep(None, call.sender, kv_cache=kv_cache, level=2 if weights else 0)
    return {"success": True}


@routes.add("POST", "/resume_memory_occupation", body=MemoryOccupationRequest)
async def resume(call: Call) -> Json:
    tags = call.body(MemoryOccupationRequest).tags
    woken = await call.control.wake_up(
        kv_cache=_covers(tags, "kv_cache"), weights=_covers(tags, "weights"), resumes=False
    )
    return {"success": True, **_warning(woken)}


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
