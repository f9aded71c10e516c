"""One stream from vLLM for each running sequence, and the label of each token that it brings.

vLLM says which weights sampled a token only in a stream's last chunk. So where we can, a stream is
closed at a commit, and another goes on from the tokens already passed on. A stream that vLLM could
not take up again remains open, and its tokens wait for that last chunk. vLLM computes its KV
again, since a commit resets the cache of running requests too.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from anyio import CancelScope

from engine_worker.backends.vllm.translation import generate_body, result_at, stateful_field
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError, generate_in_background
from engine_worker.scheduling.queue import Output, SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Result, SequenceId
from readiness.records import WeightsId


@dataclass(slots=True, eq=False)
class _Stream:
    sequence: Sequence
    from_start: bool  # it began with the prompt alone
    call: CancelScope = field(init=False)
    labelled: int = 0  # how many of its tokens have a label
    unlabelled: list[Result] = field(default_factory=list)
    unsent: list[tuple[WeightsId, Result]] = field(default_factory=list)
    outlived: dict[str, WeightsId] = field(default_factory=dict)  # earlier weights, by tag
    last_choice: dict[str, Any] = field(default_factory=dict)  # from vLLM's last chunk
    cached_tokens: int = 0
    ended: bool = False


@dataclass
class Streams:
    upstream: Upstream
    queue: SequenceQueue
    tag: str  # what vLLM samples with, in its terms
    end_tokens: list[int]
    on_outputs: Callable[[WeightsId, list[Output]], None]
    on_token: Callable[[], None]
    on_change: Callable[[], None]  # when a stream has ended or broken

    weights: WeightsId = field(default_factory=WeightsId)  # the same as `tag`, in the fleet's terms
    # Why each broken stream broke. A probe tells whether its request or vLLM was at fault.
    broken: dict[SequenceId, str] = field(default_factory=dict)
    _streams: dict[SequenceId, _Stream] = field(default_factory=dict)
    _to_flush: dict[SequenceId, _Stream] = field(default_factory=dict)
    _flowing: bool = False

    def open_waiting(self) -> None:
        while self.queue.can_start:
            sequence = self._start_next()
            stream = _Stream(sequence, from_start=not sequence.output_len)
            stream.call = generate_in_background(
                self.upstream,
                generate_body(sequence, self.queue.max_model_len, self.end_tokens),
                on_event=partial(self._guarded, self._on_event, stream),
                on_end=partial(self._guarded, self._on_end, stream),
            )
            self._streams[sequence.id] = stream

    def _start_next(self) -> Sequence:
        queue = self.queue
        sequence = queue.shares.next_to_start()
        assert sequence
        with contextlib.suppress(ValueError):  # its prompt is left empty, which vLLM refuses
            sequence.read_prompt()
        queue.start(sequence)
        queue.stop_pulling(sequence)  # vLLM can't take another server's KV
        queue.totals.prefilled_tokens += len(sequence.tokens)
        queue.shares.charge(sequence, len(sequence.tokens))
        return sequence

    def close(self, id: SequenceId) -> None:
        self._to_flush.pop(id, None)
        self.broken.pop(id, None)
        if id in self._streams:
            self._streams.pop(id).call.cancel()

    def fail(self, id: SequenceId, cause: str) -> None:
        self.close(id)
        output = self._add_result(self.queue.sequences[id], Result(error=cause))
        self.on_outputs(self.weights, [output])
        self.on_change()

    def set_flowing(self, flowing: bool) -> None:
        """While false, tokens that were on their way wait here, so none follows a pause's reply."""
        self._flowing = flowing
        self._flush()

    def before_commit(self) -> None:
        for id, stream in list(self._streams.items()):
            sequence = stream.sequence
            if stateful_field(sequence.sampling) and sequence.output_len:
                stream.outlived[self.tag] = self.weights
            else:
                self.close(id)
                self.queue.preempt(sequence)

    # From vLLM

    def _guarded(
        self, handle: Callable[[_Stream, Any], None], stream: _Stream, argument: Any
    ) -> None:
        """An exception would end the stream's task unseen, and leave its sequence running."""
        try:
            handle(stream, argument)
        except Exception as error:
            cause = f"vLLM's stream makes no sense: {error!r}"[:300]
            stream.call.cancel()
            self._break(stream, cause)

    def _break(self, stream: _Stream, cause: str) -> None:
        self.broken[stream.sequence.id] = cause
        self.on_change()

    def _on_event(self, stream: _Stream, event: dict[str, Any]) -> None:
        details = (event.get("usage") or {}).get("prompt_tokens_details")
        if details:
            stream.cached_tokens = details["cached_tokens"] or 0
        for choice in event["choices"]:
            for position in range(len(choice["token_ids"] or ())):
                stream.unlabelled.append(result_at(position, choice, stream.sequence.sampling))
                self.queue.totals.generated_tokens += 1
            self.on_token()
            if choice["finish_reason"]:
                stream.last_choice = choice  # its tokens wait for the usage, which comes next
            elif not stream.outlived:
                self._label(stream, self.weights, len(stream.unlabelled))

    def _on_end(self, stream: _Stream, error: UpstreamError | None) -> None:
        id = stream.sequence.id
        reason = stream.last_choice.get("finish_reason")
        if error and error.status == 400:
            self.fail(id, str(error))
        elif not error and reason in ("stop", "length") and self._label_the_rest(stream):
            stream.ended = True
            if stream.from_start:
                self.queue.totals.cached_tokens += stream.cached_tokens
            self._flush_soon(stream)
        else:
            cause = error or f"vLLM ended the stream early or on other weights ({reason})"
            self._break(stream, str(cause))

    def _label_the_rest(self, stream: _Stream) -> bool:
        """False if some token is not from weights that we know."""
        known = {**stream.outlived, self.tag: self.weights}
        for span in stream.last_choice.get("weight_versions") or ():
            if span["end"] > stream.labelled:
                if span["version"] not in known:
                    return False
                self._label(stream, known[span["version"]], span["end"] - stream.labelled)
        return not stream.unlabelled

    def _label(self, stream: _Stream, weights: WeightsId, count: int) -> None:
        stream.unsent += [(weights, result) for result in stream.unlabelled[:count]]
        stream.labelled += count
        del stream.unlabelled[:count]
        self._flush_soon(stream)

    # To the gateways

    def _flush_soon(self, stream: _Stream) -> None:
        if not self._to_flush:
            asyncio.get_running_loop().call_soon(self._flush)
        self._to_flush[stream.sequence.id] = stream

    def _flush(self) -> None:
        """What one turn of the event loop brought is sent as one step for each run of weights."""
        if not self._flowing:
            return
        streams = list(self._to_flush.values())
        self._to_flush.clear()
        steps: list[tuple[WeightsId, list[Output]]] = []
        for stream in streams:
            for weights, output in self._take_outputs(stream):
                if not steps or steps[-1][0] is not weights:
                    steps.append((weights, []))
                steps[-1][1].append(output)
        for weights, outputs in steps:
            self.on_outputs(weights, outputs)
        for stream in streams:
            if stream.sequence.state == "finished":
                self.close(stream.sequence.id)
                self.on_change()

    def _add_result(self, sequence: Sequence, result: Result) -> Output:
        self.queue.note_computed(sequence, len(sequence.tokens))
        self.queue.shares.charge(sequence, 1)
        return self.queue.add_result(sequence, result)

    def _take_outputs(self, stream: _Stream) -> list[tuple[WeightsId, Output]]:
        sequence = stream.sequence
        unsent = stream.unsent
        stream.unsent = []
        outputs: list[tuple[WeightsId, Output]] = []
        for weights, result in unsent:
            _, token, extra = self._add_result(sequence, result)
            outputs.append((weights, (sequence, token, extra)))
            if extra and "finish" in extra:
                if stream.from_start:
                    extra["cached_tokens"] = stream.cached_tokens
                return outputs
        if stream.ended:  # by a rule of vLLM's own, such as a grammar that is complete
            self.queue.finish(sequence.id)
            reason = stream.last_choice["finish_reason"]
            outputs.append((self.weights, (sequence, None, {"finish": reason})))
        return outputs
