"""One upstream stream for each running sequence, and the label of each token that it brings.

vLLM says which weights sampled a token only in a stream's last chunk. So a stream never crosses a commit
if it can be avoided: it is closed, and another goes on from the tokens already passed on. One that vLLM
could not take up again stays open, and its tokens wait for that last chunk.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from engine_worker.backends.vllm.translation import generate_body, score_of, stateful_field
from engine_worker.backends.vllm.upstream import BackgroundCall, Upstream, UpstreamError
from engine_worker.scheduling.scheduler import Output, Scheduler
from engine_worker.scheduling.sequence import Sequence, SequenceId
from engine_worker.scheduling.step import Result
from readiness.records import WeightsId


@dataclass(slots=True, eq=False)
class _Stream:
    sequence: Sequence
    errand: BackgroundCall = field(init=False)
    fresh: bool = False  # it began with the prompt alone
    labelled: int = 0  # how many of its tokens have a label
    unlabelled: list[Result] = field(default_factory=list)
    ready: list[tuple[WeightsId, Result]] = field(default_factory=list)
    crossed: dict[str, WeightsId] = field(
        default_factory=dict
    )  # the weights that it outlived, by tag
    last_choice: dict[str, Any] | None = None
    cached_tokens: int = 0
    ended: bool = False


class StreamScheduler(Scheduler):
    """Keeps the books. vLLM has the KV, so no block is ever taken; the pool's era still counts resets."""

    def __init__(
        self, upstream: Upstream, blocks: int, max_model_len: int, max_num_seqs: int
    ) -> None:
        super().__init__(blocks, max_model_len, max_num_seqs, 0)
        self.tag, self.weights = (
            "",
            WeightsId(),
        )  # what vLLM samples with, in its terms and the fleet's
        # Streams that broke. Whether that is the request's fault or vLLM's is for a probe to tell.
        self.broken: dict[SequenceId, str] = {}
        self.on_outputs: Callable[[WeightsId, list[Output]], None] = lambda weights, outputs: None
        self.on_token: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self._upstream = upstream
        self._streams: dict[SequenceId, _Stream] = {}
        self._due: dict[SequenceId, _Stream] = {}
        self._flowing = False

    @property
    def can_open(self) -> bool:
        return bool(self.waiting) and len(self.running) < self._max_num_seqs

    def open_streams(self) -> None:
        while self.can_open:
            sequence = self.waiting[0]
            self._move(sequence, "running")
            self.stop_receiving(sequence)  # a prefill worker's KV is of no use to vLLM
            if sequence.cached_tokens is None:
                sequence.cached_tokens = 0
                self.totals.prompt_tokens += sequence.prompt_len
            self.totals.prefilled_tokens += len(sequence.tokens)
            stream = self._streams[sequence.id] = _Stream(sequence, fresh=not sequence.output_len)
            body = generate_body(sequence, self.max_model_len)
            on_event, on_end = partial(self._on_event, stream), partial(self._on_end, stream)
            stream.errand = BackgroundCall(self._upstream, body, on_event, on_end)

    def finish(self, id: SequenceId) -> Sequence | None:
        self._close(id)
        return super().finish(id)

    def preempt_all(self) -> None:
        """Nothing to do: vLLM recomputes its running requests when its cache is reset."""

    def flow(self, flowing: bool) -> None:
        """While false, tokens that were on their way wait here, so that none follows a pause's reply."""
        self._flowing = flowing
        self._flush()

    def before_commit(self) -> None:
        for id, stream in list(self._streams.items()):
            sequence = stream.sequence
            if stateful_field(sequence.sampling) and sequence.output_len:
                stream.crossed[self.tag] = self.weights
            else:
                self._close(id)
                self._preempt(sequence)

    def fail(self, id: SequenceId, cause: str) -> None:
        self.on_outputs(self.weights, [self._advance(self.sequences[id], Result(error=cause))])
        self.on_change()

    def _close(self, id: SequenceId) -> None:
        self._due.pop(id, None)
        self.broken.pop(id, None)
        if stream := self._streams.pop(id, None):
            stream.errand.cancel()

    def _on_event(self, stream: _Stream, event: dict[str, Any]) -> None:
        if details := (event.get("usage") or {}).get("prompt_tokens_details"):
            stream.cached_tokens = details["cached_tokens"] or 0
        for choice in event["choices"]:
            alternatives = stream.sequence.sampling.logprobs
            for at, token in enumerate(choice["token_ids"] or ()):
                result = Result(token)
                if alternatives is not None:
                    result.score = score_of(choice["logprobs"]["content"][at], alternatives)
                stream.unlabelled.append(result)
                self.totals.generated_tokens += 1
            self.on_token()
            if choice["finish_reason"]:
                stream.last_choice = choice  # its tokens wait for the usage, which comes next
            elif not stream.crossed:
                self._label(stream, self.weights, len(stream.unlabelled))

    def _on_end(self, stream: _Stream, error: UpstreamError | None) -> None:
        id, reason = stream.sequence.id, (stream.last_choice or {}).get("finish_reason")
        if error and error.status == 400:
            self.fail(id, str(error))
            return
        if not error and reason in ("stop", "length") and self._label_the_rest(stream):
            stream.ended = True
            self.totals.cached_tokens += stream.cached_tokens if stream.fresh else 0
            self._label(stream, self.weights, 0)
        else:
            self.broken[id] = str(
                error or f"vLLM ended the stream early or on other weights ({reason})"
            )
            self.on_change()

    def _label_the_rest(self, stream: _Stream) -> bool:
        known = {**stream.crossed, self.tag: self.weights}
        for span in (stream.last_choice or {}).get("weight_versions") or ():
            if span["end"] > stream.labelled:
                if span["version"] not in known:
                    return False
                self._label(stream, known[span["version"]], span["end"] - stream.labelled)
        return not stream.unlabelled

    def _label(self, stream: _Stream, weights: WeightsId, count: int) -> None:
        stream.ready += [(weights, result) for result in stream.unlabelled[:count]]
        stream.labelled += count
        del stream.unlabelled[:count]
        if not self._due:
            asyncio.get_running_loop().call_soon(self._flush)
        self._due[stream.sequence.id] = stream

    def _flush(self) -> None:
        """What one turn of the event loop brought goes up as one step."""
        if not self._flowing:
            return
        due, self._due = self._due, {}
        steps: list[tuple[WeightsId, list[Output]]] = []
        held = len(self.sequences)
        for stream in due.values():
            for weights, output in self._advance_stream(stream):
                if not steps or steps[-1][0] is not weights:
                    steps.append((weights, []))
                steps[-1][1].append(output)
        for weights, outputs in steps:
            self.on_outputs(weights, outputs)
        if len(self.sequences) != held:
            self.on_change()

    def _advance_stream(self, stream: _Stream) -> list[tuple[WeightsId, Output]]:
        sequence, outputs = stream.sequence, []
        ready, stream.ready = stream.ready, []
        for weights, result in ready:
            sequence.computed = len(sequence.tokens)
            _, token, extra = self._advance(sequence, result)
            outputs.append((weights, (sequence, token, extra)))
            if extra and "finish" in extra:
                if stream.fresh:
                    extra["cached_tokens"] = stream.cached_tokens
                return outputs
        if stream.ended:  # by a rule of vLLM's own, such as a grammar that is complete
            self.finish(sequence.id)
            reason = (stream.last_choice or {})["finish_reason"]
            outputs.append((self.weights, (sequence, None, {"finish": reason})))
        return outputs
