"""The control routes as vLLM spells them, and the one that SkyRL adds."""

import asyncio
from importlib.metadata import version
from typing import get_args

from gateway.api.control import adapter_routes, prime_rl_routes, sglang_routes, vllm_transfers
from gateway.api.control import vllm_bodies as bodies
from gateway.api.control.calls import Call, Json, RouteTable, commit_reply
from gateway.api.control.fields import harmless
from gateway.api.control.service import as_ms
from gateway.api.endpoint import query_parameter
from gateway.api.validation.bodies import bad, validate
from readiness.changes import groups, pauses, updates
from readiness.records import PauseMode

# The release of vLLM whose API we follow. Trainers branch on it.
VLLM_VERSION = "0.35.0"

_LEASE = query_parameter("lease", type="number", minimum=1, maximum=3600)
_PAUSE_ID = query_parameter("pause_id", type="integer")
_CHECKPOINT_FORMAT = query_parameter("is_checkpoint_format", type="boolean", const=True)
_INCLUDE_DP = query_parameter("include_dp", type="boolean", default=True)
_PAUSE_PARAMETERS = [
    query_parameter("mode", enum=get_args(PauseMode), default="abort"),
    query_parameter("clear_cache", type="boolean", default=True),
    query_parameter("wait_for_inflight_requests", type="boolean", default=False),
    _LEASE,
    _PAUSE_ID,
]
_RESET_PARAMETERS = [
    query_parameter("reset_running_requests", type="boolean", default=False),
    *harmless("reset_external"),  # there is no cache outside the workers
]

routes = RouteTable()


@routes.add("POST", "/pause", parameters=_PAUSE_PARAMETERS)
async def pause(call: Call) -> Json:
    given = call.parameters()
    mode = bodies.pause_mode(given)
    clear_cache = bodies.flag(given, "clear_cache", True)
    renew_within = bodies.renew_within(given)
    pause_id = bodies.pause_id(given)
    if not renew_within:
        if pause_id is not None:
            raise bad("pause_id", "renews a lease, so it needs `lease` too")
        await call.control.pause(mode, call.sender, clear_cache=clear_cache)
        return {"status": "paused"}
    if pause_id is None:
        pause_id = await call.control.pause_while_renewed(
            mode, call.sender, renew_within, clear_cache=clear_cache
        )
    else:
        await call.control.renew_pause(pause_id, renew_within)
    return {"status": "paused", "pause_id": pause_id}


@routes.add("POST", "/resume", parameters=[_PAUSE_ID])
async def resume(call: Call) -> Json:
    given = call.parameters()
    return {"status": await call.control.resume(bodies.pause_id(given))}


@routes.add("GET", "/is_paused")
async def is_paused(call: Call) -> Json:
    intent = await call.control.intent()
    return {"is_paused": bool(intent.pause)}


@routes.add("POST", "/abort_requests", body=bodies.AbortRequest)
async def abort(call: Call) -> Json:
    ids = None
    if call.request.state.body.strip() != b"[]":
        ids = call.body(bodies.AbortRequest).request_ids
    return {"status": "aborted", "aborted": await call.control.abort(ids or [])}


@routes.add("POST", "/reset_prefix_cache", parameters=_RESET_PARAMETERS)
async def reset_prefix_cache(call: Call) -> Json:
    given = call.parameters()
    recompute = bodies.flag(given, "reset_running_requests", False)
    await call.control.apply(pauses.reset_prefix_cache, recompute)
    return {"success": True}


@routes.add("POST", "/reset_encoder_cache", "/reset_mm_cache")
async def reset_media_cache(call: Call) -> Json:
    """Only text is served, so there is nothing in it."""
    return {"success": True}


@routes.add("POST", "/init_weight_transfer_engine", body=bodies.InitTransferRequest)
async def init(call: Call) -> Json:
    given = await call.large_body()
    members = await call.control.members()
    all_run_vllm = bool(members) and all(member.vllm_ranks for member in members)
    backend = call.control.broadcast_backend()
    if vllm_transfers.is_vllms_own(given.get("init_info")) and not all_run_vllm:
        own = validate(vllm_transfers.InitRequest, given)
        update_id = own.update_id
        layout = call.settings.packed_layout and f"vllm-{call.settings.packed_layout}"
        group = vllm_transfers.as_group_request(own.init_info, len(members), backend, layout)
    else:
        body = validate(bodies.InitTransferRequest, given)
        info, update_id = body.init_info, body.update_id
        passthrough = all_run_vllm and not info.format
        group = bodies.as_group_request(info, backend, passthrough=passthrough)
    group_id = await call.control.form_group(group, update_id)
    return {"message": "the workers have joined the group", "group_id": group_id}


