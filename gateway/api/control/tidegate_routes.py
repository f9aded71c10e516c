"""The control routes that other servers lack, for the `tidegate` command and `TrainerClient`."""

from functools import partial
from typing import Annotated
from urllib.parse import urlencode

import httpx
from pydantic import TypeAdapter
from starlette.responses import Response

from gateway.api.control import conditions
from gateway.api.control.calls import Call, Json, RouteTable
from gateway.api.control.fields import ControlBody, Label, Location, RenewWithin, UpdateCall
from gateway.api.control.service import as_ms
from gateway.api.endpoint import query_parameter
from gateway.api.validation.bodies import AllowsFloat
from gateway.dispatch.link import WorkerLink
from readiness.changes import drains, saves, updates
from readiness.records import WeightsId
from readiness.refusals import Unavailable
from tidegate.runtime.errors import ApiError

routes = RouteTable()

_SAMPLE_SECONDS = 10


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
    await call.control.view.record(updates.renew_update, body.update_id, as_ms(body.lease))
    return {"message": "the update is open"}


@routes.add("POST", "/cancel_weight_update", body=UpdateCall)
async def cancel_update(call: Call) -> Json:
    await call.control.apply(updates.cancel_update, call.body(UpdateCall).update_id)
    return {"message": "no update is open"}


@routes.add("POST", "/drain_worker", body=DrainRequest)
async def drain_worker(call: Call) -> Json:
    body = call.body(DrainRequest)
    change = drains.undrain_worker if body.undo else drains.drain_worker
    await call.control.apply(change, body.worker)
    return {"worker": body.worker, "drained": not body.undo}


@routes.add("POST", "/save_weights", body=SaveRequest)
async def save(call: Call) -> Json:
    """One worker writes the live weights, and the fleet records where."""
    path = call.body(SaveRequest).path
    view = call.control.view
    # Without Redis the save could not be recorded, so that fails before anything is written.
    intent = await view.record(lambda fleet: fleet.intent)
    fleet = await view.until(partial(conditions.is_applied, intent))
    weights = fleet.intent.weights
    links = [call.control.workers.links.get(report.id) for report in saves.savers(fleet)]
    link = next((each for each in links if each and each.report), None)
    if not link:
        raise Unavailable("this gateway has no link to a worker that holds the weights")
    folder = await _save_on(link, weights, path)
    recorded = await view.record(saves.record_save, weights, folder)
    await view.until(partial(conditions.is_applied, recorded))
    view.check_kept()
    return {"path": folder.path, "weight_version": weights.version, "worker": link.id}


@routes.add("GET", "/weight_sample", parameters=[query_parameter("name", type="string")])
async def weight_sample(call: Call) -> Response:
    """A tensor's shape and first values, by which a trainer knows its adapter's base."""
    weights = (await call.control.intent()).weights
    query = urlencode({"name": call.parameters().get("name", "")})
    path = f"/weights/{weights.generation}/{weights.fingerprint}/sample?{query}"
    for link in [link for link in call.control.workers.links.values() if link.report]:
        if sample := await link.client.try_get(path, _SAMPLE_SECONDS):
            return Response(sample, media_type="application/json")
    raise Unavailable("this gateway has no link to a worker that can give the weights")


async def _save_on(link: WorkerLink, weights: WeightsId, path: str) -> saves.SavedFolder:
    """The worker's own status is passed on, as by a proxy."""
    try:
        response = await link.client.save(weights, path)
    except httpx.HTTPError as error:
        message = f"worker {link.id} was lost while it saved, so {path} may be incomplete"
        raise ApiError(502, message) from error
    if response.is_error:
        cause = response.json()["error"]["message"]
        raise ApiError(response.status_code, f"nothing was saved: worker {link.id}: {cause}")
    return TypeAdapter(saves.SavedFolder).validate_json(response.content)
