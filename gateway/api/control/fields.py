"""A control call honours or refuses every field, since a dropped one would mean its default.

Other servers' fields that can change nothing here are listed as harmless, beside their routes.
"""

from collections.abc import Collection, Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.bodies import read_body, why_unknown
from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.validation.bodies import Body, bad
from gateway.settings import GatewaySettings

_LONGEST_NAME = 80


def harmless(*names: str) -> list[dict[str, Any]]:
    return [query_parameter(name) | {"description": "Has no effect"} for name in names]


def refusing_other_fields(endpoint: Endpoint, settings: GatewaySettings) -> Endpoint:
    """A body's model checks its own fields. With none, the body may hold the query's."""
    names = [parameter["name"] for parameter in endpoint.parameters]
    lists = [each["name"] for each in endpoint.parameters if each["schema"].get("type") == "array"]

    async def handler(request: Request) -> Response:
        query = request.query_params
        refuse_unknown(query, names, place="query parameter")
        for name in query.keys() - lists:
            if len(set(query.getlist(name))) > 1:
                raise bad(name, "is given twice, with different values")
        if not endpoint.body:
            refuse_unknown(read_body(request, Body, settings).other_fields, names)
        response: Response = await endpoint.endpoint(request)
        return response

    return Endpoint(
        " ".join(endpoint.methods or ()),
        endpoint.path,
        handler,
        body=endpoint.body,
        parameters=endpoint.parameters,
        other_responses=endpoint.other_responses,
    )


def read_parameters(request: Request, settings: GatewaySettings) -> dict[str, object]:
    """vLLM reads only the query, but a caller who puts a field in the body means it too."""
    given = read_body(request, Body, settings).other_fields
    for name, value in request.query_params.items():
        if given.get(name) is not None and str(given[name]).lower() != value.lower():
            raise bad(name, "differs between the query and the body")
    return given | dict(request.query_params)


def refuse_unknown(
    given: Iterable[str], known: Collection[str], *, within: str = "", place: str = "field"
) -> None:
    for name in given:
        if name not in known:
            param = f"{within}.{name}" if within else name
            raise bad(param[:_LONGEST_NAME], why_unknown(known, place))