@routes.add("POST", "/shutdown_weight_transfer_engine")
async def shut_down(call: Call) -> Json:
    await call.control.apply(groups.leave_group, None)
    return {"message": "the workers have left the group"}


@routes.add("POST", "/start_weight_update", parameters=[_LEASE, _CHECKPOINT_FORMAT])
async def start(call: Call) -> Json:
    given = call.parameters()
    bodies.check_checkpoint_format(given)
    timeout = call.control.update_timeout_ms
    renew_within = as_ms(bodies.renew_within(given) or 0)
    intent = await call.control.apply(
        updates.start_update, timeout, renew_within, sender=call.sender
    )
    fleet = call.control.view.snapshot
    group = groups.whole_group(fleet)
    return {
        "message": "the update is open",
        "update_id": intent.last_update,
        "group_id": group.id if group else None,
        "workers": len(fleet.participants()),
        "takes_buckets": True,  # without this, 2a532b9's TrainerClient would send lists
    }


@routes.add("POST", "/update_weights", body=bodies.PartRequest)
async def add_part(call: Call) -> Json:
    given = await call.large_body()
    if "weight_dir" in given and "update_info" not in given:
        return await prime_rl_routes.update_in_one_call(call, given)
    group = (await call.control.intent()).group
    if group and vllm_transfers.is_part_for(group, given):
        async with call.control.expecting_broadcast(group_name=None):
            own = await asyncio.to_thread(validate, vllm_transfers.PartRequest, given)
            part = await asyncio.to_thread(vllm_transfers.as_part, own.update_info, group)
            await call.control.add_part(own.update_id, part, group.id)
    else:
        body = await asyncio.to_thread(validate, bodies.PartRequest, given)
        passthrough = bool(group and group.is_passthrough)
        part = await asyncio.to_thread(bodies.as_part, body.update_info, passthrough=passthrough)
        await call.control.add_part(body.update_id, part, body.group_id)
    return {"message": "every worker has staged the tensors"}


@routes.add("POST", "/finish_weight_update", body=bodies.FinishRequest)
async def finish(call: Call) -> Json:
    body = call.body(bodies.FinishRequest)
    if body.baseline is not None:
        raise bad("baseline", "not supported; the workers compare their weights themselves")
    weights = await call.control.finish_update(
        body.update_id, body.weight_version, is_partial=bool(body.partial)
    )
    return {"message": "the update is committed", **commit_reply(call, weights)}


@routes.add("POST", "/update_weight_version", body=bodies.RelabelRequest)
async def relabel(call: Call) -> Json:
    body = call.body(bodies.RelabelRequest)
    label = body.new_version
    if body.abort_all_requests:
        await call.control.abort_running()
    await call.control.relabel(label, call.sender)
    return {"success": True, "new_version": label}


@routes.add("POST", "/finish_session", parameters=harmless("session_id"))
async def finish_session(call: Call) -> Json:
    """SkyRL's router pins a session to a worker. Ours follows prefixes, so holds nothing."""
    return {"status": "ok"}


@routes.add("GET", "/version")
async def versions(call: Call) -> Json:
    return {"version": VLLM_VERSION, "tidegate_version": version("tidegate")}


@routes.add("GET", "/weight_info")
async def weight_info(call: Call) -> Json:
    intent = await call.control.intent()
    return {"weight_version": intent.weights.version}


@routes.add("GET", "/get_world_size", parameters=[_INCLUDE_DP])
async def world_size(call: Call) -> Json:
    ranks = [member.vllm_ranks or 1 for member in await call.control.members()]
    of_all = bodies.flag(call.parameters(), "include_dp", True)
    return {"world_size": sum(ranks) if of_all else max(ranks, default=0)}


@routes.add("GET", "/server_info", "/get_server_info", parameters=harmless("config_format"))
async def server_info(call: Call) -> Json:
    card = call.control.card()
    backend = call.control.broadcast_backend()
    members = call.control.workers.members()
    methods = (member.answer_settings.get("quantization") for member in members)
    lora_config = adapter_routes.lora_config(members)
    # With more than one, TRL merges its adapter, since vLLM's load would reach only one replica.
    replicas = 1 if lora_config else len(members)
    config = {
        "model_config": {
            "model": card.name,
            "hf_config": await call.control.model_config(),
            "dtype": f"torch.{card.dtype}",
            "quantization": next(filter(None, methods), None),
            "max_model_len": card.max_model_len,
            "logprobs_mode": card.logprobs_mode,
            "return_sampling_mask": call.settings.return_sampling_mask,
        },
        "parallel_config": {"data_parallel_size": replicas},
        "lora_config": lora_config,
        "weight_transfer_config": {"backend": card.vllm_backend or backend},
    }
    reply: Json = {"vllm_config": config, "tidegate_backend": backend}
    return reply | sglang_routes.server_fields(call.control) | {"enable_lora": bool(lora_config)}
