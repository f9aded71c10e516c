"""One choice's output: tokens go in, and deltas of neutral events come out.

Tokens become text, the text is split into thoughts, an answer and calls, and the answer is cut at a
stop string. All of this state is in the gateway, so a move to another worker disturbs none of it.
"""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field

import numpy as np
from numpy.typing import NDArray

from gateway.text.codec import Codec
from gateway.text.detokenizer import Detokenizer
from gateway.text.event_buffer import ANSWER, EventBuffer
from gateway.text.events import AdapterSpan, Delta, Event, Finish, Span, pack_score
from gateway.text.experts import RoutedExperts
from gateway.text.formats import tags_of
from gateway.text.parsing.answer_scores import AnswerScores
from gateway.text.parsing.options import ParseOptions
from gateway.text.parsing.parser import OutputParser
from gateway.text.stop import StopStrings
from tidegate.protocol.masks import Mask
from tidegate.protocol.messages import Labels
from tidegate.protocol.sampling import Extra, Score


@dataclass(slots=True)
class TextOptions:
    continues_prompt: bool  # rather than beginning a message, where a leading space is dropped
    stop: list[str] = field(default_factory=list)
    include_stop: bool = False
    min_tokens: int = 0  # before which no stop string counts
    skip_special_tokens: bool = True
    parsing: ParseOptions | None = None  # None when all of the text is the answer

    @property
    def tags(self) -> frozenset[str]:
        """What the parser must see, even of special tokens."""
        tags: set[str] = set()
        if self.parsing and self.parsing.thoughts:
            tags |= tags_of(self.parsing.thoughts)
        if self.parsing and self.parsing.tools:
            tags |= tags_of(self.parsing.tools.format)
        return frozenset(tags)

    def detokenizer(self, prompt_tokens: list[int], codec: Codec) -> Detokenizer:
        return codec.detokenizer(
            prompt_tokens if self.continues_prompt else [],
            skip_special_tokens=self.skip_special_tokens,
            tags=self.tags if self.parsing else (),
        )


