"""A request for a split starts again on another side, if its own fails it before any reply."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.types import Message, Scope, Send

from gateway.api.fleet import Fleet
from gateway.api.splits.metrics import SplitMetrics
from gateway.api.validation.side_choice import Chosen, SideChoice
from gateway.dispatch.request import LiveRequest
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.request")

# The 503s that don't say that a side isn't ready. One side's backlog must not spill onto another.
_NOT_FOR_ANOTHER_SIDE = ("overloaded", "draining", "store_unavailable", "store_full")
_GIVE_TOKEN_IDS = ("/tokenize", "/v1/chat/completions/render")


def side_choice_of(scope: Scope) -> SideChoice:
    state = scope["state"]
    if "side_choice" not in state:
        state["side_choice"] = SideChoice(
            demands_version=any(
                name == b"x-tidegate-weight-version" for name, _ in scope["headers"]
            ),
            gives_token_ids=scope["path"] in _GIVE_TOKEN_IDS,
        )
    choice: SideChoice = state["side_choice"]
    return choice


def chosen_side(scope: Scope) -> Chosen | None:
    choice: SideChoice | None = scope["state"].get("side_choice")
    return choice.chosen if choice else None


class Attempts:
    """Those of one call. Each is a `LiveRequest` of its own, and only the last is accounted for."""

    def __init__(self, scope: Scope, fleets: Mapping[str, Fleet], metrics: SplitMetrics) -> None:
        self._scope = scope
        self._fleets = fleets
        self._metrics = metrics
        self._choice = side_choice_of(scope)
        self._body: bytes | None = scope["state"]["body"]  # until the reply has begun
        self._goes_on = False

    async def run(self, attempt: Callable[[Send], Awaitable[None]], send: Send) -> None:
        def send_reply(message: Message) -> Awaitable[None]:
            self._body = None
            return send(message)

        while True:
            try:
                return await attempt(send_reply)
            except ApiError:
                if not self._goes_on:
                    raise
            self._scope["state"]["body"] = self._body

    def begin(self, request: LiveRequest) -> None:
        self._goes_on = False
        self._choice.chosen = None
        self._choice.reply_id = request.ids[-1]
        request.has_elsewhere_to_go = self._is_another_side_ready

    def end(self, request: LiveRequest, status: int, code: str | None) -> bool:
        """Whether another attempt follows."""
        chosen = self._choice.chosen
        if not chosen:
            return False
        is_not_ready = status == 503 and code not in _NOT_FOR_ANOTHER_SIDE
        is_unloaded = code == "model_not_found"
        self._goes_on = (is_not_ready or is_unloaded) and self._is_another_side_ready()
        if self._goes_on:
            self._choice.passed_over |= {chosen.side}
            self._metrics.count_yield(chosen.split, chosen.side)
            fields = {"request_id": request.ids[0], "model": chosen.side, "code": code}
            log.info("trying another side of the route", extra={"fields": fields})
            return True
        if chosen.own_side != chosen.side:
            self._metrics.count_yield(chosen.split, chosen.own_side)
        self._metrics.count_request(chosen, request, status, ended_at=time.monotonic())
        return False

    def _is_another_side_ready(self) -> bool:
        chosen = self._choice.chosen
        if not chosen or self._body is None:
            return False
        return any(self._fleets[name].offer.is_ready for name in chosen.other_fleets)
