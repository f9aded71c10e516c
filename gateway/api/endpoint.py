"""A route that also says how it appears in /openapi.json."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel
from starlette.routing import Route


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
