"""The routes that load and unload adapters, as vLLM, SGLang, prime-rl and SkyRL spell them."""

from collections.abc import Collection
from typing import Any, Literal

from starlette.responses import PlainTextResponse, Response

from gateway.api.control import adapter_loads
from gateway.api.control.calls import Call, Json, RouteTable, with_success
from gateway.api.control.fields import ControlBody, Label, Location
from gateway.api.validation.bodies import bad
from readiness.changes import adapters
from readiness.records import AdapterId, AdapterLoad, Intent, Report
from readiness.refusals import Impossible, UnknownAdapter

routes = RouteTable()


class LoadRequest(ControlBody):
    lora_name: Label
    lora_path: Location
    weight_version: Label | None = None  # ours


class VllmLoadRequest(LoadRequest):
    harmless = ("is_3d_lora_weight",)  # the tensors' own names and shapes are checked

    load_inplace: bool = False


class SglangLoadRequest(LoadRequest):
    harmless = ("pinned", "lora_id")  # no adapter is ever evicted

    load_inplace: bool = True


class SkyrlLoadRequest(LoadRequest):
    in_memory: Literal[False] | None = None
    load_inplace: bool = True


class UnloadRequest(ControlBody):
    harmless = ("lora_int_id", "lora_id")

    lora_name: Label


@routes.add("POST", "/v1/load_lora_adapter", body=VllmLoadRequest)
async def load_as_vllm(call: Call) -> Response:
    adapter = await _load(call, call.body(VllmLoadRequest))
    return PlainTextResponse(
        f"Success: the adapter {adapter.name!r} is loaded as version {adapter.version!r}.\n"
    )


@routes.add("POST", "/v1/unload_lora_adapter", body=UnloadRequest)
async def unload_as_vllm(call: Call) -> Response:
    name = call.body(UnloadRequest).lora_name
    await adapter_loads.unload(call.control, name, call.sender)
    return PlainTextResponse(f"Success: the adapter {name!r} is unloaded.\n")


@routes.add("POST", "/load_lora_adapter", body=SglangLoadRequest)
@with_success
async def load_as_sglang(call: Call) -> Json:
    """prime-rl has the same path and body, and means to replace a name that is in use."""
    adapter = await _load(call, call.body(SglangLoadRequest))
    return _load_reply(adapter) | _sglang_reply(call)


@routes.add("POST", "/unload_lora_adapter", body=UnloadRequest)
@with_success
async def unload_as_sglang(call: Call) -> Json:
    name = call.body(UnloadRequest).lora_name
    try:
        await adapter_loads.unload(call.control, name, call.sender)
    except UnknownAdapter as error:
        raise Impossible(error.message, error.code) from None
    return _sglang_reply(call)


@routes.add("POST", "/skyrl/v1/load_lora_adapter", body=SkyrlLoadRequest)
async def load_as_skyrl(call: Call) -> Json:
    adapter = await _load(call, call.body(SkyrlLoadRequest))
    return _load_reply(adapter) | {"lora_int_id": adapter.generation}


async def load_adapter(
    call: Call,
    name: str,
    *,
    source: str | None = None,
    upload: str | None = None,
    version: str | None = None,
    may_replace: bool = True,
) -> AdapterId:
    """Returns once every member serves it. Give a `source`, or else an `upload`."""
    if name in (call.settings.served_model_name or ()):
        raise bad("lora_name", f"{name!r} is a name of the base model", "bad_adapter_name")
    if others := await call.other_fleets_with(name):
        problem = f"{name!r} is a name in the fleet {others[0]!r}, which this gateway follows too"
        raise bad("lora_name", problem, "bad_adapter_name")
    load = AdapterLoad(
        name=name, source=source, upload=upload, version=version, sent_by=call.sender
    )
    return await adapter_loads.load(call.control, load, may_replace)


async def _load(
    call: Call, body: VllmLoadRequest | SglangLoadRequest | SkyrlLoadRequest
) -> AdapterId:
    return await load_adapter(
        call,
        body.lora_name,
        source=body.lora_path,
        version=body.weight_version,
        may_replace=body.load_inplace,
    )


def _load_reply(adapter: AdapterId) -> Json:
    return {"status": "ok", "lora_name": adapter.name, "weight_version": adapter.version}


def _sglang_reply(call: Call) -> Json:
    loaded = {adapter.name: adapter.source for adapter in call.control.view.intent.adapters}
    return {"error_message": "", "loaded_adapters": loaded}


# For /server_info and /status


def lora_config(members: Collection[Report]) -> Json | None:
    """As vLLM's. None unless a load could succeed."""
    able = [member.adapters for member in members if member.adapters]
    if not able or len(able) < len(members):
        return None
    return {
        "max_lora_rank": min(each.max_rank for each in able),
        "max_loras": min(each.max_loras for each in able),
        "max_cpu_loras": adapters.MOST_ADAPTERS,
    }


def describe_adapters(intent: Intent, members: Collection[Report]) -> dict[str, Any]:
    return {
        "adapters": [_describe_adapter(adapter, members) for adapter in intent.adapters],
        "adapter_loads": [_describe_load(load, members) for load in intent.adapter_loads],
    }


def _describe_adapter(adapter: AdapterId, members: Collection[Report]) -> Json:
    return {
        "name": adapter.name,
        "weight_version": adapter.version,
        "source": adapter.source,
        "revision": adapter.revision,
        "loaded_at": adapter.generation / 1000,
        "workers": sum(member.holds(adapter) for member in members),
        "error": adapters.why_lost(adapter, members),
    }


def _describe_load(load: AdapterLoad, members: Collection[Report]) -> Json:
    attempts = [member.attempt_at(load.id) for member in members]
    return {
        "name": load.name,
        "source": load.source,
        "sent_by": load.sent_by or None,
        "workers_prepared": sum(not attempt.error for attempt in attempts if attempt),
    }
