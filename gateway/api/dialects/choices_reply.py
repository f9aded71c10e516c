"""Replies in OpenAI's frame: a list of `choices`, then `usage`, and `[DONE]` to end a stream."""

import time
from abc import abstractmethod
from dataclasses import dataclass
from itertools import chain, starmap

import orjson

from gateway.api.dialect import Json, Reply, ReplyContext, ReplyOptions, data_event
from gateway.api.dialects.expert_forms import in_form
from gateway.text.choice import Choice
from gateway.text.event_buffer import ANSWER
from gateway.text.events import Delta
from gateway.text.lazy_json import GAP, LazyList, encode, encode_in_pieces
from tidegate.protocol.sampling import Score
from tidegate.runtime.errors import ApiError


@dataclass(frozen=True, slots=True)
class _TextChunk:
    """A rendered chunk, cut at each place where its text belongs."""

    version: str | None
    section: int
    pieces: list[bytes]


@dataclass(slots=True)
class _Counts:
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class ChoicesReply(Reply):
    """A dialect gives the fields around `choices`, and each choice's entry."""

    counts_reasoning = False  # whether `usage` has a place for it
    shows_text = True

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        super().__init__(context)
        self.options = options
        self.has_logprobs = context.request.sampling.logprobs is not None
        self._created = int(time.time())
        self._scores_prompt = context.request.sampling.prompt_logprobs is not None
        self._shows_only_text = self.shows_text and not (
            self.has_logprobs
            or self._scores_prompt
            or options.token_ids
            or options.continuous_usage
        )
        # What has been streamed, if each chunk is to say so.
        self._total = _Counts()
        self._counted: dict[int, _Counts] = {}  # by choice
        self._begun = False
        self._text_chunks: dict[int, _TextChunk] = {}  # by choice

    # For a dialect to supply

    @abstractmethod
    def envelope(self, version: str) -> Json:
        """The fields before `choices`."""

    @abstractmethod
    def entry(self, delta: Delta) -> Json | None:
        """One item of `choices`. None if a stream has nothing to say yet."""

    def text_entry(self, index: int, text: object, section: int = ANSWER) -> Json:
        """If it `shows_text`, what `entry` gives for a delta that only adds to `section`."""
        raise NotImplementedError

    def opening_entry(self, index: int) -> Json | None:
        """An entry that precedes a streamed choice's first output."""
        return None

    def about_prompt(self, delta: Delta) -> Json:
        """What goes beside `choices`, once."""
        about: Json = {}
        if self.options.token_ids:
            about["prompt_token_ids"] = self.request.prompts[0]
        if self.options.prompt_logprobs is not None:
            about["prompt_logprobs"] = self.prompt_logprobs(delta)
        return about

    # For a dialect to use

    def openai_envelope(self, kind: str, version: str) -> Json:
        return {
            "id": self.context.id,
            "object": kind,
            "created": self._created,
            "model": self.context.model_name,
            "system_fingerprint": version,
        }

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self.options.tokens_as_ids else self.codec.token_text(token)

    def prompt_logprobs(self, delta: Delta) -> LazyList | None:
        """vLLM's shape: for each prompt token but the first, it and its alternatives by id."""
        if self.options.prompt_logprobs is None or delta.prompt_scores is None:
            return None
        scored = zip(self.request.prompts[delta.prompt][1:], delta.prompt_scores, strict=False)
        return LazyList(chain([None], starmap(self._prompt_position, scored)))

    # Reply

    def as_json(self, choices: list[Choice]) -> Json:
        first = choices[0].take_delta()
        deltas = chain([first], (choice.take_delta() for choice in choices[1:]))
        reply = self.envelope(_last_version(choices))
        reply["choices"] = LazyList(map(self._full_entry, deltas), items_per_piece=1)
        reply["usage"] = self._usage(choices)
        return reply | self.about_prompt(first) | self._sglangs_extension(first)

    def events_of(self, delta: Delta) -> bytes:
        about = {} if self._begun else self.about_prompt(delta)
        self._begun = True
        if self.options.continuous_usage:
            self._count(delta)
        opening = self.opening_entry(delta.index) if delta.first else None
        entry = self._full_entry(delta)
        if opening:
            events = self._chunk(delta.version, opening, about) + self._chunk(delta.version, entry)
        else:
            events = self._chunk(delta.version, entry, about)
        if delta.finish and (extension := self._sglangs_extension(delta)):
            events += data_event(encode(self.envelope(delta.version) | {"choices": []} | extension))
        return events

    def next_events(self, choice: Choice) -> bytes:
        """Nearly every token only adds text, so that chunk is rendered once and then filled in."""
        section = choice.steady_section
        if section is None or not self._shows_only_text:
            return self.events_of(choice.take_delta())
        chunk = self._text_chunks.get(choice.index)
        if not chunk or chunk.version != choice.version or chunk.section != section:
            rendered = self._chunk(choice.label, self.text_entry(choice.index, GAP, section))
            chunk = _TextChunk(choice.version, section, rendered.split(b"\0"))
            self._text_chunks[choice.index] = chunk
        text = choice.take_text()
        return orjson.dumps(text).join(chunk.pieces) if text else b""

    def last_events(self, choices: list[Choice], error: ApiError | None) -> bytes:
        end = super().last_events(choices, error)
        if error or not self.options.include_usage:
            return end
        chunk = self.envelope(_last_version(choices))
        chunk["choices"] = []
        chunk["usage"] = self._usage(choices)
        return data_event(orjson.dumps(chunk)) + end

    # Inside

    def _full_entry(self, delta: Delta) -> Json | None:
        entry = self.entry(delta)
        if entry and delta.finish:
            entry["stop_reason"] = delta.finish.stop_reason
            if self.options.spans:
                entry["weight_versions"] = delta.finish.spans
            form = self.request.expert_form
            if form and form != "sglang":
                entry["routed_experts"] = in_form(form, delta.finish)
        return entry

    def _sglangs_extension(self, delta: Delta) -> Json:
        """Of a request's only choice."""
        if self.request.expert_form != "sglang" or not delta.finish:
            return {}
        return {"sglext": {"routed_experts": in_form("sglang", delta.finish)}}

    def _chunk(self, version: str, entry: Json | None, about: Json | None = None) -> bytes:
        if not entry:
            return b""
        chunk = self.envelope(version)
        chunk["choices"] = [entry]
        if self.options.continuous_usage:
            chunk["usage"] = self._as_usage(self._total)
        elif self.options.include_usage:
            chunk["usage"] = None
        if about:
            chunk |= about
        if self._scores_prompt:
            # Encoding in pieces keeps the dicts of a long prompt from existing all at once.
            return data_event(b"".join(encode_in_pieces(chunk)))
        return data_event(encode(chunk))

    def _prompt_position(self, token: int, score: Score) -> Json:
        logprob, rank, alternatives = score
        ranked = {token: (logprob, rank)}
        for place, (id, value) in enumerate(alternatives[: self.options.prompt_logprobs], 1):
            ranked[id] = (value, place)
        return {
            str(id): {"logprob": value, "rank": place, "decoded_token": self.codec.token_text(id)}
            for id, (value, place) in ranked.items()
        }

    def _usage(self, choices: list[Choice]) -> Json:
        counts = _Counts(
            completion_tokens=sum(len(choice.tokens) for choice in choices),
            # A prompt counts once. Its later choices would count the first one's work as cached.
            cached_tokens=sum(choice.cached_tokens for choice in choices[:: self.request.n]),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
        )
        return self._as_usage(counts)

    def _count(self, delta: Delta) -> None:
        before = self._counted.get(delta.index) or _Counts()
        self._total.completion_tokens += len(delta.tokens)
        self._total.reasoning_tokens += delta.reasoning_tokens - before.reasoning_tokens
        if delta.index % self.request.n == 0:
            self._total.cached_tokens += delta.cached_tokens - before.cached_tokens
        self._counted[delta.index] = _Counts(0, delta.cached_tokens, delta.reasoning_tokens)

    def _as_usage(self, counts: _Counts) -> Json:
        prompt_tokens = self.request.prompt_tokens
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": counts.completion_tokens,
            "total_tokens": prompt_tokens + counts.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        }
        if self.counts_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": counts.reasoning_tokens}
        return usage


def finish_reason(delta: Delta) -> str | None:
    if not delta.finish:
        return None
    if delta.finish.reason == "stop" and delta.finish.called_tools:
        return "tool_calls"
    return delta.finish.reason


def _last_version(choices: list[Choice]) -> str:
    return max(choices, key=lambda choice: len(choice.tokens)).label
