"""Weight updates. Workers stage and commit by the intent alone, so no handler has to see one through."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api import schemas
from gateway.api.control.vllm_routes import apply, current_intent, read_body
from gateway.api.parsing import bad
from gateway.api.state import Gateway
from readiness import changes, rules
from readiness.changes import Snapshot
from readiness.records import Announced, Intent, Part
from readiness.view import FleetView
from tidegate.runtime.errors import ApiError, json_response

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_ROLLBACK_STATUS = {"rejected": 400, "failed": 500, "cancelled": 409, "timed_out": 409}


def weight_routes(gateway: Gateway) -> list[Route]:
    view, timeout = gateway.view, round(gateway.settings.update_timeout * 1000)

    async def from_disk(request: Request) -> Response:
        body = read_body(request, gateway, schemas.DiskUpdateRequest)
        intent = await view.record(
            lambda f: changes.update_from_disk(f, timeout, body.model_path, body.weight_version)
        )
        return json_response({"success": True, "weight_version": await _committed(view, intent)})

    async def init_transfer(request: Request) -> Response:
        info = read_body(request, gateway, schemas.InitTransferRequest).init_info
        await current_intent(view)
        members = gateway.workers.members()
        in_place = (
            not info.format and bool(members) and all(member.vllm_ranks for member in members)
        )
        raw = info.model_dump_json(exclude_unset=True) if in_place else None
        if not raw:
            _refuse_packed("init_info", info)
        own = _backend(gateway)
        if info.backend == "nccl" and own != "nccl" and not raw:
            raise bad("init_info.backend", "nccl needs workers on CUDA; use gloo")
        address, backend = (info.master_address, info.master_port), info.backend or own
        intent = await view.record(
            lambda f: changes.set_group(
                f, *address, info.rank_offset, info.world_size, backend, raw
            )
        )
        await view.until(lambda fleet: _has_joined(fleet, intent))
        return json_response(
            {"message": "the workers have joined the group", "group_id": intent.epoch}
        )

    async def start(request: Request) -> Response:
        intent = await apply(view, lambda fleet: changes.start_update(fleet, timeout))
        assert intent.update
        # Which group, if any, can carry this update, so that a trainer knows before it broadcasts.
        group = intent.group.id if intent.group and changes.group_is_whole(view.snapshot) else None
        workers = len(changes.participants(view.snapshot))
        return json_response(
            {
                "message": "the update is open",
                "update_id": intent.update.id,
                "group_id": group,
                "workers": workers,
            }
        )

    async def add_part(request: Request) -> Response:
        body = read_body(request, gateway, schemas.PartRequest)
        part, group = _part(body.update_info), (await current_intent(view)).group
        if part.path is None and group and group.raw:
            part = replace(part, raw=body.update_info.model_dump_json(exclude_unset=True))
        elif part.path is None:
            _refuse_packed("update_info", body.update_info)
        update = (
            await view.record(lambda fleet: changes.add_part(fleet, body.update_id, part))
        ).update
        assert update

        def staged(fleet: Snapshot) -> bool:
            if not fleet.intent.update or fleet.intent.update.id != update.id:
                return _has_ended(fleet, update.id)
            stagings = [report.staging for report in changes.participants(fleet).values()]
            return bool(stagings) and all(
                s and s.update == update.id and s.parts >= len(update.parts) for s in stagings
            )

        try:
            await view.until(staged)
        except (ApiError, changes.Refused) as error:
            if (
                part.path is None and error.status >= 500
            ):  # trainers retry a 5xx, but a broadcast can't be repeated
                raise ApiError(409, error.message, code="group_changed") from None
            raise
        return json_response({"message": "every worker has staged the tensors"})

    async def finish(request: Request) -> Response:
        body = read_body(request, gateway, schemas.FinishRequest)
        intent = await view.record(
            lambda f: changes.finish_update(
                f, body.update_id, body.weight_version, bool(body.partial)
            )
        )
        return json_response(
            {"message": "the update is committed", "weight_version": await _committed(view, intent)}
        )

    async def cancel(request: Request) -> Response:
        body = read_body(request, gateway, schemas.UpdateCall)
        await apply(view, lambda fleet: changes.cancel_update(fleet, body.update_id))
        return json_response({"message": "no update is open"})

    async def relabel(request: Request) -> Response:
        version = read_body(request, gateway, schemas.RelabelRequest).new_version
        await apply(view, lambda fleet: changes.relabel(fleet, version))
        return json_response({"success": True, "new_version": version})

    async def weight_info(request: Request) -> Response:
        return json_response({"weight_version": (await current_intent(view)).weights.version})

    async def world_size(request: Request) -> Response:
        await current_intent(view)
        return json_response(
            {"world_size": sum(m.vllm_ranks or 1 for m in gateway.workers.members())}
        )

    async def server_info(request: Request) -> Response:
        card = gateway.model().card
        config = {
            "model_config": {
                "model": card.name,
                "dtype": f"torch.{card.dtype}",
                "max_model_len": card.max_model_len,
                "logprobs_mode": card.logprobs_mode,
                "return_sampling_mask": False,
            },
            "parallel_config": {"data_parallel_size": len(gateway.workers.members())},
            "lora_config": None,
            "weight_transfer_config": {"backend": card.vllm_backend or _backend(gateway)},
        }
        return json_response({"vllm_config": config, "tidegate_backend": _backend(gateway)})

    return [
        Route("/update_weights_from_disk", from_disk, methods=["POST"]),
        Route("/init_weight_transfer_engine", init_transfer, methods=["POST"]),
        Route("/start_weight_update", start, methods=["POST"]),
        Route("/update_weights", add_part, methods=["POST"]),
        Route("/finish_weight_update", finish, methods=["POST"]),
        Route("/cancel_weight_update", cancel, methods=["POST"]),
        Route("/update_weight_version", relabel, methods=["POST"]),
        Route("/weight_info", weight_info),
        Route("/get_world_size", world_size),
        Route("/server_info", server_info),
    ]


def _backend(gateway: Gateway) -> str:
    return "nccl" if gateway.model().card.device == "cuda" else "gloo"


def _refuse_packed(param: str, info: schemas.Body) -> None:
    if "packed" in (info.model_extra or {}):
        problem = (
            "this is vLLM's own NCCL wire format; push weights with engine_worker.trainer.TrainerClient, "
            "or run every worker with --engine vllm"
        )
        raise bad(f"{param}.packed", problem)


def _part(info: schemas.UpdateInfo) -> Part:
    if (info.path is None) == (info.names is None):
        raise bad("update_info", "give either path, or names, dtype_names and shapes")
    if info.path is not None:
        return Part(info.path)
    names, shapes = info.names or [], info.shapes or []
    dtypes = [name.removeprefix("torch.") for name in info.dtype_names or []]
    checksums: list[int | None] = list(info.checksums or ()) or [None] * len(names)
    if not names or {len(dtypes), len(shapes), len(checksums)} != {len(names)}:
        raise bad(
            "update_info",
            "names, dtype_names and shapes must be lists of one length, and not empty",
        )
    for name, dtype in zip(names, dtypes, strict=True):
        if dtype not in _FLOAT_TYPES:
            raise bad(
                "update_info.dtype_names",
                f"tensor {name[:200]} has type {dtype[:40]}; expected {', '.join(_FLOAT_TYPES)}",
            )
    return Part(tensors=tuple(map(Announced, names, dtypes, map(tuple, shapes), checksums)))


def _has_joined(fleet: Snapshot, wanted: Intent) -> bool:
    group = wanted.group
    assert group
    if fleet.intent.group != group:
        raise ApiError(409, "a later group took this one's place")
    if wanted.update and fleet.intent.outcome != wanted.outcome:
        raise ApiError(409, "the update ended while the group formed")
    reports = [fleet.reports.get(id) for id in group.members]
    for id, report in zip(group.members, reports, strict=True):
        if not report:
            raise ApiError(
                409, f"worker {id} left the fleet while the group formed", code="group_changed"
            )
        if report.group == group.id and report.group_error:
            raise ApiError(400, f"worker {id}: {report.group_error}")
    joined = all(report and report.group == group.id for report in reports)
    return joined and rules.applied(fleet.reports.values(), group.id)


def _has_ended(fleet: Snapshot, update: int) -> bool:
    """Whether every member has committed the update. Raises once every member has rolled it back."""
    intent = fleet.intent
    if intent.update and intent.update.id == update:
        return False
    if not rules.applied(fleet.reports.values(), intent.epoch):
        return False
    if intent.weights.generation == update:
        return True
    if not intent.outcome or intent.outcome.update != update:
        raise ApiError(409, f"update {update} has ended, and a later one has taken its place")
    lost = fleet.reports and all(report.state == "stale" for report in fleet.reports.values())
    effect = (
        "every worker is stale until it holds complete weights"
        if lost
        else "the old weights serve on"
    )
    message = f"the update was rolled back, and {effect}: {intent.outcome.message}"
    raise ApiError(_ROLLBACK_STATUS[intent.outcome.result], message, code=intent.outcome.result)


async def _committed(view: FleetView, recorded: Intent) -> str:
    """Wait for the end of the update that `recorded` holds or has just ended, and return its label."""
    update = recorded.update.id if recorded.update else recorded.weights.generation
    fleet = await view.until(lambda fleet: _has_ended(fleet, update))
    if fleet.reports and all(report.state == "stale" for report in fleet.reports.values()):
        causes = "; ".join(
            f"worker {id}: {report.error or 'stale'}" for id, report in fleet.reports.items()
        )
        raise ApiError(
            500,
            f"the update is committed, but no worker has loaded it yet: {causes}",
            code="stale_weights",
        )
    return fleet.intent.weights.version
