"""The control routes that other servers lack, for the `tidegate` command and `TrainerClient`."""

from typing import Annotated

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.bodies import ControlBody, Label, Lease, UpdateCall, read_body
from gateway.api.control.service import ControlService
from gateway.api.endpoint import Endpoint
from gateway.api.validation.bodies import Whole
from gateway.settings import GatewaySettings
from tidegate.runtime.errors import json_response


class RenewRequest(ControlBody):
    update_id: Annotated[int, Whole]
    lease: Lease


class DrainRequest(ControlBody):
    worker: Label
    undo: bool = False


def tidegate_routes(control: ControlService, settings: GatewaySettings) -> list[Endpoint]:
    async def renew_update(request: Request) -> Response:
        body = read_body(request, RenewRequest, settings)
        await control.renew_update(body.update_id, body.lease)
        return json_response({"message": "the update is open"})

    async def cancel_update(request: Request) -> Response:
        await control.cancel_update(read_body(request, UpdateCall, settings).update_id)
        return json_response({"message": "no update is open"})

    async def drain_worker(request: Request) -> Response:
        body = read_body(request, DrainRequest, settings)
        await control.set_drained(body.worker, not body.undo)
        return json_response({"worker": body.worker, "drained": not body.undo})

    return [
        Endpoint("POST", "/drain_worker", drain_worker, body=DrainRequest),
        Endpoint("POST", "/renew_weight_update", renew_update, body=RenewRequest),
        Endpoint("POST", "/cancel_weight_update", cancel_update, body=UpdateCall),
    ]
