"""/routes, where an operator makes, reads and deletes splits. They are the whole gateway's."""

from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.fields import ControlBody, read_body, refusing_other_fields
from gateway.api.control.statuses import as_api_error
from gateway.api.endpoint import ID_PARAMETER, Endpoint
from gateway.api.splits.checks import check_name, check_split
from gateway.api.splits.shared import Change
from gateway.api.splits.table import Split, SplitTable
from gateway.api.state import Gateway
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.model_names import quoted
from readiness.refusals import ControlError
from tidegate.runtime.errors import ApiError, json_response

_MOST_SIDES = 32

_ModelName = Annotated[str, Field(min_length=1, max_length=1024)]
_Weight = Annotated[float, Field(ge=0, le=1e9)]


class RouteBody(ControlBody):
    models: Annotated[dict[_ModelName, _Weight], Field(min_length=1, max_length=_MOST_SIDES)]


def split_endpoints(gateway: Gateway) -> list[Endpoint]:
    async def record(change: Change) -> SplitTable:
        try:
            return await gateway.splits.record(change)
        except ControlError as error:
            raise as_api_error(error) from error

    async def list_all(request: Request) -> Response:
        return json_response({"routes": describe_splits(gateway)})

    async def get(request: Request) -> Response:
        split = _named(request.path_params["name"], gateway.splits.table)
        return json_response(_describe(split, gateway))

    async def put(request: Request) -> Response:
        name = request.path_params["name"]
        check_name(name)
        given = read_body(request, RouteBody, gateway.settings).models
        weights = {model: int(each) if each % 1 == 0 else each for model, each in given.items()}
        await gateway.catalogs.find_new_adapters(gateway.catalogs.of_the_gateway())

        def change(table: SplitTable, now: int) -> SplitTable:
            check_split(name, weights, table, gateway.catalogs.of_the_gateway())
            return table.with_weights(name, weights, now)

        return json_response(_describe((await record(change)).live[name], gateway))

    async def delete(request: Request) -> Response:
        name = request.path_params["name"]

        def change(table: SplitTable, now: int) -> SplitTable:
            return table.with_weights(_named(name, table).name, {}, now)

        await record(change)
        return json_response({"name": name, "deleted": True})

    one = "/routes/{name:path}"  # a model's name may hold a slash
    parameters = [ID_PARAMETER | {"name": "name"}]
    endpoints = [
        Endpoint("GET", "/routes", list_all),
        Endpoint("GET", one, get, parameters=parameters),
        Endpoint("PUT", one, put, body=RouteBody, parameters=parameters),
        Endpoint("DELETE", one, delete, parameters=parameters),
    ]
    return [refusing_other_fields(endpoint, gateway.settings) for endpoint in endpoints]


def describe_splits(gateway: Gateway) -> list[dict[str, Any]]:
    return [_describe(split, gateway) for split in gateway.splits.table.live.values()]


def _describe(split: Split, gateway: Gateway) -> dict[str, Any]:
    catalog = gateway.catalogs.of_the_gateway()
    return {
        "name": split.name,
        "models": {side.model: side.weight for side in split.sides},
        "sides": [
            {"model": side.model, "share": side.share, "state": _state_of(side.model, catalog)}
            for side in split.sides
        ],
    }


def _named(name: str, table: SplitTable) -> Split:
    if name not in table.live:
        raise ApiError(404, f"there is no route {quoted(name)}", code="route_not_found")
    return table.live[name]


def _state_of(model: str, catalog: Catalog) -> str:
    named = catalog.find_if_there(model)
    if not named:
        return "not_ready" if catalog.knows(model) else "missing"
    return "ready" if named.fleet in catalog.ready else "not_ready"
