"""The fields of control calls. Each is honoured or refused, since a dropped one means its default.

Other servers' fields that can change nothing here are listed as harmless, beside their routes.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.endpoint import Endpoint, query_parameter
from gateway.api.validation.bodies import AllowsFloat, Body, bad, load_json, validate
from gateway.settings import GatewaySettings
from readiness.records import Announced

B = TypeVar("B", bound=Body)

Label = Annotated[str, Field(min_length=1, max_length=256)]
RenewWithin = Annotated[float, Field(ge=1, le=3600)]  # the seconds of a `lease`
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]
Host = Annotated[str, Field(min_length=1, max_length=255)]
Port = Annotated[int, Field(ge=1, le=65535), AllowsFloat]
Rank = Annotated[int, Field(ge=1, le=65535), AllowsFloat]
Shapes = list[list[Annotated[int, Field(ge=0, lt=2**31), AllowsFloat]]]

FLOAT_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
_LONGEST_NAME = 80


class ControlBody(Body):
    """It refuses a field that it doesn't know."""

    model_config = ConfigDict(extra="forbid")
    harmless: ClassVar[tuple[str, ...]] = ()  # other servers' fields, which change nothing here

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        for name in given:
            if name not in known and name not in cls.harmless:
                # Unlike a plain ValueError, this says where the field is in a nested body.
                context = {"error": _why_unknown(known)}
                raise ValidationError.from_exception_data(
                    cls.__name__,
                    [{"type": "value_error", "loc": (name,), "input": None, "ctx": context}],
                )
        return {name: value for name, value in given.items() if name in known}


class UpdateCall(ControlBody):
    update_id: Annotated[int, AllowsFloat] | None = None


def read_body(request: Request, model: type[B], settings: GatewaySettings) -> B:
    """A call may come with no body at all."""
    body = request.state.body
    is_empty = body.strip() in (b"", b"null")
    return validate(model, {} if is_empty else load_json(body, settings.max_json_depth))


def harmless(*names: str) -> list[dict[str, Any]]:
    return [query_parameter(name) | {"description": "Has no effect"} for name in names]


def refusing_other_fields(endpoint: Endpoint, settings: GatewaySettings) -> Endpoint:
    """A body's model checks its own fields. With none, the body may hold the query's."""
    names = [parameter["name"] for parameter in endpoint.parameters]

    async def handler(request: Request) -> Response:
        check_query(request, endpoint.parameters)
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


def check_query(request: Request, parameters: Sequence[dict[str, Any]]) -> None:
    query = request.query_params
    refuse_unknown(query, [each["name"] for each in parameters], place="query parameter")
    lists = [each["name"] for each in parameters if each["schema"].get("type") == "array"]
    for name in query.keys() - lists:
        if len(set(query.getlist(name))) > 1:
            raise bad(name, "is given twice, with different values")


def refuse_unknown(
    given: Iterable[str], known: Collection[str], *, within: str = "", place: str = "field"
) -> None:
    for name in given:
        if name not in known:
            param = f"{within}.{name}" if within else name
            raise bad(param[:_LONGEST_NAME], _why_unknown(known, place))


def _why_unknown(known: Collection[str], place: str = "field") -> str:
    return f"unknown {place}; this call takes {', '.join(known) or 'none'}"


def check_backend(param: str, backend: str | None, workers_backend: str) -> None:
    if backend == "nccl" and workers_backend != "nccl":
        raise bad(
            param,
            "nccl needs workers on CUDA; use gloo, a checkpoint's folder or tidegate.TrainerClient",
        )


def announced_tensors(
    names: list[str],
    dtypes: list[str],
    shapes: list[list[int]],
    checksums: list[int] | None = None,
    *,
    dtypes_param: str,
) -> tuple[Announced, ...]:
    sums: list[int | None] = list(checksums or ()) or [None] * len(names)
    if not names or not len(names) == len(dtypes) == len(shapes) == len(sums):
        owner, _, field = dtypes_param.rpartition(".")
        raise bad(
            owner or None, f"names, {field} and shapes must be lists of one length, and not empty"
        )
    tensors = []
    for name, given_dtype, shape, checksum in zip(names, dtypes, shapes, sums, strict=True):
        dtype = given_dtype.removeprefix("torch.")
        if dtype not in FLOAT_WIDTHS:
            known = ", ".join(FLOAT_WIDTHS)
            raise bad(dtypes_param, f"tensor {name[:200]} has type {dtype[:40]}; expected {known}")
        tensors.append(Announced(name, dtype, tuple(shape), checksum))
    return tuple(tensors)
