"""The control routes that prime-rl adds to vLLM's."""

from typing import Literal

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.bodies import (
    ControlBody,
    Host,
    Label,
    Location,
    Port,
    check_backend,
    read_body,
)
from gateway.api.control.replies import commit_reply
from gateway.api.control.service import ControlService
from gateway.api.endpoint import Endpoint
from gateway.api.validation.bodies import Count, Positive, bad, validate
from gateway.settings import GatewaySettings
from readiness.changes import GroupRequest, Refused
from readiness.records import ForeignPart, TransferProtocol
from tidegate.runtime.errors import json_response
from tidegate.transfer import layouts

_KIND = "prime-rl"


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


def prime_rl_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def init_broadcaster(request: Request) -> Response:
        body = read_body(request, BroadcasterRequest, settings)
        if body.quantize_in_weight_transfer:
            raise bad("quantize_in_weight_transfer", "quantised weights are not supported")
        if body.session_id is not None:
            raise bad("session_id", "NIXL is not supported; broadcast with nccl or filesystem")
        check_backend("backend", body.backend, control.broadcast_backend())
        group = GroupRequest(
            master_address=body.host,
            master_port=body.port,
            rank_offset=1 + body.rank_offset,
            world_size=1 + body.inference_world_size,
            backend=body.backend,
            protocol=TransferProtocol(_KIND),
        )
        await control.form_group(group, update_id=None)
        return json_response({"status": "ok"})

    return [Endpoint("POST", "/init_broadcaster", init_broadcaster, body=BroadcasterRequest)]


async def update_in_one_call(
    control: ControlService, given: dict[str, object], sender: str
) -> Response:
    """prime-rl's use of /update_weights. It names a folder even when it broadcasts."""
    group = (await control.intent()).group
    hint = ""
    if group and group.protocol and group.protocol.kind == _KIND:
        cause = control.why_broken(group)
        if not cause:
            async with control.expecting_broadcast(group_name=None):
                label = validate(WeightDirRequest, given).weight_version
                part = ForeignPart(layouts.FLAT, needs_no_list=True)
                return _reply(await control.update_from_broadcast(part, group.id, label, sender))
        hint = f" (the folder was read because the broadcaster's group has broken: {cause})"
    body = validate(WeightDirRequest, given)
    if not body.weight_dir:
        raise bad("weight_dir", f"expected a checkpoint's folder{hint}")
    try:
        return _reply(await control.update_from_disk(body.weight_dir, body.weight_version, sender))
    except Refused as error:
        raise Refused(error.status, error.message + hint, error.code) from None


def _reply(version: str) -> Response:
    return json_response({"status": "ok", **commit_reply(version)})
