"""/openapi.json, generated from the routes and from the models that validate their bodies."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from gateway.api import schemas
from readiness.records import PauseMode

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": schemas.ChatRequest,
    "/v1/completions": schemas.CompletionRequest,
    "/inference/v1/generate": schemas.GenerateRequest,
    "/tokenize": schemas.TokenizeRequest,
    "/detokenize": schemas.DetokenizeRequest,
    "/abort_requests": schemas.AbortRequest,
    "/update_weights_from_disk": schemas.DiskUpdateRequest,
    "/init_weight_transfer_engine": schemas.InitTransferRequest,
    "/update_weights": schemas.PartRequest,
    "/finish_weight_update": schemas.FinishRequest,
    "/cancel_weight_update": schemas.UpdateCall,
    "/update_weight_version": schemas.RelabelRequest,
}
_PARAMETERS = {
    "/pause": [
        {
            "name": "mode",
            "in": "query",
            "schema": {"enum": get_args(PauseMode), "default": "abort"},
        },
        {"name": "clear_cache", "in": "query", "schema": {"type": "boolean", "default": True}},
    ],
    "/metrics": [
        {
            "name": "scope",
            "in": "query",
            "schema": {"enum": ["fleet", "gateway"], "default": "fleet"},
        }
    ],
    "/v1/models/{id}": [
        {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    ],
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


def describe(groups: Mapping[str, list[Route]]) -> dict[str, Any]:
    models = [(model, "validation") for model in [*_BODIES.values(), Error]]
    _, definitions = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    paths: dict[str, Any] = {}
    for tag, routes in groups.items():
        for route in routes:
            operation: dict[str, Any] = {
                "tags": [tag],
                "parameters": _PARAMETERS.get(route.path_format, []),
                "security": [] if tag == "probes" else [{"key": []}, {}],
                "responses": {
                    "200": {"description": "Success"},
                    "default": {"description": "Failure", **_json(Error)},
                },
            }
            if route.path == "/ready":
                operation["responses"]["503"] = {"description": "Not ready, with the reason"}
            if model := _BODIES.get(route.path):
                required = any(field.is_required() for field in model.model_fields.values())
                operation["requestBody"] = {"required": required, **_json(model)}
            paths[route.path_format] = {
                method.lower(): operation for method in (route.methods or set()) - {"HEAD"}
            }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tidegate", "version": version("tidegate")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {
        "content": {
            "application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}
        }
    }
