"""Replies that hold one answer as a list of items: runs of text or thinking, and tool calls.

A stream opens each item, adds pieces to it and closes it, and only then opens the next.
"""

import secrets
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import orjson

from gateway.api.dialect import Json, Reply, ReplyContext, ReplyOptions
from gateway.text.choice import Choice
from gateway.text.event_buffer import ANSWER, THOUGHT
from gateway.text.events import CallDelta, Delta, Event, Finish, Reasoning
from tidegate.runtime.errors import ApiError

Kind = Literal["text", "reasoning", "call"]

_KINDS: dict[int, Kind] = {ANSWER: "text", THOUGHT: "reasoning"}


@dataclass(slots=True)
class Item:
    kind: Kind
    index: int
    id: str  # unique, for a dialect to put a prefix on
    name: str | None = None  # of the tool that is called
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class ItemsReply(Reply):
    """A dialect gives the whole reply, and the events of each step of a stream."""

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        super().__init__(context)
        self.options = options
        self.items: list[Item] = []
        self.cached_tokens = 0
        self.open_item: Item | None = None
        self._finish: Finish | None = None
        self._begun = False

    # For a dialect to supply

    @abstractmethod
    def whole_reply(self, choice: Choice, finish: Finish) -> Json: ...

    @abstractmethod
    def begin_events(self) -> bytes: ...

    @abstractmethod
    def open_events(self, item: Item) -> bytes: ...

    @abstractmethod
    def piece_event(self, text: str) -> bytes:
        """Of the item that was opened last. This runs for every token."""

    @abstractmethod
    def close_events(self, item: Item) -> bytes: ...

    @abstractmethod
    def end_events(self, choice: Choice, finish: Finish) -> bytes: ...

    @abstractmethod
    def error_events(self, choice: Choice, error: ApiError) -> bytes: ...

    # For a dialect to use

    def begin_once(self) -> bytes:
        """The stream's first events, unless they have gone out."""
        if self._begun:
            return b""
        self._begun = True
        return self.begin_events()

    def finished(self, choice: Choice) -> Finish:
        """Of a choice that has ended. Unless it was streamed, this first makes its items."""
        if self._finish:
            return self._finish
        delta = choice.take_delta()
        self._note_cached_tokens(delta)
        assert delta.finish
        for event in delta.events:
            item = self._new_item(event)
            if item:
                self.items.append(item)
            if _text_of(event):
                self.items[-1].pieces.append(_text_of(event))
        self._note_finish(delta.finish)
        return delta.finish

    def extensions(self, choice: Choice, finish: Finish) -> Json:
        """What chat tells of a choice, and the dialect has no place for."""
        added: Json = {"system_fingerprint": choice.label}
        if self.options.spans:
            added["weight_versions"] = finish.spans
        if self.options.token_ids:
            added["prompt_token_ids"] = self.request.prompts[0]
            added["token_ids"] = choice.tokens
        return added

    # Reply

    def as_json(self, choices: list[Choice]) -> Json:
        (choice,) = choices
        return self.whole_reply(choice, self.finished(choice))

    def events_of(self, delta: Delta) -> bytes:
        self._note_cached_tokens(delta)
        rendered = [self.begin_once()]
        for event in delta.events:
            item = self._new_item(event)
            if item:
                rendered.append(self._close())
                self.items.append(item)
                self.open_item = item
                rendered.append(self.open_events(item))
            text = _text_of(event)
            if text:
                self.items[-1].pieces.append(text)
                rendered.append(self.piece_event(text))
        if delta.finish:
            self._note_finish(delta.finish)
            rendered.append(self._close())
        return b"".join(rendered)

    def next_events(self, choice: Choice) -> bytes:
        item = self.open_item
        section = choice.steady_section
        if item and section is not None and item.kind == _KINDS.get(section, "call"):
            text = choice.take_text()
            if not text:
                return b""
            item.pieces.append(text)
            return self.piece_event(text)
        return self.events_of(choice.take_delta())

    def last_events(self, choices: list[Choice], error: ApiError | None) -> bytes:
        (choice,) = choices
        if error:
            if self.open_item:
                self.open_item.cut_short = True
            return self.begin_once() + self.error_events(choice, error)
        assert self._finish
        return self.end_events(choice, self._finish)

    # Inside

    def _new_item(self, event: Event) -> Item | None:
        """The item that the event begins, unless it adds to the last one."""
        if isinstance(event, CallDelta):
            if event.name is None:
                return None
            return Item("call", len(self.items), secrets.token_hex(12), event.name)
        kind: Kind = "reasoning" if isinstance(event, Reasoning) else "text"
        if not _text_of(event) or (self.items and self.items[-1].kind == kind):
            return None
        return Item(kind, len(self.items), secrets.token_hex(12))

    def _note_cached_tokens(self, delta: Delta) -> None:
        # After a move, the next worker's cache may also hold some of the output.
        self.cached_tokens = min(delta.cached_tokens, self.request.prompt_tokens)

    def _note_finish(self, finish: Finish) -> None:
        self._finish = finish
        if self.items:
            self.items[-1].cut_short = finish.reason != "stop" or finish.has_unfinished_call

    def _close(self) -> bytes:
        item = self.open_item
        self.open_item = None
        return self.close_events(item) if item else b""


def named_event(name: str, /, **fields: object) -> bytes:
    data = orjson.dumps({"type": name, **fields})
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def _text_of(event: Event) -> str:
    if isinstance(event, str):
        return event
    return event.text if isinstance(event, Reasoning) else event.arguments
