"""The control routes as vLLM spells them."""

import asyncio
from importlib.metadata import version
from typing import get_args

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control import prime_rl_routes, sglang_routes, vllm_transfers
from gateway.api.control import vllm_bodies as bodies
from gateway.api.control.bodies import read_body
from gateway.api.control.fields import harmless, read_parameters
from gateway.api.control.replies import commit_reply
from gateway.api.control.senders import sender_of
from gateway.api.control.service import ControlService
from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.validation.bodies import Body, bad, validate
from gateway.settings import GatewaySettings
from readiness.records import PauseMode
from tidegate.runtime.errors import json_response

# The release of vLLM whose API we follow. Trainers branch on it.
VLLM_VERSION = "0.35.0"
_LEASE_PARAMETER = query_parameter("lease", type="number", minimum=1, maximum=3600)


def vllm_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    return [
        *_pause_routes(control, settings),
        *_update_routes(control, settings),
        *_information_routes(control, settings),
    ]


def _pause_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def pause(request: Request) -> Response:
        given = read_parameters(request, settings)
        mode = bodies.pause_mode(given)
        clear_cache = bodies.flag(given, "clear_cache", True)
        lease = bodies.lease(given)
        pause_id = bodies.pause_id(given)
        sender = sender_of(request)
        if not lease:
            if pause_id is not None:
                raise bad("pause_id", "renews a lease, so it needs `lease` too")
            await control.pause(mode, sender, clear_cache=clear_cache)
            return json_response({"status": "paused"})
        if pause_id is None:
            pause_id = await control.pause_under_lease(mode, sender, lease, clear_cache=clear_cache)
        else:
            await control.renew_pause(pause_id, lease)
        return json_response({"status": "paused", "pause_id": pause_id})

    async def resume(request: Request) -> Response:
        given = read_parameters(request, settings)
        return json_response({"status": await control.resume(bodies.pause_id(given))})

    async def is_paused(request: Request) -> Response:
        intent = await control.intent()
        return json_response({"is_paused": bool(intent.pause)})

    async def abort(request: Request) -> Response:
        ids = None
        if request.state.body.strip() != b"[]":
            ids = read_body(request, bodies.AbortRequest, settings).request_ids
        return json_response({"status": "aborted", "aborted": await control.abort(ids or [])})

    async def reset_prefix_cache(request: Request) -> Response:
        given = read_parameters(request, settings)
        recompute = bodies.flag(given, "reset_running_requests", False)
        await control.reset_prefix_cache(recompute=recompute)
        return json_response({"success": True})

    async def reset_media_cache(request: Request) -> Response:
        """Only text is served, so there is nothing in it."""
        return json_response({"success": True})

    id_parameter = query_parameter("pause_id", type="integer")
    pause_parameters = [
        query_parameter("mode", enum=get_args(PauseMode), default="abort"),
        query_parameter("clear_cache", type="boolean", default=True),
        query_parameter("wait_for_inflight_requests", type="boolean", default=False),
        _LEASE_PARAMETER,
        id_parameter,
    ]
    reset_parameters = [
        query_parameter("reset_running_requests", type="boolean", default=False),
        *harmless("reset_external"),  # there is no cache outside the workers
    ]
    return [
        Endpoint("POST", "/pause", pause, parameters=pause_parameters),
        Endpoint("POST", "/resume", resume, parameters=[id_parameter]),
        Endpoint("GET", "/is_paused", is_paused),
        Endpoint("POST", "/abort_requests", abort, body=bodies.AbortRequest),
        Endpoint("POST", "/reset_prefix_cache", reset_prefix_cache, parameters=reset_parameters),
        Endpoint("POST", "/reset_encoder_cache", reset_media_cache),
        Endpoint("POST", "/reset_mm_cache", reset_media_cache),
    ]


