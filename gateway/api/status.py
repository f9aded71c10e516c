"""GET /status: the fleet and each of its workers, for an operator."""

import asyncio
from dataclasses import replace
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.adapter_routes import describe_adapters
from gateway.api.control.fields import refusing_other_fields
from gateway.api.control.rollout_routes import describe_preparation
from gateway.api.endpoint import Endpoint
from gateway.api.fleet import Fleet
from gateway.api.split_endpoints import describe_splits
from gateway.api.state import Gateway
from gateway.api.validation.tasks import describe_task
from gateway.dispatch.link import WorkerLink
from readiness.changes.pauses import holds_of
from readiness.records import Intent, MemoryState, Report, UpdateProgress, as_json
from tidegate.runtime.errors import json_response

_WORKER_SECONDS = 1.5  # how long a worker gets to answer
_WORKER_COUNTS = (
    "running",
    "waiting",
    "kv_blocks_used",
    "kv_tokens",
    "state_slots_used",
    "prefilled_tokens",
    "generated_tokens",
)
_MEMORY_STATES = {state.value: state.name.lower() for state in MemoryState}


def status_route(gateway: Gateway) -> Endpoint:
    async def status(request: Request) -> Response:
        if fleet := gateway.fleet_named_by(request.scope):
            return json_response(await status_of(fleet) | {"routes": describe_splits(gateway)})
        statuses = await asyncio.gather(*map(status_of, gateway.fleets.values()))
        reply = {
            "ready": any(each["ready"] for each in statuses),
            "routes": describe_splits(gateway),
            "conflicts": gateway.catalogs.directory.conflicts(),
            "gateway_requests": len(gateway.requests),
            "fleets": dict(zip(gateway.fleets, statuses, strict=True)),
        }
        return json_response(reply)

    async def status_of(fleet: Fleet) -> dict[str, Any]:
        reason = await gateway.why_unready(fleet)
        intent = fleet.view.intent
        previous = intent.previous_weights
        update = None
        if intent.update:
            update = {
                "id": intent.update.id,
                "parts": len(intent.update.parts),
                "committing": intent.update.commit,
            }
        members = sorted(fleet.workers.members(), key=lambda member: member.id)
        describing = [_describe(each, fleet.workers.links.get(each.id)) for each in members]
        return {
            "ready": not reason,
            "reason": reason,
            "epoch": intent.epoch,
            "model": intent.model.name if intent.model else None,
            "task": describe_task(served.card)["task"] if (served := fleet.workers.model) else None,
            "pause": intent.pause,
            **_describe_holds(intent),
            "sleep": orjson.Fragment(as_json(intent.sleep)) if intent.sleep else None,
            "weight_version": intent.weights.version,
            "weight_sources": intent.weights.sources_or_boot,
            "weight_revision": intent.weights.revision,
            "previous_weight_version": previous.version if previous else None,
            "update": update,
            "preparation": describe_preparation(replace(fleet.view.snapshot, intent=intent)),
            "last_update": orjson.Fragment(as_json(intent.outcome)) if intent.outcome else None,
            **describe_adapters(intent, members),
            "redis_up": fleet.view.redis_up,
            "redis_error": fleet.view.fault or fleet.view.redis_error,
            "state_error": fleet.keeper.error,
            "keys_error": gateway.keys.file_error,
            "process_index": gateway.settings.process_index,
            "gateway_requests": len(fleet.requests()),
            "workers": await asyncio.gather(*describing),
        }

    return refusing_other_fields(Endpoint("GET", "/status", status), gateway.settings)


def _describe_holds(intent: Intent) -> dict[str, Any]:
    holds = [
        {
            "by": hold.sent_by or None,
            "at": hold.id / 1000,
            "lease_until": hold.renew_by / 1000 or None,
            "sleep": hold.is_sleep,
        }
        for hold in holds_of(intent)
    ]
    oldest = holds[0] if holds else {}
    return {"paused_by": oldest.get("by"), "paused_at": oldest.get("at"), "pause_holds": holds}


async def _describe(member: Report, link: WorkerLink | None) -> dict[str, Any]:
    stats = await link.client.try_get("/stats", _WORKER_SECONDS) if link else None
    counts = orjson.loads(stats) if stats else dict.fromkeys(_WORKER_COUNTS)
    memory = member.memory
    causes = (member.error, memory.error, link.error if link else None)
    errors = [error for error in causes if error]
    return {
        "id": member.id,
        "url": member.url,
        "role": member.role,
        "state": member.state,
        "weight_version": member.version,
        "epoch": member.epoch,
        "frozen": member.frozen,
        "memory": _MEMORY_STATES.get(memory.state),
        "error": "; ".join(errors) or None,
        "staged": _describe_progress(member.staging),
        "prepared": _describe_progress(member.preparing),
        **counts,
    }


def _describe_progress(progress: UpdateProgress | None) -> dict[str, Any] | None:
    if not progress:
        return None
    done = bool(progress.fingerprint)
    return {"tensors": progress.tensors, "total": progress.total, "done": done}
