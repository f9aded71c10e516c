"""What a control route's handler is given, and how a table of handlers becomes routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.fields import read_body, refusing_other_fields
from gateway.api.control.service import ControlService
from gateway.api.control.statuses import as_api_error
from gateway.api.endpoint import Endpoint
from gateway.api.validation.bodies import Body, bad
from gateway.settings import GatewaySettings
from readiness.records import WeightsId
from readiness.refusals import ControlError
from tidegate.protocol.commands import SOLE_CALLER
from tidegate.runtime.errors import ApiError, json_response

B = TypeVar("B", bound=Body)
Json = dict[str, object]

_SENDER_HEADER = "x-tidegate-client"
_LONGEST_SENDER = 200


@dataclass(frozen=True, slots=True)
class Call:
    request: Request
    control: ControlService  # of the fleet that is called
    settings: GatewaySettings  # that fleet's
    other_fleets_with: Callable[[str], Awaitable[list[str]]]  # those that answer to a name

    def body(self, model: type[B]) -> B:
        return read_body(self.request, model, self.settings)

    async def large_body(self) -> dict[str, Any]:
        """A list may have tens of thousands of tensors, and tokens must flow while it is read."""
        body = await asyncio.to_thread(self.body, Body)
        return body.other_fields

    def parameters(self) -> dict[str, object]:
        """vLLM reads only the query, but a caller who puts a field in the body means it too."""
        given = self.body(Body).other_fields
        for name, value in self.request.query_params.items():
            if given.get(name) is not None and str(given[name]).lower() != value.lower():
                raise bad(name, "differs between the query and the body")
        return given | dict(self.request.query_params)

    @property
    def sender(self) -> str:
        """Who has sent it, in words for /status and the history. It proves nothing."""
        text = self.request.headers.get(_SENDER_HEADER) or _describe_sender(self.request)
        # Starlette reads headers as Latin-1, and clients that send more than ASCII send UTF-8.
        text = text[:_LONGEST_SENDER].encode("latin-1", errors="replace").decode(errors="replace")
        # It is shown in terminals, which act on control characters.
        return "".join(letter if letter.isprintable() else " " for letter in text)


AsCall = Callable[[Request], Call]  # finds the fleet that is called, or raises ApiError
Handler = Callable[[Call], Awaitable[Json | Response]]


@dataclass(frozen=True, slots=True)
class _Route:
    handler: Handler
    methods: str
    path: str
    body: type[Body] | None
    parameters: Sequence[dict[str, Any]]

    def bind(self, as_call: AsCall, settings: GatewaySettings) -> Endpoint:
        async def answer(request: Request) -> Response:
            try:
                reply = await self.handler(as_call(request))
            except ControlError as error:
                raise as_api_error(error) from error
            return reply if isinstance(reply, Response) else json_response(reply)

        route = Endpoint(
            self.methods, self.path, answer, body=self.body, parameters=self.parameters
        )
        return refusing_other_fields(route, settings)


class RouteTable(list[_Route]):
    """Handlers that serve any fleet."""

    def add(
        self,
        methods: str,
        *paths: str,
        body: type[Body] | None = None,
        parameters: Sequence[dict[str, Any]] = (),
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.extend(_Route(handler, methods, path, body, parameters) for path in paths)
            return handler

        return register


def commit_reply(call: Call, weights: WeightsId) -> Json:
    """A base model has other end tokens than the fleet, so its caller is told whose apply."""
    kept = ["chat_template", "end_tokens", "sampling_defaults"]
    if weights.kept_tower:
        kept.append("vision_tower")
    if call.control.view.intent.adapters:
        kept.append("adapters")
    return {"weight_version": weights.version, "kept": kept}


def with_success(handler: Callable[[Call], Awaitable[Json]]) -> Handler:
    """SGLang's replies say whether they succeeded, and so do its errors."""

    async def answer(call: Call) -> Json:
        try:
            return {"success": True, **await handler(call)}
        except (ControlError, ApiError) as raised:
            error = raised if isinstance(raised, ApiError) else as_api_error(raised)
            raise _Failure(error.status, error.message, error.param, error.code) from None

    return answer


class _Failure(ApiError):
    def response(self) -> Response:
        details = self.details()
        words = details["message"]  # its routes for adapters call them `error_message`
        body = {"success": False, "message": words, "error_message": words, "error": details}
        return json_response(body, self.status, self.headers)


def _describe_sender(request: Request) -> str:
    caller = request.state.access.caller
    words = []
    if caller is not SOLE_CALLER:
        words.append(f"{caller.name} at")
    words.append(request.client.host if request.client else "an unknown address")
    if agent := request.headers.get("user-agent"):
        words.append(f"({agent})")
    return " ".join(words)
