"""The routes that load a checkpoint, prepare one, roll one out or back, and list past updates."""

from datetime import UTC, datetime
from typing import Any, Literal

from gateway.api.control.calls import Call, Json, RouteTable, commit_reply, with_success
from gateway.api.control.fields import ControlBody, Label, Location
from gateway.api.control.rollouts import RolledOut, WeightRollout
from gateway.api.validation.bodies import bad
from readiness.changes import Snapshot, preparations
from readiness.records import PastUpdate

routes = RouteTable()


class DiskUpdateRequest(ControlBody):
    """SGLang's. A commit always empties the prefix cache, and CUDA graphs outlast it."""

    harmless = ("flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step")

    model_path: Location
    revision: Label | None = None  # ours
    weight_version: Label | None = None
    reuse_version: bool = True  # ours
    abort_all_requests: bool | None = None
    load_format: Literal["auto", "safetensors"] | None = None
    keep_pause: Literal[False] | None = None
    is_async: Literal[False] | None = None
    manifest: None = None


class PrepareRequest(ControlBody):
    model_path: Location
    revision: Label | None = None


class RolloutRequest(ControlBody):
    model_path: Location | None = None
    revision: Label | None = None
    boot: bool = False
    weight_version: Label | None = None


@routes.add("POST", "/update_weights_from_disk", body=DiskUpdateRequest)
@with_success
async def update_from_disk(call: Call) -> Json:
    body = call.body(DiskUpdateRequest)
    if body.abort_all_requests:
        await call.control.abort_running()
    path, label, may_reuse = body.model_path, body.weight_version, body.reuse_version
    if body.revision:  # only a preparation has the workers agree on one
        rolled_out = await _rollout(call).roll_out(path, body.revision, label, may_reuse)
        weights = rolled_out.weights
    else:
        weights = await call.control.update_from_disk(path, label, call.sender, may_reuse)
    return {"message": "the update is committed", **commit_reply(call, weights)}


@routes.add("POST", "/prepare_weights", body=PrepareRequest)
async def prepare(call: Call) -> Json:
    body = call.body(PrepareRequest)
    prepared = await _rollout(call).prepare(body.model_path, body.revision)
    return {"message": "the weights are prepared", "revision": prepared.revision}


@routes.add("POST", "/cancel_prepare_weights")
async def cancel(call: Call) -> Json:
    return {"cancelled": await _rollout(call).cancel()}


@routes.add("POST", "/roll_out_weights", body=RolloutRequest)
async def roll_out(call: Call) -> Json:
    body = call.body(RolloutRequest)
    if body.boot == bool(body.model_path):
        raise bad("model_path", "give either model_path or boot")
    rollout = _rollout(call)
    if body.model_path:
        rolled_out = await rollout.roll_out(body.model_path, body.revision, body.weight_version)
        return _reply(call, rolled_out)
    if body.revision:
        raise bad("revision", "the boot weights have the revision that the workers were given")
    return _reply(call, await rollout.roll_out_boot_weights(body.weight_version))


@routes.add("POST", "/roll_back_weights")
async def roll_back(call: Call) -> Json:
    return _reply(call, await _rollout(call).roll_back())


@routes.add("GET", "/weight_history")
async def history(call: Call) -> Json:
    return {"updates": [_describe(each) for each in await call.control.history()]}


def describe_preparation(fleet: Snapshot) -> dict[str, Any] | None:
    """For /status. The last one is shown until an update begins."""
    preparation = fleet.preparation
    if not preparation or preparation.after_update != fleet.intent.last_update:
        return None
    progress = "prepared" if preparations.is_complete(fleet, preparation) else "preparing"
    return {
        "id": preparation.id,
        "sources": preparation.paths,
        "revision": preparation.revision,
        "state": preparation.result or progress,
        "message": preparation.message,
    }


def _rollout(call: Call) -> WeightRollout:
    return WeightRollout(call.control, call.sender)


def _reply(call: Call, rolled_out: RolledOut) -> Json:
    facts: Json = {"revision": rolled_out.revision, "changed": rolled_out.changed}
    return commit_reply(call, rolled_out.weights) | facts


def _describe(past: PastUpdate) -> dict[str, Any]:
    began = datetime.fromtimestamp(past.began_at / 1000, UTC)
    return {
        "began_at": began.isoformat(timespec="seconds"),
        "adapter": past.adapter,
        "weight_version": past.version,
        "fingerprint": past.fingerprint,
        "sent_by": past.sent_by or None,
        "sources": past.sources,
        "revision": past.revision,
        "rollback": past.is_rollback,
        "preparing_seconds": past.preparing_ms / 1000,
        "updating_seconds": past.updating_ms / 1000,
        "result": past.result,
        "message": past.message,
    }
