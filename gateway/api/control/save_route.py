"""POST /save_weights: one worker writes the live weights, and the fleet records where."""

from functools import partial

import httpx
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control import conditions
from gateway.api.control.bodies import ControlBody, Location, read_body
from gateway.api.control.fields import refusing_other_fields
from gateway.api.endpoint import Endpoint
from gateway.dispatch.workers import Workers
from gateway.settings import GatewaySettings
from readiness import changes
from readiness.changes import Refused, SavedFolder, Snapshot
from tidegate.runtime.errors import json_response


class SaveRequest(ControlBody):
    path: Location


def save_route(workers: Workers, settings: GatewaySettings) -> Endpoint:
    view = workers.view

    async def save(request: Request) -> Response:
        body = read_body(request, SaveRequest, settings)
        # Without Redis the save could not be recorded, so that fails before anything is written.
        intent = await view.record(lambda fleet: fleet.intent)
        fleet = await view.until(partial(conditions.is_applied, intent))
        weights = fleet.intent.weights
        worker, saved = await _have_a_worker_save(workers, fleet, body.path)
        recorded = await view.record(lambda fleet: changes.record_save(fleet, weights, saved))
        await view.until(partial(conditions.is_applied, recorded))
        view.check_kept()
        return json_response(
            {"path": saved.path, "weight_version": weights.version, "worker": worker}
        )

    endpoint = Endpoint("POST", "/save_weights", save, body=SaveRequest)
    return refusing_other_fields(endpoint, settings)


async def _have_a_worker_save(
    workers: Workers, fleet: Snapshot, path: str
) -> tuple[str, SavedFolder]:
    """Returns its id too."""
    links = [workers.links.get(report.id) for report in changes.savers(fleet)]
    link = next((each for each in links if each and each.report), None)
    if not link:
        raise Refused(503, "this gateway has no link to a worker that holds the weights")
    try:
        response = await link.client.save(fleet.intent.weights, path)
    except httpx.HTTPError as error:
        message = f"worker {link.id} was lost while it saved, so {path} may be incomplete"
        raise Refused(502, message) from error
    if response.is_error:
        cause = response.json()["error"]["message"]
        raise Refused(response.status_code, f"nothing was saved: worker {link.id}: {cause}")
    return link.id, TypeAdapter(SavedFolder).validate_json(response.content)