def _update_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def init(request: Request) -> Response:
        given = (await asyncio.to_thread(read_body, request, Body, settings)).other_fields
        members = await control.members()
        all_run_vllm = bool(members) and all(member.vllm_ranks for member in members)
        backend = control.broadcast_backend()
        if vllm_transfers.is_vllms_own(given.get("init_info")) and not all_run_vllm:
            own = validate(vllm_transfers.InitRequest, given)
            update_id = own.update_id
            layout = settings.packed_layout and f"vllm-{settings.packed_layout}"
            group = vllm_transfers.as_group_request(own.init_info, len(members), backend, layout)
        else:
            body = validate(bodies.InitTransferRequest, given)
            info, update_id = body.init_info, body.update_id
            passthrough = all_run_vllm and not info.format
            group = bodies.as_group_request(info, backend, passthrough=passthrough)
        group_id = await control.form_group(group, update_id)
        return json_response({"message": "the workers have joined the group", "group_id": group_id})

    async def shut_down(request: Request) -> Response:
        await control.leave_group(None)
        return json_response({"message": "the workers have left the group"})

    async def start(request: Request) -> Response:
        given = read_parameters(request, settings)
        bodies.check_checkpoint_format(given)
        update = await control.start_update(bodies.lease(given), sender_of(request))
        reply = {
            "message": "the update is open",
            "update_id": update.id,
            "group_id": update.group_id,
            "workers": update.workers,
            "takes_buckets": True,  # without this, 2a532b9's TrainerClient would send lists
        }
        return json_response(reply)

    async def add_part(request: Request) -> Response:
        # A list may have tens of thousands of tensors, and tokens must flow while it is read.
        given = (await asyncio.to_thread(read_body, request, Body, settings)).other_fields
        if "weight_dir" in given and "update_info" not in given:
            return await prime_rl_routes.update_in_one_call(control, given, sender_of(request))
        group = (await control.intent()).group
        if group and vllm_transfers.is_part_for(group, given):
            async with control.expecting_broadcast(group_name=None):
                own = await asyncio.to_thread(validate, vllm_transfers.PartRequest, given)
                part = await asyncio.to_thread(vllm_transfers.as_part, own.update_info, group)
                await control.add_part(own.update_id, part, group.id)
        else:
            body = await asyncio.to_thread(validate, bodies.PartRequest, given)
            passthrough = bool(group and group.is_passthrough)
            part = await asyncio.to_thread(
                bodies.as_part, body.update_info, passthrough=passthrough
            )
            await control.add_part(body.update_id, part, body.group_id)
        return json_response({"message": "every worker has staged the tensors"})

    async def finish(request: Request) -> Response:
        body = read_body(request, bodies.FinishRequest, settings)
        if body.baseline is not None:
            raise bad("baseline", "not supported; the workers compare their weights themselves")
        label = await control.finish_update(
            body.update_id, body.weight_version, is_partial=bool(body.partial)
        )
        return json_response({"message": "the update is committed", **commit_reply(label)})

    async def relabel(request: Request) -> Response:
        body = read_body(request, bodies.RelabelRequest, settings)
        label = body.new_version
        if body.abort_all_requests:
            await control.abort_running()
        await control.relabel(label, sender_of(request))
        return json_response({"success": True, "new_version": label})

    format_parameter = query_parameter("is_checkpoint_format", type="boolean", const=True)
    return [
        Endpoint("POST", "/init_weight_transfer_engine", init, body=bodies.InitTransferRequest),
        Endpoint("POST", "/shutdown_weight_transfer_engine", shut_down),
        Endpoint(
            "POST", "/start_weight_update", start, parameters=[_LEASE_PARAMETER, format_parameter]
        ),
        Endpoint("POST", "/update_weights", add_part, body=bodies.PartRequest),
        Endpoint("POST", "/finish_weight_update", finish, body=bodies.FinishRequest),
        Endpoint("POST", "/update_weight_version", relabel, body=bodies.RelabelRequest),
    ]


def _information_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def versions(request: Request) -> Response:
        return json_response({"version": VLLM_VERSION, "tidegate_version": version("tidegate")})

    async def weight_info(request: Request) -> Response:
        intent = await control.intent()
        return json_response({"weight_version": intent.weights.version})

    async def world_size(request: Request) -> Response:
        ranks = [member.vllm_ranks or 1 for member in await control.members()]
        of_all = bodies.flag(read_parameters(request, settings), "include_dp", True)
        return json_response({"world_size": sum(ranks) if of_all else max(ranks, default=0)})

    async def server_info(request: Request) -> Response:
        card = control.card()
        backend = control.broadcast_backend()
        members = control.known_members()
        methods = (member.traits.get("quantization") for member in members)
        config = {
            "model_config": {
                "model": card.name,
                "hf_config": await control.model_config(),
                "dtype": f"torch.{card.dtype}",
                "quantization": next(filter(None, methods), None),
                "max_model_len": card.max_model_len,
                "logprobs_mode": card.logprobs_mode,
                "return_sampling_mask": settings.return_sampling_mask,
            },
            "parallel_config": {"data_parallel_size": len(members)},
            "lora_config": None,
            "weight_transfer_config": {"backend": card.vllm_backend or backend},
        }
        reply = {"vllm_config": config, "tidegate_backend": backend}
        return json_response(reply | sglang_routes.server_fields(control))

    dp_parameter = query_parameter("include_dp", type="boolean", default=True)
    return [
        Endpoint("GET", "/version", versions),
        Endpoint("GET", "/weight_info", weight_info),
        Endpoint("GET", "/get_world_size", world_size, parameters=[dp_parameter]),
        Endpoint("GET", "/server_info", server_info, parameters=harmless("config_format")),
        Endpoint("GET", "/get_server_info", server_info, parameters=harmless("config_format")),
    ]
