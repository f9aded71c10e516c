"""The control routes that prime-rl adds to vLLM's."""

from typing import Literal

from gateway.api.control.calls import Call, Json, RouteTable, commit_reply
from gateway.api.control.fields import ControlBody, Host, Label, Location, Port, check_backend
from gateway.api.validation.bodies import Count, Positive, bad, validate
from readiness.changes.groups import why_broken
from readiness.records import ForeignPart, Group, TransferProtocol, WeightsId
from readiness.refusals import ControlError
from tidegate.transfer import layouts

_KIND = "prime-rl"

routes = RouteTable()


class BroadcasterRequest(ControlBody):
    """Its ranks leave the trainer out."""

    harmless = ("timeout",)  # --update-timeout applies

    host: Host
    port: Port
    rank_offset: Count
    inference_world_size: Positive
    quantize_in_weight_transfer: bool | None = None
    session_id: str | None = None  # only its NIXL transport sends one
    backend: Literal["gloo", "nccl"] = "nccl"  # ours: prime-rl has only NCCL


class WeightDirRequest(ControlBody):
    weight_dir: Location | None
    weight_version: Label | None = None  # ours


@routes.add("POST", "/init_broadcaster", body=BroadcasterRequest)
async def init_broadcaster(call: Call) -> Json:
    body = call.body(BroadcasterRequest)
    if body.quantize_in_weight_transfer:
        raise bad("quantize_in_weight_transfer", "quantised weights are not supported")
    if body.session_id is not None:
        raise bad("session_id", "NIXL is not supported; broadcast with nccl or filesystem")
    check_backend("backend", body.backend, call.control.broadcast_backend())
    group = Group(
        master_address=body.host,
        master_port=body.port,
        rank_offset=1 + body.rank_offset,
        world_size=1 + body.inference_world_size,
        backend=body.backend,
        protocol=TransferProtocol(_KIND),
    )
    await call.control.form_group(group, update_id=None)
    return {"status": "ok"}


async def update_in_one_call(call: Call, given: dict[str, object]) -> Json:
    """prime-rl's use of /update_weights. It names a folder even when it broadcasts."""
    control, sender = call.control, call.sender
    group = (await control.intent()).group
    hint = ""
    if group and group.protocol and group.protocol.kind == _KIND:
        cause = why_broken(control.view.snapshot, group)
        if not cause:
            async with control.expecting_broadcast(group_name=None):
                label = validate(WeightDirRequest, given).weight_version
                part = ForeignPart(layouts.FLAT, needs_no_list=True)
                weights = await control.update_from_broadcast(part, group.id, label, sender)
                return _reply(call, weights)
        hint = f" (the folder was read because the broadcaster's group has broken: {cause})"
    body = validate(WeightDirRequest, given)
    if not body.weight_dir:
        raise bad("weight_dir", f"expected a checkpoint's folder{hint}")
    try:
        weights = await control.update_from_disk(body.weight_dir, body.weight_version, sender)
    except ControlError as error:
        raise type(error)(error.message + hint, error.code) from None
    return _reply(call, weights)


def _reply(call: Call, weights: WeightsId) -> Json:
    return {"status": "ok", **commit_reply(call, weights)}