@dataclass(slots=True, eq=False, repr=False)  # a gateway may hold many thousands of these
class Choice:
    index: int
    prompt: int
    prompt_tokens: InitVar[list[int]]
    options: TextOptions | None  # without them, the tokens are never turned into text
    codec: InitVar[Codec]

    tokens: list[int] = field(default_factory=list)
    version: str | None = None  # of the last token
    generation: int = 0  # of the weights that gave its last output
    adapter_generation: int = 0  # likewise
    # The version that its reply names: that of its last token, or else the one that computed
    # its prompt, or else the fleet's when it ended. Empty until there is one.
    label: str = ""
    base_label: str | None = None  # if `label` is an adapter's
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    cached_tokens: int = 0
    is_prompt_scored: bool = False
    vector: NDArray[np.float32] | None = None  # an embedding or scores, in place of tokens
    routed_experts: RoutedExperts | None = None  # if its request wants them
    # Each sampled token's, by its position, if whoever began it has put a dictionary here.
    logprobs: dict[int, float] | None = None
    # Scores are kept only until a delta takes them.
    _packed_scores: bytearray = field(default_factory=bytearray)
    _masks: list[Mask] | None = None
    _prompt_scores: list[Score] | None = None
    _span_starts: list[tuple[Labels, int]] = field(default_factory=list)
    _text: list[str] = field(default_factory=list)  # safe to show, and not yet taken
    _taken: int | None = None  # how many tokens earlier deltas have held
    _peeked: Delta | None = None
    _detokenizer: Detokenizer | None = None
    # Plain text without stop strings needs none of these.
    _stops: StopStrings | None = None
    _parser: OutputParser | None = None
    _buffer: EventBuffer | None = None
    _answer_scores: AnswerScores | None = None
    _filter: Callable[[str], None] | None = None  # the first of them that text goes to

    def __post_init__(self, prompt_tokens: list[int], codec: Codec) -> None:
        options = self.options
        if not options:
            return
        self._detokenizer = options.detokenizer(prompt_tokens, codec)
        if options.stop:
            hidden = None
            if options.skip_special_tokens:
                hidden = codec.hidden_stops(options.stop, options.tags)
            self._stops = StopStrings(
                options.stop,
                hidden,
                self.tokens,
                include=options.include_stop,
                min_tokens=options.min_tokens,
            )
        if options.stop or options.parsing:
            self._buffer = EventBuffer(self._stops)
            self._text = self._buffer.pieces
            self._filter = self._buffer.add_answer
            if options.parsing:
                self._parser = OutputParser(options.parsing, self._buffer, self.tokens)
                self._answer_scores = self._parser.answer_scores
                self._filter = self._parser.push
                if self._answer_scores:
                    self._filter = self._parser.push_scored

    @property
    def reasoning_tokens(self) -> int:
        """How many of `tokens` were thoughts, with their tags."""
        return self._parser.reasoning_tokens if self._parser else 0

    def is_thinking_past(self, budget: int) -> bool:
        return bool(self._parser and self._parser.is_thinking and self.reasoning_tokens >= budget)

    # In

    def begin_span(self, version: str, base_version: str | None = None) -> None:
        """The tokens from here on were sampled by `version`."""
        self.version = version
        self.label = version
        self.base_label = base_version
        self._span_starts.append((Labels(version, base_version), len(self.tokens)))

    def push(self, token: int) -> None:
        """Runs for every token. Finishes the choice if the token completes a stop string."""
        self.tokens.append(token)
        if not self._detokenizer:
            return
        if not self._filter:
            self._text.append(self._detokenizer.push(token))
        elif self._stops:
            self._filter(self._stops.marks.get(token) or self._detokenizer.push(token))
            if self._stops.matched is not None:
                self.end("stop")
        else:
            self._filter(self._detokenizer.push(token))
            if self._parser and self._parser.finished and not self._answer_scores:
                self._filter = None

    def push_with(self, token: int | None, extra: Extra, eos_token_ids: list[int]) -> None:
        self.note_prompt_facts(extra)
        if self.logprobs is not None and "score" in extra:
            self.logprobs[len(self.tokens)] = extra["score"][0]
        if "score" in extra and self._answer_scores and token is not None:
            self._answer_scores.add_token(token, extra["score"])
        elif "score" in extra:
            self._packed_scores += pack_score(extra["score"])
        reason = extra.get("finish")
        shows_stop = self.options is not None and self.options.include_stop
        if token is not None:
            if reason == "stop" and not shows_stop:
                self.tokens.append(token)  # a stop token counts, but isn't shown
            else:
                self.push(token)
        if reason and not self.finish_reason:
            if reason == "stop" and token not in eos_token_ids:
                self.stop_reason = token
            self.end(reason)

    def push_mask(self, mask: Mask) -> None:
        """Of the token that is pushed next."""
        if self._masks is None:
            self._masks = []
        self._masks.append(mask)

    @property
    def all_labels(self) -> list[Labels]:
        """Of the weights that sampled its tokens, in order, and then its reply's own."""
        spans = [labels for labels, _ in self._span_starts]
        return [*spans, Labels(self.label, self.base_label)] if self.label else spans

    def note_prompt_facts(self, extra: Extra) -> None:
        self.cached_tokens = max(self.cached_tokens, extra.get("cached_tokens", 0))
        if "prompt_scores" in extra:
            self._prompt_scores = extra["prompt_scores"]
            self.is_prompt_scored = True

    def note_prompt_version(self, version: str, base_version: str | None = None) -> None:
        """`version` has computed its prompt."""
        if not self.tokens:
            self.label = version
            self.base_label = base_version

    def end(self, reason: str) -> None:
        """Release the text that was held back. If that completes a stop string, it wins."""
        rest = self._detokenizer.flush() if self._detokenizer else ""
        if self._filter:
            self._filter(rest)
        else:
            self._text.append(rest)
        if self._parser:
            self._parser.end(cut_off=reason != "stop")
        if self._buffer:
            self._buffer.release_held_text()
        if self._stops and self._stops.matched is not None:
            self.finish_reason = "stop"
            self.stop_reason = self._stops.matched
        self.finish_reason = self.finish_reason or reason

    # Out

    @property
    def steady_section(self) -> int | None:
        """What its next delta would add text to, if it would do nothing else (see EventBuffer)."""
        if self._taken is None or self.finish_reason:
            return None
        return self._buffer.steady_section if self._buffer else ANSWER

    def take_text(self) -> str:
        """While there is a `steady_section`, a cheaper `take_delta` for its new text alone."""
        text = "".join(self._text)
        self._text.clear()
        self._taken = len(self.tokens)
        return text

    def peek_delta(self) -> Delta:
        """Of a choice that has ended: what `take_delta` will give."""
        self._peeked = self.take_delta()
        return self._peeked

    def take_delta(self) -> Delta:
        if peeked := self._peeked:
            self._peeked = None
            return peeked
        first = self._taken is None
        start = self._taken or 0
        events: list[Event] = self._buffer.take() if self._buffer else [self.take_text()]
        self._taken = len(self.tokens)
        scored_tokens = None
        if self._answer_scores:
            scored_tokens, self._packed_scores = self._answer_scores.take()
        delta = Delta(
            index=self.index,
            prompt=self.prompt,
            first=first,
            version=self.label,
            events=events,
            tokens=self.tokens[start:],
            packed_scores=self._packed_scores,
            masks=self._masks or (),
            prompt_scores=self._prompt_scores,
            finish=self._finish(),
            cached_tokens=self.cached_tokens,
            reasoning_tokens=self.reasoning_tokens,
            scored_tokens=scored_tokens,
            base_version=self.base_label,
        )
        self._packed_scores = bytearray()
        self._masks = None
        self._prompt_scores = None
        return delta

    def _finish(self) -> Finish | None:
        if not self.finish_reason:
            return None
        spans = []
        end = len(self.tokens)
        for (version, base_version), start in reversed(self._span_starts):
            if base_version is None:
                spans.append(Span(version, start, end))
            else:
                spans.append(AdapterSpan(version, start, end, base_version))
            end = start
        buffer = self._buffer
        unfinished = buffer is not None and buffer.has_unfinished_call
        called_tools = buffer is not None and buffer.calls > 0 and not unfinished
        return Finish(
            self.finish_reason,
            self.stop_reason,
            called_tools,
            spans[::-1],
            unfinished,
            self.routed_experts,
        )
