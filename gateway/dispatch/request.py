"""The one owner of a request, from the end of its body to its last byte.

Its parts (part.py) each keep some of its choices on a worker, and pass on their output. The
request's own task wakes only to find a worker, to start the response and to end it. Every way out
goes through `_end`, which queues the aborts and awaits nothing.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from gateway.dispatch import routing
from gateway.dispatch.failing import failing_alone
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.part import Part
from gateway.dispatch.placement import Policy
from gateway.dispatch.timeline import Timeline
from gateway.dispatch.version_demand import VersionDemand
from gateway.dispatch.workers import ServedModel, Workers
from gateway.text.choice import Choice
from gateway.valid_request import ValidRequest
from tidegate.protocol.masks import decode_mask
from tidegate.protocol.messages import Step
from tidegate.protocol.sampling import NEEDS_STOP_TOKEN, EndReason, Extra
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.request")

Show = Callable[[Iterable[Choice]], None]


class LiveRequest:
    # Set by `begin`.
    valid: ValidRequest
    model: ServedModel

    def __init__(
        self, ids: list[str], workers: Workers, policy: Policy, *, pause_as_error: bool = False
    ) -> None:
        self.ids = ids
        self.choices: list[Choice] = []
        self.parts: list[Part] = []
        self.open = True
        self.error: ApiError | None = None
        self.timeline = Timeline(arrived_at=time.monotonic())
        self.workers = workers
        self.policy = policy
        self.demand: VersionDemand | None = None
        self.mask_ids = 0
        self.unshown: dict[Choice, None] = {}
        self._pause_as_error = pause_as_error
        self._show: Show | None = None
        self._scored_tokens = 0
        self._accepted_parts = 0
        self._finished_parts = 0
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def accepted(self) -> bool:
        """Whether a worker has accepted each of its parts."""
        return 0 < len(self.parts) == self._accepted_parts

    @property
    def links(self) -> list[WorkerLink]:
        return [link for part in self.parts for link in part.links]

    # For the request's own task

    async def unless_failed(self, work: asyncio.Future[Any]) -> None:
        """Wait for `work`, or raise if the request fails first. The work is then cancelled."""
        work.add_done_callback(lambda _: self.wake())
        while not work.done() and not self.error:
            await self._sleep()
        if self.error and work.cancel():
            raise self.error

    def begin(self, valid: ValidRequest, model: ServedModel, show: Show | None) -> None:
        """`show` is given the choices that have new output. A whole reply needs none."""
        self.valid = valid
        self.model = model
        self._show = show
        if valid.weight_version:
            self.demand = VersionDemand(valid.weight_version)
            self.check_fleets_weights()
        for prompt, tokens in enumerate(valid.prompts):
            for _ in range(valid.n):
                choice = Choice(len(self.choices), prompt, tokens, valid.text, model.codec)
                self.choices.append(choice)
        self.timeline.dispatched_at = time.monotonic()
        if self.open:
            self.parts = (
                self._spread() if len(valid.prompts) > 1 else [Part(self, valid, self.choices)]
            )
        elif not self.error:  # it was aborted while it was being tokenised
            self.abort()

    def _spread(self) -> list[Part]:
        """A part for each worker that should get some of the prompts."""
        valid = self.valid
        links = self.workers.serving(self.model.card)
        if len(links) < 2:
            return [Part(self, valid, self.choices)]
        parts = []
        first = 0
        for link, count in routing.spread(links, len(valid.prompts), valid.n).items():
            own = valid._replace(
                prompts=valid.prompts[first : first + count],
                prefixes=[] if first else valid.prefixes,
            )
            choices = self.choices[first * valid.n : (first + count) * valid.n]
            parts.append(Part(self, own, choices, link.id))
            first += count
        return parts

    async def until_accepted(self) -> None:
        """Raises ApiError for a failure before then. A later one belongs in the stream."""
        while self.open and not self.accepted:
            await self._place_or_wait()
        if self.error and not self.accepted:
            raise self.error

    async def until_ended(self, before_last_output: Callable[[], None] = lambda: None) -> None:
        """Keep the request on a worker until every choice has finished. Raises ApiError.

        The last output is shown from here, so that it can share a write with the reply's end.
        """
        while self.open:
            await self._place_or_wait()
        before_last_output()
        self.flush(is_last=True)
        if self.error:
            raise self.error

    async def _place_or_wait(self) -> None:
        self.workers.waiting.discard(self.wake)
        for part in self.parts:
            part.place_if_unplaced()
        if self.open:
            await self._sleep()

    # Ways out, for anyone to call

    @failing_alone
    def abort(self) -> None:
        """For /abort_requests. SDKs would send the request again after a 409 or any 5xx."""
        if all(map(self._may_be_partial, self.choices)):
            self._cut_all_short()
        else:
            message = "/abort_requests ended the request before it had finished"
            self.fail_after_output(ApiError(410, message, code="aborted"))

    def on_paused(self) -> None:
        if all(map(self.may_be_partial_at_pause, self.choices)):
            self._cut_all_short()
        else:
            message = "a pause ended the request before it had finished"
            self.fail_after_output(ApiError(503, message, code="paused"))

    def check_fleets_weights(self) -> None:
        weights = self.workers.view.intent.weights
        if self.open:
            self.accepts_weights(weights.generation, weights.version)

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._end()

    def fail_unexpectedly(self) -> None:
        """Only while an exception is being handled."""
        log.exception("a request failed", extra={"fields": {"request_id": self.ids[0]}})
        self.fail(ApiError(500, "internal error; the server's log has the cause"))

    def close(self) -> None:
        if self.open:
            self._end()
        # Each of these refers back to the request, which would then wait for a garbage collection.
        self._show = None
        self.parts = []
        if self.error:
            self.error.__traceback__ = None

    # For its parts

    def on_part_accepted(self) -> None:
        self._accepted_parts += 1
        if self.demand and self.demand.generation is None:
            self.demand.generation = self.workers.view.intent.weights.generation
        if self._show and self.accepted:  # the stream can open
            self.wake()

    def on_part_finished(self) -> None:
        self._finished_parts += 1
        if self._finished_parts == len(self.parts):
            self._end()

    def flush(self, is_last: bool = False) -> None:
        if not self.open and not is_last:
            return
        if self.unshown and self._show and not self.error:
            try:
                self._show(self.unshown)
            except BaseException:
                self.fail_unexpectedly()
        self.unshown.clear()

    def accepts_weights(self, generation: int, version: str) -> bool:
        """If not, the request has failed."""
        if not self.demand or self.demand.is_met_by(generation, version):
            return True
        self.fail_after_output(self.demand.error(self.workers.view.intent.weights.version))
        return False

    def push_with(self, choice: Choice, step: Step, token: int | None, extra: Extra) -> bool:
        """False if that has failed the request."""
        if "error" in extra:
            self.fail_after_output(_engines_error(extra["error"]))
            return False
        if "score" in extra and self.valid.score_limit:
            self._scored_tokens += 1
            if self._scored_tokens > self.valid.score_limit.tokens:
                self.fail(self.valid.score_limit.error(self._scored_tokens))
                return False
        if "mask" in extra and not self._keep_mask(choice, extra["mask"]):
            return False
        if token is None:
            choice.note_prompt_version(step.version)
        choice.push_with(token, extra, self.model.card.eos_token_ids)
        return True

    def _keep_mask(self, choice: Choice, encoded: str) -> bool:
        mask = decode_mask(encoded)
        choice.push_mask(mask)
        self.mask_ids += len(mask)
        limit = self.valid.mask_limit
        if limit and self.mask_ids > limit:
            message = (
                f"the sampling masks are over the limit of {limit} ids for an unstreamed reply "
                "(--max-mask-ids); stream it, or set top_k"
            )
            self.fail(ApiError(400, message, "sampling_params.top_k"))
        return self.open

    def may_be_partial_at_pause(self, choice: Choice) -> bool:
        return not self._pause_as_error and self._may_be_partial(choice)

    def _may_be_partial(self, choice: Choice) -> bool:
        """Other clients take any reply for a whole one, and anyone sums missing scores to 0."""
        lacks_scores = (
            self.valid.sampling.prompt_logprobs is not None and not choice.is_prompt_scored
        )
        return self.valid.is_trainers and not lacks_scores

    def _cut_all_short(self) -> None:
        self._end()
        for choice in self.choices:
            if not choice.finish_reason:
                self.cut_short(choice, "abort")

    def cut_short(self, choice: Choice, reason: EndReason) -> None:
        # A commit may come before the reply is rendered, so the label is settled now.
        choice.label = choice.label or self.workers.view.intent.weights.version
        choice.end(reason)
        self.unshown[choice] = None

    def fail_after_output(self, error: ApiError) -> None:
        self.flush()
        self.fail(error)

    def wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _end(self) -> None:
        self.open = False
        for part in self.parts:
            part.end()
        self.workers.waiting.discard(self.wake)
        self.wake()

    def _sleep(self) -> asyncio.Future[None]:
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup


def _engines_error(cause: str) -> ApiError:
    if cause.endswith(NEEDS_STOP_TOKEN):
        return ApiError(400, f"stop_token_ids: {cause}", "stop_token_ids")
    return ApiError(500, f"the engine failed this request: {cause}")
