"""The control routes as SGLang spells them, for slime, miles and AReaL."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from gateway.api.control.bodies import ControlBody, Host, Label, Rank, check_backend, read_body
from gateway.api.control.fields import harmless
from gateway.api.control.replies import Json, commit_reply, with_success
from gateway.api.control.senders import sender_of
from gateway.api.control.service import ControlService
from gateway.api.control.tensor_lists import Names, Shapes, announced_tensors
from gateway.api.endpoint import Endpoint
from gateway.api.validation.bodies import Body, Positive, bad, validate
from gateway.settings import GatewaySettings
from readiness.changes import GroupRequest
from readiness.records import ForeignPart, Part, TransferProtocol
from tidegate.runtime.errors import json_response
from tidegate.transfer import layouts


class PauseRequest(ControlBody):
    harmless = ("control_id",)

    mode: Literal["abort", "retract", "in_place"] = "abort"


class AbortOneRequest(ControlBody):
    harmless = ("abort_message",)

    rid: str | None = None
    abort_all: bool | None = None


class GroupName(ControlBody):
    group_name: Label = "weight_update_group"


class InitGroupRequest(GroupName):
    harmless = ("pp_rank",)  # AReaL's. Each worker holds every stage, so it joins every group.

    master_address: Host
    master_port: Annotated[int, Field(ge=1, le=65535, strict=False)]  # AReaL sends a string
    rank_offset: Rank
    world_size: Positive
    backend: Literal["gloo", "nccl"] = "nccl"


class BeginRequest(ControlBody):
    selector: Literal["all", "target"] = "all"  # there is no draft model


class BucketRequest(GroupName, BeginRequest):
    harmless = ("flush_cache", "torch_empty_cache")  # a commit always empties the prefix cache

    names: Names
    dtypes: Names
    shapes: Shapes
    weight_version: Label | None = None
    abort_all_requests: bool | None = None
    load_format: Literal["flattened_bucket"] | None = None


def sglang_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    return [
        *_pause_routes(control, settings),
        *_update_routes(control, settings),
        *_information_routes(control),
    ]


def _pause_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def pause(request: Request) -> Response:
        mode = read_body(request, PauseRequest, settings).mode
        if mode == "abort":
            await control.abort_and_pause(sender_of(request))
        else:
            await control.pause("keep", sender_of(request), clear_cache=mode == "retract")
        return json_response({"status": "ok", "message": "the fleet is paused"})

    async def resume(request: Request) -> Json:
        try:
            await control.finish_training_step()
        finally:
            state = await control.resume()  # after a rollback, with the old weights
        resumed = state == "resumed"
        message = "the fleet has resumed" if resumed else "the fleet resumes when it is woken"
        return {"status": "ok", "message": message}

    async def abort(request: Request) -> Response:
        body = read_body(request, AbortOneRequest, settings)
        if body.abort_all:
            return json_response({"aborted": await control.abort([])})
        if not body.rid:
            raise bad("rid", "give a request's id, or abort_all")
        return json_response({"aborted": await control.abort([body.rid])})

    async def flush_cache(request: Request) -> Response:
        await control.reset_prefix_cache()
        return PlainTextResponse("The prefix cache is empty.\n")

    return [
        Endpoint("POST", "/pause_generation", pause, body=PauseRequest),
        Endpoint(
            "POST",
            "/continue_generation",
            with_success(resume),
            parameters=harmless("control_id", "torch_empty_cache"),
        ),
        Endpoint("POST", "/abort_request", abort, body=AbortOneRequest),
        Endpoint("GET POST", "/flush_cache", flush_cache, parameters=harmless("timeout")),
    ]


def _update_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def init_group(request: Request) -> Json:
        body = read_body(request, InitGroupRequest, settings)
        check_backend("backend", body.backend, control.broadcast_backend())
        group = GroupRequest(
            master_address=body.master_address.strip("[]"),
            master_port=body.master_port,
            rank_offset=body.rank_offset,
            world_size=body.world_size,
            backend=body.backend,
            protocol=TransferProtocol("sglang", name=body.group_name),
        )
        await control.form_group(group, update_id=None)
        return {"message": "the workers have joined the group"}

    async def destroy_group(request: Request) -> Json:
        await control.leave_group(read_body(request, GroupName, settings).group_name)
        return {"message": "the workers have left the group"}

    async def begin(request: Request) -> Json:
        read_body(request, BeginRequest, settings)
        await control.start_training_step(sender_of(request))
        return {"message": "the update is open"}

    async def add_bucket(request: Request) -> Json:
        given = (await asyncio.to_thread(read_body, request, Body, settings)).other_fields
        named = {name: given[name] for name in GroupName.model_fields if name in given}
        async with control.expecting_broadcast(validate(GroupName, named).group_name):
            body = await asyncio.to_thread(validate, BucketRequest, given)
            part = await asyncio.to_thread(_as_part, body)
            if body.abort_all_requests:
                await control.abort_running()
            await control.add_to_training_step(part, body.weight_version, sender_of(request))
        return {"message": "every worker has staged the tensors"}

    async def end(request: Request) -> Json:
        version = await control.finish_update(None, None, is_partial=False)
        return {"message": "the update is committed", **commit_reply(version)}

    routes: list[tuple[str, Callable[[Request], Awaitable[Json]], type[Body] | None]] = [
        ("/init_weights_update_group", init_group, InitGroupRequest),
        ("/destroy_weights_update_group", destroy_group, GroupName),
        ("/begin_weight_update", begin, BeginRequest),
        ("/update_weights_from_distributed", add_bucket, BucketRequest),
        ("/end_weight_update", end, None),
    ]
    return [Endpoint("POST", path, with_success(call), body=body) for path, call, body in routes]


def _information_routes(control: ControlService) -> list[Endpoint]:
    async def model_info(request: Request) -> Response:
        intent = await control.intent()
        name = control.card().name
        reply = {
            "model_path": name,
            "served_model_name": name,
            "is_generation": True,
            "weight_version": intent.weights.version,
        }
        return json_response(reply)

    async def loads(request: Request) -> Response:
        running, waiting = await control.count_requests()
        load = {"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting}
        return json_response({"loads": [load | {"num_reqs": running + waiting}]})

    model_paths = ("/model_info", "/get_model_info", "/get_weight_version")
    return [
        *(Endpoint("GET", path, model_info) for path in model_paths),
        Endpoint("GET", "/v1/loads", loads, parameters=harmless("include")),
    ]


def server_fields(control: ControlService) -> Json:
    """What SGLang's trainers read at the top of /server_info."""
    card = control.card()
    return {
        "model_path": card.name,
        "served_model_name": card.name,
        "dtype": card.dtype,
        "context_length": card.max_model_len,
        # They make room in their group for this many ranks.
        "tp_size": len(control.known_members()),
        "pp_size": 1,
        "dp_size": 1,
        "enable_lora": False,
        # slime requires its own value, which is false for a server that it has not started.
        "enable_memory_saver": False,
    }


def _as_part(body: BucketRequest) -> Part:
    return ForeignPart(
        tensors=announced_tensors(body.names, body.dtypes, body.shapes, dtypes_param="dtypes"),
        layout=layouts.FLAT if body.load_format else layouts.APART,
        group_name=body.group_name,
    )
