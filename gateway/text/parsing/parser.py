"""Splits one choice's text into thoughts, an answer and calls, whatever the model's formats.

However the text is split into pieces, the events add up to the same.
"""

from collections.abc import Sized

from gateway.text import formats
from gateway.text.event_buffer import ANSWER, EventBuffer
from gateway.text.parsing.answer_scores import AnswerScores
from gateway.text.parsing.calls import (
    CallReader,
    JsonCallReader,
    LiteralCallReader,
    NamedCallReader,
)
from gateway.text.parsing.headers import Header, missing_header, read_header
from gateway.text.parsing.options import ParseOptions, ToolOptions
from gateway.text.parsing.reader import Reader, Reading
from gateway.text.parsing.scanners import Sink, UntilTag, discard
from gateway.text.parsing.tagged_calls import TaggedCallReader

_CALL_READERS: dict[type[formats.CallFormat], type[CallReader]] = {
    formats.JsonCalls: JsonCallReader,
    formats.NamedCalls: NamedCallReader,
    formats.TaggedCalls: TaggedCallReader,
    formats.LiteralCalls: LiteralCallReader,
    formats.HarmonyCalls: JsonCallReader,
}
_FENCE = "```"


class OutputParser:
    def __init__(self, options: ParseOptions, buffer: EventBuffer, tokens: Sized) -> None:
        """`tokens` are the choice's, and grow as it does. They are only counted."""
        # Once nothing is left to look for, further text is the answer's, and needn't come here.
        self.finished = False
        self._options = options
        self._buffer = buffer
        self._tokens = tokens
        self.answer_scores = AnswerScores() if options.scores_answer_alone else None
        self._add_answer = self._add_scored_answer if self.answer_scores else buffer.add_answer
        self._reader = Reader()
        self._calls: CallReader | None = None
        if options.tools:
            reader_type = _CALL_READERS[type(options.tools.format)]
            self._calls = reader_type(options.tools, self._reader, buffer)
        self._tokens_in_past_thoughts = 0
        self._thought_began: int | None = None  # at which token, while a thought is open
        self._parsing = self._parse()
        next(self._parsing, None)

    @property
    def reasoning_tokens(self) -> int:
        if self._thought_began is None:
            return self._tokens_in_past_thoughts
        return self._tokens_in_past_thoughts + len(self._tokens) - self._thought_began

    @property
    def is_thinking(self) -> bool:
        return self._thought_began is not None

    def push_scored(self, text: str) -> None:
        """In place of `push`, if there are `answer_scores`."""
        assert self.answer_scores
        self.answer_scores.add_text(text)
        self.push(text)

    def push(self, text: str) -> None:
        reader = self._reader
        if reader.scanner:
            rest = reader.scanner.scan(text)
            if rest is None:
                return
            reader.scanner = None
            text = rest
        elif self.finished:
            self._add_answer(text)
            return
        reader.feed(text)
        next(self._parsing, None)

    def end(self, *, cut_off: bool) -> None:
        self._reader.ended = True
        self._reader.cut_off = cut_off
        next(self._parsing, None)
        if self.answer_scores:
            self.answer_scores.end()

    def _parse(self) -> Reading[None]:
        if framing := self._options.framing:
            yield from self._messages(framing)
        else:
            yield from self._opening_thought()
            yield from self._answer()
        self._buffer.begin(ANSWER)
        self._add_just_read(self._reader.take_rest())
        self.finished = True

    # Thoughts

    def _opening_thought(self) -> Reading[None]:
        reader = self._reader
        format = self._options.thoughts
        start = self._options.start
        if not format or start == "answer":
            return
        if start == "turn" and not (yield from reader.accept_after_space(format.open)):
            reader.rewind()
            return
        if start == "thought":
            # A model may repeat the tag that its prompt ends with.
            self._thought_began = 0
            yield from reader.accept_after_space(format.open)
        if start != "after_thought":
            yield from self._thought((format.close,), began=0)
        if self._options.answer_grammar != "text":  # whose every character counts
            yield from reader.skip_space()
        reader.taken()

    def _thought(self, ends: tuple[str, ...], began: int) -> Reading[None]:
        self._thought_began = began
        yield from self._reader.skip_space()
        self._reader.taken()
        sink = self._buffer.add_thought if self._options.shows_reasoning else discard
        yield from self._reader.until(ends, sink, trims=True)
        self._tokens_in_past_thoughts = self.reasoning_tokens
        self._thought_began = None

    # The answer, and the calls within it

    def _answer(self, ends: tuple[str, ...] = ()) -> Reading[None]:
        """Returns at one of `ends`, or as soon as there is nothing to look for."""
        called = yield from self._opening_calls()
        if self._options.answer_grammar and not called:
            return
        reader = self._reader
        call_tag = self._call_tag()
        inner_tag = self._inner_call_tag()
        # Under a grammar, a line that begins with the inner tag is a call even within a fence.
        fence = _FENCE if self._calls and inner_tag and not self._calls.tools.in_grammar else ""
        thoughts = self._options.thoughts
        thought_tag = thoughts.open if thoughts and thoughts.anywhere else ""
        tags = tuple(tag for tag in (call_tag, inner_tag, fence, thought_tag, *ends) if tag)
        if not tags and called:
            yield from reader.skip_space()
            reader.taken()
        in_fence = False
        yield from self._calls_without_tag()
        while tags:
            self._answer_resumes()
            # The space before a call is the format's, and not the answer's.
            prose = UntilTag(tags, self._add_answer, trims=self._calls is not None)
            yield from reader.run(prose)
            found = prose.found
            if not found or found in ends:
                self._add_answer("" if self._buffer.calls else prose.space)
                return
            if found == fence or (found == inner_tag and (in_fence or "\n" not in prose.space)):
                in_fence ^= found == fence
                self._add_answer(prose.space + found)
            elif self._calls and found in (call_tag, inner_tag):
                reader.remember(prose.space + found)
                if found == inner_tag:
                    reader.rewind()
                was_call = yield from self._calls.read()
                self._add_just_read(reader.taken())
                if was_call:
                    yield from self._calls_without_tag()
            elif thoughts:
                self._add_answer(prose.space)
                yield from self._thought((thoughts.close,), began=len(self._tokens) - 1)

    def _calls_without_tag(self) -> Reading[None]:
        """At the answer's start, or after a call."""
        while self._calls and self._inner_call_tag():
            if not (yield from self._calls.read()):
                self._reader.rewind()
                return

    def _answer_resumes(self, characters_back: int = 0) -> None:
        if self.answer_scores:
            self.answer_scores.answer_resumes(self._reader.unread + characters_back)

    def _add_just_read(self, text: str) -> None:
        self._answer_resumes(len(text))
        self._add_answer(text)

    def _add_scored_answer(self, text: str) -> None:
        assert self.answer_scores
        self.answer_scores.add_answer(text)
        self._buffer.add_answer(text)

    def _inner_call_tag(self) -> str:
        """The tag before a call's name. A model that forgets the first may begin a line with it."""
        format = self._calls.tools.format if self._calls else None
        if not isinstance(format, formats.TaggedCalls) or format.framing:
            return ""
        return format.before_name

    def _call_tag(self) -> str:
        if not self._calls or self._calls.tools.format.framing:
            return ""
        return self._calls.tools.format.open

    def _opening_calls(self) -> Reading[bool]:
        """Calls at the very start. Only there can they lack a tag, or stand for a JSON answer."""
        if not self._calls:
            return False
        reader = self._reader
        format = self._calls.tools.format
        tag = self._call_tag()
        tagged = tag and (yield from reader.accept_after_space(tag))
        bare = isinstance(format, formats.JsonCalls) and format.bare
        if (tagged or bare) and (yield from self._calls.read()):
            self._add_just_read(reader.taken())
            return True
        reader.rewind()
        return False

    # A row of messages

    def _messages(self, framing: formats.Framing) -> Reading[None]:
        reader = self._reader
        began = 0
        header: Header | None = missing_header(framing)
        if self._options.start != "answer":
            header = yield from read_header(reader, framing)
        while header:
            calls = self._calls
            if calls and header.function in calls.tools.types:
                yield from self._arguments_message(calls.begin_call(header.function), framing)
            elif calls and (yield from self._is_call(header, calls.tools)):
                yield from self._call_message(calls, framing)
            elif header.kind == "thought" and self._options.thoughts:
                yield from self._thought(framing.ends, began)
            elif header.kind == "thought":
                self._answer_resumes()
                yield from reader.until(framing.ends, self._add_answer)
            elif self._options.answer_grammar:
                yield from self._answer()
                if framing.closes_last:
                    yield from self._answer_up_to_last(framing.ends[0])
                return
            else:
                yield from self._answer(framing.ends)
                if header.kind == "answer":
                    self._calls = None  # what reads as a call after this is only quoted
            began = len(self._tokens)
            header = yield from read_header(reader, framing)

    def _is_call(self, header: Header, tools: ToolOptions) -> Reading[bool]:
        if header.kind == "call":
            return True
        # A tool may be named "user" or "self".
        return header.recipient in tools.types and (yield from self._reader.sees(tools.format.open))

    def _answer_up_to_last(self, tag: str) -> Reading[None]:
        """An answer under a grammar may quote the tag."""
        reader = self._reader
        self._answer_resumes()
        while (yield from reader.until((tag,), self._add_answer)) and (yield from reader.peek()):
            self._add_answer(tag)

    def _arguments_message(self, sink: Sink, framing: formats.Framing) -> Reading[None]:
        reader = self._reader
        yield from reader.skip_space()
        if (yield from reader.sees("{")):
            yield from reader.brackets(sink)
            sink = discard
        reader.taken()
        yield from reader.until(framing.ends, sink)

    def _call_message(self, calls: CallReader, framing: formats.Framing) -> Reading[None]:
        """What is no call in it belongs to the answer."""
        reader = self._reader
        while True:
            yield from reader.accept_after_space(calls.tools.format.open)
            if not (yield from calls.read()):
                break
        reader.rewind()
        self._answer_resumes()
        yield from reader.until(framing.ends, self._add_answer, trims=True)
