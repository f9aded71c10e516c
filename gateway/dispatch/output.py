"""What a request's caller gets: each choice's tokens and its end, or else one error.

Links give their tokens straight to it, whichever worker has the choice. It knows nothing of where
choices are, and only tells their assignments of the few moments that matter to those.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from gateway.dispatch.experts import ExpertCollector
from gateway.dispatch.vectors import Vectors
from gateway.text.choice import Choice
from gateway.text.codec import ServedModel
from gateway.valid_request import ThoughtLimit, ValidRequest
from readiness.records import AdapterId
from readiness.view import FleetView
from tidegate.protocol.masks import decode_mask
from tidegate.protocol.messages import Labels, Step
from tidegate.protocol.pooling import OUTRUN_BY_UPDATES
from tidegate.protocol.sampling import NEEDS_STOP_TOKEN, EndReason, Extra
from tidegate.runtime.errors import ApiError

log = logging.getLogger("tidegate.request")

T = TypeVar("T")
Show = Callable[[Iterable[Choice]], None]


class ProgressListener(Protocol):
    """A choice's assignment, as its output sees it."""

    def on_first_output(self, prefill_seconds: float) -> None: ...
    def on_span_begun(self) -> None: ...
    def on_finished(self, choice: Choice, *, tell_worker: bool) -> None: ...
    def on_tokens_added(self) -> None: ...


@dataclass(slots=True)
class _VersionDemand:
    """A request's `weight_version`: one set of weights serves all of it, or it fails.

    With an adapter, it is the adapter's label, and the weights beneath may not change either.
    """

    version: str
    # A label may be used again, so the request also keeps to the weights that had this one when a
    # worker accepted it. Before then, this gateway may not have heard of the last commit.
    generations: tuple[int, int] | None = None  # as in a `Step`

    def is_met_by(self, generations: tuple[int, int], version: str) -> bool:
        return version == self.version and self.generations in (None, generations)

    def error(self, fleets_version: str, adapter: str | None) -> ApiError:
        problem = f"the fleet serves {fleets_version!r}, not {self.version!r}"
        if fleets_version == self.version and adapter:
            problem = "the adapter, or the weights beneath, changed while the request was running"
        elif fleets_version == self.version:
            problem = f"other weights took the label {self.version!r} while the request was running"
        return ApiError(409, f"weight_version: {problem}", "weight_version", "wrong_weight_version")


