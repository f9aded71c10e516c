"""The control routes as SGLang spells them, for slime, miles and AReaL."""

import asyncio
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from gateway.api.control.calls import Call, Json, RouteTable, commit_reply, with_success
from gateway.api.control.fields import (
    ControlBody,
    Host,
    Label,
    Rank,
    Shapes,
    announced_tensors,
    check_backend,
    harmless,
)
from gateway.api.control.service import ControlService
from gateway.api.validation.bodies import Positive, bad, validate
from readiness.changes import groups, pauses, updates
from readiness.records import ForeignPart, Group, TransferProtocol
from tidegate.transfer import layouts

routes = RouteTable()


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

    names: list[str]
    dtypes: list[str]
    shapes: Shapes
    weight_version: Label | None = None
    abort_all_requests: bool | None = None
    load_format: Literal["flattened_bucket"] | None = None


@routes.add("POST", "/pause_generation", body=PauseRequest)
async def pause(call: Call) -> Json:
    mode = call.body(PauseRequest).mode
    if mode == "abort":
        await call.control.abort_and_pause(call.sender)
    else:
        await call.control.pause("keep", call.sender, clear_cache=mode == "retract")
    return {"status": "ok", "message": "the fleet is paused"}


@routes.add("POST", "/continue_generation", parameters=harmless("control_id", "torch_empty_cache"))
@with_success
async def resume(call: Call) -> Json:
    try:
        await call.control.finish_training_step()
    finally:
        state = await call.control.resume()  # after a rollback, with the old weights
    resumed = state == "resumed"
    message = "the fleet has resumed" if resumed else "the fleet resumes when it is woken"
    return {"status": "ok", "message": message}


@routes.add("POST", "/abort_request", body=AbortOneRequest)
async def abort(call: Call) -> Json:
    body = call.body(AbortOneRequest)
    if body.abort_all:
        return {"aborted": await call.control.abort([])}
    if not body.rid:
        raise bad("rid", "give a request's id, or abort_all")
    return {"aborted": await call.control.abort([body.rid])}


@routes.add("GET POST", "/flush_cache", parameters=harmless("timeout"))
async def flush_cache(call: Call) -> Response:
    await call.control.apply(pauses.reset_prefix_cache)
    return PlainTextResponse("The prefix cache is empty.\n")


@routes.add("POST", "/init_weights_update_group", body=InitGroupRequest)
@with_success
async def init_group(call: Call) -> Json:
    body = call.body(InitGroupRequest)
    check_backend("backend", body.backend, call.control.broadcast_backend())
    group = Group(
        master_address=body.master_address.strip("[]"),
        master_port=body.master_port,
        rank_offset=body.rank_offset,
        world_size=body.world_size,
        backend=body.backend,
        protocol=TransferProtocol("sglang", name=body.group_name),
    )
    await call.control.form_group(group, update_id=None)
    return {"message": "the workers have joined the group"}


@routes.add("POST", "/destroy_weights_update_group", body=GroupName)
@with_success
async def destroy_group(call: Call) -> Json:
    await call.control.apply(groups.leave_group, call.body(GroupName).group_name)
    return {"message": "the workers have left the group"}


@routes.add("POST", "/begin_weight_update", body=BeginRequest)
@with_success
async def begin(call: Call) -> Json:
    call.body(BeginRequest)
    timeout = call.control.update_timeout_ms
    await call.control.apply(updates.start_training_step, timeout, sender=call.sender)
    return {"message": "the update is open"}


@routes.add("POST", "/update_weights_from_distributed", body=BucketRequest)
@with_success
async def add_bucket(call: Call) -> Json:
    given = await call.large_body()
    named = {name: given[name] for name in GroupName.model_fields if name in given}
    async with call.control.expecting_broadcast(validate(GroupName, named).group_name):
        body = await asyncio.to_thread(validate, BucketRequest, given)
        part = await asyncio.to_thread(_as_part, body)
        if body.abort_all_requests:
            await call.control.abort_running()
        await call.control.add_to_training_step(part, body.weight_version, call.sender)
    return {"message": "every worker has staged the tensors"}


@routes.add("POST", "/end_weight_update")
@with_success
async def end(call: Call) -> Json:
    weights = await call.control.finish_update(None, None, is_partial=False)
    return {"message": "the update is committed", **commit_reply(call, weights)}


@routes.add("GET", "/model_info", "/get_model_info", "/get_weight_version")
async def model_info(call: Call) -> Json:
    intent = await call.control.intent()
    name = call.control.card().name
    return {
        "model_path": name,
        "served_model_name": name,
        "is_generation": True,
        "weight_version": intent.weights.version,
    }


@routes.add("GET", "/v1/loads", parameters=harmless("include"))
async def loads(call: Call) -> Json:
    running, waiting = await call.control.count_requests()
    load = {"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting}
    return {"loads": [load | {"num_reqs": running + waiting}]}


def server_fields(control: ControlService) -> Json:
    """What SGLang's trainers read at the top of /server_info."""
    card = control.card()
    return {
        "model_path": card.name,
        "served_model_name": card.name,
        "dtype": card.dtype,
        "context_length": card.max_model_len,
        # They size their group for this many ranks.
        "tp_size": len(control.workers.members()),
        "pp_size": 1,
        "dp_size": 1,
        # slime requires its own value, which is false for a server that it has not started.
        "enable_memory_saver": False,
    }


def _as_part(body: BucketRequest) -> ForeignPart:
    return ForeignPart(
        tensors=announced_tensors(body.names, body.dtypes, body.shapes, dtypes_param="dtypes"),
        layout=layouts.FLAT if body.load_format else layouts.APART,
        group_name=body.group_name,
    )
