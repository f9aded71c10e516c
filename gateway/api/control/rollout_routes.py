"""The routes that load a checkpoint, prepare one, roll one out or back, and list past updates."""

from datetime import UTC, datetime
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.bodies import ControlBody, Label, Location, read_body
from gateway.api.control.fields import refusing_other_fields
from gateway.api.control.replies import Json, commit_reply, with_success
from gateway.api.control.rollouts import RolledOut, Rollouts
from gateway.api.control.senders import sender_of
from gateway.api.endpoint import Endpoint
from gateway.api.validation.bodies import bad
from gateway.settings import GatewaySettings
from readiness import preparing
from readiness.changes import Snapshot
from readiness.records import PastUpdate
from tidegate.runtime.errors import json_response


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


def rollout_routes(rollouts: Rollouts, settings: GatewaySettings) -> list[Endpoint]:
    async def update_from_disk(request: Request) -> Json:
        body = read_body(request, DiskUpdateRequest, settings)
        version = await rollouts.update_from_disk(
            body.model_path,
            body.revision,
            body.weight_version,
            sender_of(request),
            abort_first=bool(body.abort_all_requests),
            may_reuse_label=body.reuse_version,
        )
        return {"message": "the update is committed", **commit_reply(version)}

    async def prepare(request: Request) -> Response:
        body = read_body(request, PrepareRequest, settings)
        prepared = await rollouts.prepare(body.model_path, body.revision, sender_of(request))
        return json_response({"message": "the weights are prepared", "revision": prepared.revision})

    async def cancel(request: Request) -> Response:
        return json_response({"cancelled": await rollouts.cancel()})

    async def roll_out(request: Request) -> Response:
        body = read_body(request, RolloutRequest, settings)
        if body.boot == bool(body.model_path):
            raise bad("model_path", "give either model_path or boot")
        sender = sender_of(request)
        if body.model_path:
            return _reply(
                await rollouts.roll_out(body.model_path, body.revision, body.weight_version, sender)
            )
        if body.revision:
            raise bad("revision", "the boot weights have the revision that the workers were given")
        return _reply(await rollouts.roll_out_boot_weights(body.weight_version, sender))

    async def roll_back(request: Request) -> Response:
        return _reply(await rollouts.roll_back(sender_of(request)))

    async def history(request: Request) -> Response:
        return json_response({"updates": [_describe(each) for each in await rollouts.history()]})

    routes = [
        Endpoint(
            "POST",
            "/update_weights_from_disk",
            with_success(update_from_disk),
            body=DiskUpdateRequest,
        ),
        Endpoint("POST", "/prepare_weights", prepare, body=PrepareRequest),
        Endpoint("POST", "/cancel_prepare_weights", cancel),
        Endpoint("POST", "/roll_out_weights", roll_out, body=RolloutRequest),
        Endpoint("POST", "/roll_back_weights", roll_back),
        Endpoint("GET", "/weight_history", history),
    ]
    return [refusing_other_fields(route, settings) for route in routes]


def describe_preparation(fleet: Snapshot) -> dict[str, Any] | None:
    """For /status. The last one is shown until an update begins."""
    preparation = fleet.preparation
    if not preparation or preparation.after_update != fleet.intent.last_update:
        return None
    progress = "prepared" if preparing.is_complete(fleet, preparation) else "preparing"
    return {
        "id": preparation.id,
        "sources": preparation.paths,
        "revision": preparation.revision,
        "state": preparation.result or progress,
        "message": preparation.message,
    }


def _reply(rolled_out: RolledOut) -> Response:
    facts = {"revision": rolled_out.revision, "changed": rolled_out.changed}
    return json_response(commit_reply(rolled_out.version) | facts)


def _describe(past: PastUpdate) -> dict[str, Any]:
    began = datetime.fromtimestamp(past.began_at / 1000, UTC)
    return {
        "began_at": began.isoformat(timespec="seconds"),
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
