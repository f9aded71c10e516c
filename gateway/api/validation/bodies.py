"""From a body's bytes to its model, or to a 400 that names the cause."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
)
from pydantic_core import CoreSchema

from gateway.text.json_size import excess_of
from tidegate.runtime.errors import ApiError

M = TypeVar("M", bound=BaseModel)


def _stop_at_first_error(schema: object) -> None:
    """In every list and dict, since an error for each of a million items takes a gigabyte."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for inner in schema:
            _stop_at_first_error(inner)


class Body(BaseModel):
    # These models also generate /openapi.json. Null stands for "not given" in an optional field.
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @property
    def other_fields(self) -> dict[str, Any]:
        return self.model_extra or {}

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema


def as_int_if_whole(value: object) -> object:
    """Some clients write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


AllowsFloat = BeforeValidator(as_int_if_whole)
Count = Annotated[int, Field(ge=0), AllowsFloat]
Positive = Annotated[int, Field(ge=1), AllowsFloat]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), AllowsFloat]


def or_string(kind: Any, expand: Callable[[str], object]) -> BeforeValidator:
    """For a field of type `kind`, in which a string is short for what `expand` makes of it."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | kind,
    )


def bad(param: str | None, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}" if param else problem, param, code)


def unsupported(param: str, advice: str) -> ApiError:
    return bad(param, f"not supported; {advice}", "unsupported_parameter")


def load_json(body: bytes, max_depth: int) -> dict[str, Any]:
    try:
        # Windows PowerShell saves text as UTF-16.
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            body = body.decode("utf-16").encode()
        if excess := excess_of(body):
            raise bad(None, f"the body has {excess}")
        value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise bad(None, _why_not_json(body, error)) from None
    if not isinstance(value, dict):
        raise bad(None, "the body must be a JSON object")
    could_be_too_deep = body.count(b"[") + body.count(b"{") > max_depth
    if could_be_too_deep and _is_deeper_than(value, max_depth):
        raise bad(None, f"the body is nested deeper than the limit of {max_depth}")
    return value


def validate(model: type[M], fields: dict[str, Any]) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        steps = [f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in error["loc"]]
        problem = "expected an object" if error["type"] == "model_type" else error["msg"]
        raise bad("".join(steps).lstrip("."), problem.removeprefix("Value error, ")) from None


def _is_deeper_than(value: object, depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(depth):
        below = []
        for node in level:
            items = node.values() if isinstance(node, dict) else node
            # Most long lists are of token ids, which their set of types rules out quickly.
            if not {dict, list}.isdisjoint(map(type, items)):
                below += [item for item in items if isinstance(item, dict | list)]
        level = below
    return bool(level)


def _why_not_json(body: bytes, error: ValueError) -> str:
    if not body.strip():
        return "the body is empty; expected a JSON object"
    if body.startswith(b"\x1f\x8b"):
        return "the body is compressed with gzip; send plain JSON"
    try:
        body.decode()
    except UnicodeDecodeError as undecodable:
        return f"the body is not UTF-8: see byte {undecodable.start}"
    return f"the body is not valid JSON: {error}"
