"""The route by which `TrainerClient` sends an adapter from its memory."""

import random
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.adapter_routes import load_adapter
from gateway.api.control.calls import AsCall
from gateway.api.control.fields import ControlBody, Label, check_query
from gateway.api.control.service import ControlService
from gateway.api.control.statuses import as_api_error
from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.validation.bodies import validate
from gateway.dispatch.adapter_upload import uploading
from gateway.dispatch.link import WorkerLink
from readiness.changes.adapters import why_no_adapters
from readiness.refusals import ControlError
from tidegate.runtime.errors import ApiError, json_response
from tidegate.runtime.guard import BodyLimits, announced_size, body_in_pieces
from tidegate.transfer.adapter_files import MOST_BYTES

PUSH_ADAPTER = "/push_lora_adapter"
_PARAMETERS = [query_parameter(name, type="string") for name in ("lora_name", "weight_version")]


class PushQuery(ControlBody):
    lora_name: Label
    weight_version: Label | None = None


def push_route(as_call: AsCall) -> Endpoint:
    """Its body is passed on as it arrives, so --max-body-size doesn't apply."""
    return Endpoint("POST", PUSH_ADAPTER, partial(_push, as_call), parameters=_PARAMETERS)


async def _push(as_call: AsCall, request: Request) -> Response:
    call = as_call(request)
    check_query(request, _PARAMETERS)
    query = validate(PushQuery, dict(request.query_params))
    limits = BodyLimits(MOST_BYTES, call.settings.body_timeout)
    size = announced_size(request, limits)
    try:
        link = await _choose_holder(call.control)
        async with uploading(link, body_in_pieces(request, limits), size) as url:
            loaded = await load_adapter(
                call, query.lora_name, upload=url, version=query.weight_version
            )
    except ControlError as error:
        raise as_api_error(error) from error
    return json_response({"lora_name": loaded.name, "weight_version": loaded.version})


async def _choose_holder(control: ControlService) -> WorkerLink:
    """At random, so that a push that is tried again can avoid a worker that hangs."""
    if cause := why_no_adapters(await control.members()):
        raise ApiError(400, cause, code="adapters_not_enabled")
    links = [link for link in control.workers.links.values() if link.report]
    if not links:
        raise ApiError(503, "this gateway has no link to a worker", code="no_workers")
    return random.choice(links)