class RequestOutput:
    # Set by `begin`. A request may end before that, while its body is being parsed.
    valid: ValidRequest
    model: ServedModel
    _view: FleetView

    def __init__(self, request_id: str, on_end: Callable[[], None], pause_as_error: bool) -> None:
        self.open = True
        self.error: ApiError | None = None
        self.choices: list[Choice] = []
        self.listeners: dict[int, ProgressListener] = {}  # by prompt
        self.show: Show | None = None  # is given the choices that have new output, if it streams
        self.mask_ids = 0
        self.experts: ExpertCollector | None = None
        self.vectors: Vectors | None = None  # if its model embeds or classifies
        self._request_id = request_id
        self._on_end: Callable[[], None] | None = on_end
        self._pause_as_error = pause_as_error
        self._adapter: AdapterId | None = None  # the last that the fleet had under its name
        self._demand: _VersionDemand | None = None
        self._thought_limit: ThoughtLimit | None = None
        self._unshown: dict[Choice, None] = {}  # an ordered set
        self._finished_choices = 0
        self._scored_tokens = 0

    def begin(
        self, valid: ValidRequest, model: ServedModel, view: FleetView, show: Show | None
    ) -> None:
        self.valid = valid
        self.model = model
        self.show = show
        self._view = view
        self._thought_limit = valid.thought_limit
        if valid.adapter:
            self._adapter = view.intent.adapter_named(valid.adapter)
            if not self._adapter:
                message = f"the adapter {valid.adapter!r} has been unloaded"
                self.fail(ApiError(404, message, "model", "model_not_found"))
        if valid.weight_version:
            self._demand = _VersionDemand(valid.weight_version)
            self.check_fleets_weights()
        for prompt, tokens in enumerate(valid.prompts):
            for _ in range(valid.n):
                choice = Choice(len(self.choices), prompt, tokens, valid.text, model.codec)
                self.choices.append(choice)
        if valid.experts:
            self.experts = ExpertCollector(valid.experts, valid, self.choices)
        if not self.open and not self.error:  # it was aborted while it was being tokenised
            self.abort()

    def close(self) -> None:
        if self.open:
            self._end()
        # Each of these refers back to the request, which would then wait for a garbage collection.
        self.show = None
        self.listeners = {}
        if self.vectors:
            self.vectors.compute = None
        self._on_end = None
        if self.error:
            self.error.__traceback__ = None

    # From workers

    def on_accepted(self) -> None:
        if self._demand and self._demand.generations is None:
            self._demand.generations, _ = self._fleets_weights()

    def on_output(self, choice: Choice, step: Step, token: int | None, extra: Extra | None) -> None:
        """Runs for every token."""
        try:
            if self._demand and not self.accepts_weights(step.generations, step.labels.version):
                return
            choice.generation = step.generation
            if extra and "prefill_seconds" in extra:
                self.listeners[choice.prompt].on_first_output(extra["prefill_seconds"])
            if adapter := step.adapter:
                choice.adapter_generation = adapter.generation
                is_new = adapter.version != choice.version or step.version != choice.base_label
                if is_new and token is not None:
                    self._begin_span(choice, step.labels)
            elif step.version != choice.version and token is not None:
                self._begin_span(choice, step.labels)
            if extra is None and token is not None:
                choice.push(token)
            elif not self._push_with(choice, step, token, extra or {}):
                return
            self._unshown[choice] = None
            if choice.finish_reason:
                # If a stop string finished it, the worker doesn't know yet.
                self._finished(choice, tell_worker=not extra or "finish" not in extra)
            elif self._thought_limit and choice.is_thinking_past(self._thought_limit.tokens):
                self._end_thought(choice, self._thought_limit.ending)
        except BaseException:
            self.fail_unexpectedly()

    def on_prompt_computed(self, step: Step, extra: Extra) -> None:
        """By a prefill worker, which gets only requests of one prompt."""
        for choice in self.choices:
            choice.note_prompt_facts(extra)
            choice.note_prompt_version(*step.labels)

    def on_end(self, choice: Choice, reason: EndReason) -> None:
        """Its worker has ended it between steps, and for good."""
        if reason == "error":
            message = "the worker failed on this request; its log has the cause"
            self.fail_after_output(ApiError(500, message))
        elif reason == "abort" and not self._may_be_partial_at_pause(choice):
            self.on_paused()  # only a pause makes a worker abort unasked
        else:
            self._cut_short(choice, reason)
            self._finished(choice, tell_worker=False)
            self.flush()

    def flush(self, is_last: bool = False) -> None:
        if not self.open and not is_last:
            return
        if self._unshown and self.show and not self.error:
            try:
                self.show(self._unshown)
            except BaseException:
                self.fail_unexpectedly()
        self._unshown.clear()

    def accepts_weights(self, generations: tuple[int, int], version: str) -> bool:
        """If not, the request has failed."""
        if not self._demand or self._demand.is_met_by(generations, version):
            return True
        _, labels = self._fleets_weights()
        self.fail_after_output(self._demand.error(labels.version, self.valid.adapter))
        return False

    def _fleets_weights(self) -> tuple[tuple[int, int], Labels]:
        """The generations and labels that a step would have now. An unloaded adapter keeps its."""
        intent = self._view.intent
        weights = intent.weights
        if not self._adapter:
            return (weights.generation, 0), Labels(weights.version)
        adapter = self._adapter = intent.adapter_named(self._adapter.name) or self._adapter
        return (weights.generation, adapter.generation), Labels(adapter.version, weights.version)

    def _end_thought(self, choice: Choice, ending: list[int]) -> None:
        """Not within a character, and not unless there is room for an answer."""
        context_left = self.model.card.max_model_len - len(self.valid.prompts[choice.prompt])
        room = min(self.valid.sampling.max_tokens, context_left) - len(choice.tokens)
        last_text = self.model.codec.decode(choice.tokens[-4:], skip_special_tokens=False)
        if room > len(ending) and not last_text.endswith("\N{REPLACEMENT CHARACTER}"):
            for token in ending:
                choice.push(token)
            self.listeners[choice.prompt].on_tokens_added()

    def _begin_span(self, choice: Choice, labels: Labels) -> None:
        self.listeners[choice.prompt].on_span_begun()
        if choice in self._unshown:
            self.flush()  # a chunk has one label
        choice.begin_span(*labels)

    def _push_with(self, choice: Choice, step: Step, token: int | None, extra: Extra) -> bool:
        """False if that has failed the request, or leaves nothing to show."""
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
        if self.experts and not self._keep_experts(self.experts, choice, extra):
            return False
        if self.vectors and "vector" in extra:
            self.vectors.add(choice, step, extra["vector"])
        if token is None:
            choice.note_prompt_version(*step.labels)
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

    def _keep_experts(self, experts: ExpertCollector, choice: Choice, extra: Extra) -> bool:
        if "prompt_experts" in extra:
            experts.add_shared(choice, extra["prompt_experts"])
            return False
        if "experts" in extra:
            experts.add_own(choice, extra["experts"])
        if experts.ids > experts.demand.most_ids:
            self.fail(experts.demand.error())
        return self.open

    def _finished(self, choice: Choice, *, tell_worker: bool) -> None:
        self.listeners[choice.prompt].on_finished(choice, tell_worker=tell_worker)
        self._finished_choices += 1
        if self.vectors:
            self._check_vectors(self.vectors, choice)
        if self._finished_choices == len(self.choices):
            self._end()

    def _check_vectors(self, vectors: Vectors, finished: Choice) -> None:
        try:
            vectors.check_whole(finished)
            if self._finished_choices == len(self.choices):
                self._finished_choices -= vectors.compute_outdated_again(self.choices)
        except ApiError as error:
            self.fail(error)

    # Ways out, for anyone to call

    def abort(self) -> None:
        """For /abort_requests. SDKs would send the request again after a 409 or any 5xx."""
        try:
            if all(map(self._may_be_partial, self.choices)):
                self._cut_all_short()
            else:
                cause = "/abort_requests"
                if self.valid.turn_start:
                    cause = "the episode's deletion or /abort_requests"
                message = f"{cause} ended the request before it had finished"
                self.fail_after_output(ApiError(410, message, code="aborted"))
        except BaseException:  # the same call aborts other callers' requests
            self.fail_unexpectedly()

    def on_paused(self) -> None:
        if all(map(self._may_be_partial_at_pause, self.choices)):
            self._cut_all_short()
        else:
            message = "a pause ended the request before it had finished"
            self.fail_after_output(ApiError(503, message, code="paused"))

    def check_fleets_weights(self) -> None:
        if self.open and self._demand:
            generations, labels = self._fleets_weights()
            self.accepts_weights(generations, labels.version)

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._end()

    def fail_after_output(self, error: ApiError) -> None:
        self.flush()
        self.fail(error)

    def fail_unexpectedly(self) -> None:
        """Only while an exception is being handled."""
        log.exception("a request failed", extra={"fields": {"request_id": self._request_id}})
        self.fail(ApiError(500, "internal error; the server's log has the cause"))

    async def render_on_thread(self, render: Callable[[T], bytes], what: T) -> bytes | None:
        """None if that has failed the request."""
        try:
            return await asyncio.to_thread(render, what)
        except asyncio.CancelledError:
            raise
        except BaseException:  # a panic in the tokenizer's Rust is no `Exception`
            self.fail_unexpectedly()
            return None

    def _may_be_partial_at_pause(self, choice: Choice) -> bool:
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
                self._cut_short(choice, "abort")

    def _cut_short(self, choice: Choice, reason: EndReason) -> None:
        # A commit may come before the reply is rendered, so the label is settled now.
        if not choice.label:
            _, (choice.label, choice.base_label) = self._fleets_weights()
        choice.end(reason)
        self._unshown[choice] = None

    def _end(self) -> None:
        self.open = False
        if self._on_end:
            self._on_end()

    # Totals, for its log line and its trace

    def cached_tokens(self) -> int:
        """A prompt counts once. Its later choices would count the first one's work as cached."""
        if not self.choices:
            return 0
        prompts = self.valid.prompts
        first_choices = self.choices[:: self.valid.n]
        # After a move, a choice's own output may be in the cache too.
        return sum(min(each.cached_tokens, len(prompts[each.prompt])) for each in first_choices)

    def versions(self) -> list[str]:
        """Of the weights that computed it, in the order of its choices and their tokens."""
        labels = (each for choice in self.choices for each in choice.all_labels)
        return list(dict.fromkeys(each.version for each in labels))

    def base_versions(self) -> list[str]:
        """Likewise, of the weights beneath its adapter."""
        labels = (each for choice in self.choices for each in choice.all_labels)
        return list(dict.fromkeys(each.base_version for each in labels if each.base_version))


def _engines_error(cause: str) -> ApiError:
    if cause.endswith(NEEDS_STOP_TOKEN):
        return ApiError(400, f"stop_token_ids: {cause}", "stop_token_ids")
    if cause == OUTRUN_BY_UPDATES:
        return ApiError(409, f"{cause}; send shorter inputs", code="weights_changing")
    return ApiError(500, f"the engine failed this request: {cause}")
