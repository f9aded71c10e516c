"""Routes that describe themselves, and the /openapi.json that is generated from them."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}


class Endpoint(Route):
    def __init__(
        self,
        methods: str,
        path: str,
        handler: Callable[..., Any],
        *,
        body: type[BaseModel] | None = None,
        parameters: Sequence[dict[str, Any]] = (),
        other_responses: dict[str, str] | None = None,
    ) -> None:
        """`methods` are separated by spaces. `other_responses` are descriptions by status."""
        super().__init__(path, handler, methods=methods.split())
        self.body = body
        self.parameters = parameters
        self.other_responses = other_responses or {}


def query_parameter(name: str, **schema: object) -> dict[str, Any]:
    return {"name": name, "in": "query", "schema": schema}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


def describe(groups: Mapping[str, list[Endpoint]]) -> dict[str, Any]:
    models: list[type[BaseModel]] = [Error]
    paths: dict[str, dict[str, Any]] = {}
    for tag, endpoints in groups.items():
        for endpoint in endpoints:
            methods = (endpoint.methods or set()) - {"HEAD"}
            operation = _operation(endpoint, tag)
            operations = paths.setdefault(endpoint.path_format, {})
            operations |= {method.lower(): operation for method in methods}
            if endpoint.body:
                models.append(endpoint.body)
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tidegate", "version": version("tidegate")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, tag: str) -> dict[str, Any]:
    responses = {
        "200": {"description": "Success"},
        "default": {"description": "Failure", "content": _content(Error)},
    }
    for status, description in endpoint.other_responses.items():
        responses[status] = {"description": description}
    operation = {
        "tags": [tag],
        "parameters": endpoint.parameters,
        "security": [] if tag == "probes" else [{"key": []}, {}],
        "responses": responses,
    }
    if endpoint.body:
        required = any(field.is_required() for field in endpoint.body.model_fields.values())
        operation["requestBody"] = {"required": required, "content": _content(endpoint.body)}
    return operation


def _content(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
