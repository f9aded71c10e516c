"""The control routes that other servers lack, for the `tidegate` command and `TrainerClient`."""

from typing import Annotated

from gateway.api.control.calls import Call, Json, RouteTable
from gateway.api.control.fields import ControlBody, Label, Location, RenewWithin, UpdateCall
from gateway.api.validation.bodies import AllowsFloat

routes = RouteTable()


class RenewRequest(ControlBody):
    update_id: Annotated[int, AllowsFloat]
    lease: RenewWithin


class SaveRequest(ControlBody):
    path: Location


class DrainRequest(ControlBody):
    worker: Label
    undo: bool = False


@routes.add("POST", "/renew_weight_update", body=RenewRequest)
async def renew_update(call: Call) -> Json:
    body = call.body(RenewRequest)
    await call.control.renew_update(body.update_id, body.lease)
    return {"message": "the update is open"}


@routes.add("POST", "/cancel_weight_update", body=UpdateCall)
async def cancel_update(call: Call) -> Json:
    await call.control.cancel_update(call.body(UpdateCall).update_id)
    return {"message": "no update is open"}


@routes.add("POST", "/drain_worker", body=DrainRequest)
async def drain_worker(call: Call) -> Json:
    body = call.body(DrainRequest)
    await call.control.set_drained(body.worker, not body.undo)
    return {"worker": body.worker, "drained": not body.undo}


@routes.add("POST", "/save_weights", body=SaveRequest)
async def save(call: Call) -> Json:
    saved = await call.control.save(call.body(SaveRequest).path)
    return {"path": saved.path, "weight_version": saved.version, "worker": saved.worker}
