"""One call under an episode. Nothing of its output reaches the agent before it is recorded."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Self, TypeVar

import orjson
from starlette.types import Scope

from gateway.api.state import Gateway
from gateway.api.stored.episode_records import Call, Earlier, Episode, tag_of
from gateway.api.turns.records import arrival_of, call_of, with_what_is_recorded
from gateway.api.validation.episode import EarlierCall, EarlierWanted, InEpisode, Note
from gateway.dispatch import routing
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.workers import Workers
from gateway.text.codec import ServedModel
from gateway.valid_request import ValidRequest
from tidegate.runtime.errors import ApiError

T = TypeVar("T")


class EpisodeCall:
    """Its methods raise ApiError."""

    def __init__(self, gateway: Gateway, episode: Episode, scope: Scope) -> None:
        self._gateway = gateway
        self._episode = episode
        self._scope = scope
        self._arrival = arrival_of(scope, episode)
        self._opened_at = time.monotonic()
        self._earlier: Earlier | None = None
        self._recorded: list[Call] = []

    @classmethod
    async def open(cls, gateway: Gateway, scope: Scope, request: LiveRequest | None = None) -> Self:
        """Afterwards, the scope's catalog has the episode's fleet and terms."""
        state = scope["state"]
        if request:  # first, so that no DELETE can come between the episode's check and this
            request.ids.insert(1, tag_of(state["episode_id"]))
        episode = await gateway.episodes.open(state["episode_id"])
        state["fleet"] = episode.fleet
        state["fixed_name"] = episode.terms.model
        state["episode"] = InEpisode(episode.terms.sampling, bool(episode.terms.model))
        return cls(gateway, episode, scope)

    async def parse(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Once more, if the first attempt asks for the call that its body goes on from."""
        try:
            return await attempt()
        except EarlierWanted as wanted:
            wanted.__traceback__ = None  # whose frames hold it, and the whole request
            (keys,) = wanted.args
        earlier = self._earlier = await self._gateway.episodes.find(self._episode, keys)
        found = earlier and EarlierCall(keys[earlier.position], earlier.tokens, _note_of(earlier))
        state = self._scope["state"]
        state["episode"] = replace(state["episode"], has_looked=True, earlier=found)
        return await attempt()

    def within_budget(self, valid: ValidRequest) -> ValidRequest:
        left = self._episode.tokens_left
        if left is None:
            return valid
        if left < valid.n:
            message = f"n: the episode's budget has only {left} tokens left"
            raise ApiError(400, message, "n", "episode_budget_spent")
        most = min(valid.sampling.max_tokens, left // valid.n)
        least = min(valid.sampling.min_tokens, most)
        return valid._replace(sampling=replace(valid.sampling, max_tokens=most, min_tokens=least))

    def begin(
        self, request: LiveRequest, valid: ValidRequest, model: ServedModel, workers: Workers
    ) -> None:
        """`valid` is what the agent has asked for, and is to see."""
        settings = self._gateway.fleets[valid.fleet].settings
        valid = with_what_is_recorded(valid, model.card, settings)
        request.begin(valid, model, workers, None, self._worker_with_the_ids(valid, model, workers))
        for choice in request.output.choices:
            choice.logprobs = {}

    async def generate(self, request: LiveRequest) -> None:
        timer = None
        if self._episode.seconds_left is not None:
            left = self._episode.seconds_left - (time.monotonic() - self._opened_at)
            timer = asyncio.get_running_loop().call_later(left, _end_for_lack_of_time, request)
        try:
            await request.until_ended()
        finally:
            if timer:
                timer.cancel()

    async def record(self, request: LiveRequest) -> None:
        calls = [
            call_of(choice, request, self._arrival, self._earlier)
            for choice in request.output.choices
        ]
        await self._gateway.episodes.record(self._episode, *calls)
        self._recorded = calls

    async def abandon(self) -> None:
        """Its reply has not gone out, and won't."""
        if self._recorded:
            await self._gateway.episodes.abandon(self._episode, *self._recorded)

    def _worker_with_the_ids(
        self, valid: ValidRequest, model: ServedModel, workers: Workers
    ) -> str | None:
        assert valid.turn_start
        if not self._earlier or not valid.turn_start.kept_tokens:
            return None
        worker = _note_of(self._earlier).worker
        links = routing.not_too_busy(workers.serving(model.card, valid.adapter))
        return worker if any(link.id == worker for link in links) else None


def _note_of(earlier: Earlier) -> Note:
    return Note(*orjson.loads(earlier.note))


def _end_for_lack_of_time(request: LiveRequest) -> None:
    if request.output.open:
        message = "the episode has reached its time limit"
        request.output.fail(ApiError(400, message, code="episode_timed_out"))
