"""A response object, and the events that build one up."""

import contextlib
import time
from typing import NamedTuple

import orjson

from gateway.api.dialect import Json, ReplyContext, ReplyOptions
from gateway.api.dialects.items_reply import Item, ItemsReply, named_event
from gateway.api.dialects.responses_history import item_id, list_contents, stored_name
from gateway.api.dialects.responses_tools import CUSTOM_ARGUMENT, SEARCH, Callee
from gateway.text.choice import Choice
from gateway.text.events import Finish
from gateway.text.lazy_json import GAP
from tidegate.runtime.errors import ApiError

# By an item's kind, which for a call is its tool's.
_ID_PREFIXES = {
    "text": "msg_",
    "reasoning": "rs_",
    "function": "fc_",
    "custom": "ctc_",
    SEARCH: "tsc_",
}
# A client that stores nothing sends back only the reasoning that has some `encrypted_content`.
_NOT_ENCRYPTED = "unencrypted"


class ResponseOptions(NamedTuple):
    echo: dict[str, bytes]  # the request's settings that a response repeats, each as JSON
    callees: dict[str, Callee]  # by the name that the model knows
    store: bool
    marks_reasoning: bool  # with an `encrypted_content`


class ResponsesReply(ItemsReply):
    def __init__(self, options: ReplyOptions, own: ResponseOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self.name = stored_name(context.id)
        self.is_stored = own.store  # until the end, this is only the intention
        self._own = own
        self._echo = {name: orjson.Fragment(value) for name, value in own.echo.items()}
        self._created = int(time.time())
        self._ended: Json | None = None
        self._sequence_number = -1  # of the last event
        # The open item's delta events, each less its number and its text.
        self._piece_format = b""
        self._events_per_piece = 0

    def to_store(self, choices: list[Choice]) -> tuple[bytes, bytes]:
        """Of a response that has ended: the contents of its output, and its other fields."""
        (choice,) = choices
        others = self.whole_reply(choice, self.finished(choice))
        output = others.pop("output")
        others.pop("prompt_token_ids", None)  # in a chain of turns, these would be quadratic
        return list_contents(output), orjson.dumps(others)

    def whole_reply(self, choice: Choice, finish: Finish) -> Json:
        self._ended = self._ended or self._ended_response(choice, finish)
        return self._ended | {"store": self.is_stored}

    def begin_events(self) -> bytes:
        response = self._response("in_progress", [])
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def keepalive_events(self) -> bytes:
        """Codex gives up on a stream that has had only comments for a while."""
        done = [item for item in self.items if item is not self.open_item]
        return self.begin_once() or self._event(
            "response.in_progress", response=self._response("in_progress", done)
        )

    def open_events(self, item: Item) -> bytes:
        empty = self._as_json(item, "in_progress")
        empty |= {name: [] for name in ("content", "summary") if name in empty}
        events = self._event("response.output_item.added", output_index=item.index, item=empty)
        address = self._address(item)
        content = address | {"content_index": 0}
        summary = address | {"summary_index": 0}
        match self._kind(item):
            case "text":
                events += self._event("response.content_part.added", **content, part=_text(item))
                pieces = [_piece("response.output_text.delta", content | {"logprobs": []})]
            case "reasoning":
                events += self._event("response.content_part.added", **content, part=_thought(item))
                added = "response.reasoning_summary_part.added"
                events += self._event(added, **summary, part=_summary(item))
                pieces = [
                    _piece("response.reasoning_text.delta", content),
                    _piece("response.reasoning_summary_text.delta", summary),
                ]
            case "function":
                pieces = [_piece("response.function_call_arguments.delta", address)]
            case _:
                pieces = []  # its arguments can be translated only when they are whole
        self._piece_format = b"".join(pieces)
        self._events_per_piece = len(pieces)
        return events

    def piece_event(self, text: str) -> bytes:
        count = self._events_per_piece
        self._sequence_number = last = self._sequence_number + count
        if count == 1:
            return self._piece_format % (last, orjson.dumps(text))
        if count == 0:
            return b""
        encoded = orjson.dumps(text)
        return self._piece_format % (last - 1, encoded, last, encoded)

    def close_events(self, item: Item) -> bytes:
        whole = self._as_json(item, _final_status(item))
        events = [self._event(name, **fields) for name, fields in self._last_of(item, whole)]
        events.append(self._event("response.output_item.done", output_index=item.index, item=whole))
        return b"".join(events)

    def end_events(self, choice: Choice, finish: Finish) -> bytes:
        response = self.whole_reply(choice, finish)
        return self._event(f"response.{response['status']}", response=response)

    def error_events(self, choice: Choice, error: ApiError) -> bytes:
        details = error.details()
        # The event's type has these at the top, but OpenAI's SDK raises only for a nested `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        events = self._event("error", **flat, error=details)
        response = self._response("failed", self.items)
        response["error"] = {"code": "server_error", "message": details["message"]}
        response["usage"] = self._usage(choice)
        response["store"] = False
        return events + self._event("response.failed", response=response)

    def _last_of(self, item: Item, whole: Json) -> list[tuple[str, Json]]:
        """The names and fields of the events that come before the item's own end."""
        address = self._address(item)
        content = address | {"content_index": 0}
        summary = address | {"summary_index": 0}
        match self._kind(item):
            case "text":
                return [
                    ("response.output_text.done", content | {"text": item.text, "logprobs": []}),
                    ("response.content_part.done", content | {"part": _text(item)}),
                ]
            case "reasoning":
                return [
                    ("response.reasoning_text.done", content | {"text": item.text}),
                    ("response.content_part.done", content | {"part": _thought(item)}),
                    ("response.reasoning_summary_text.done", summary | {"text": item.text}),
                    ("response.reasoning_summary_part.done", summary | {"part": _summary(item)}),
                ]
            case "function":
                call = {"name": whole["name"], "arguments": item.text}
                return [("response.function_call_arguments.done", address | call)]
            case "custom":
                return [
                    ("response.custom_tool_call_input.delta", address | {"delta": whole["input"]}),
                    ("response.custom_tool_call_input.done", address | {"input": whole["input"]}),
                ]
        return []

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence_number += 1
        return named_event(name, sequence_number=self._sequence_number, **fields)

    def _ended_response(self, choice: Choice, finish: Finish) -> Json:
        is_whole = finish.reason == "stop"
        response = self._response("completed" if is_whole else "incomplete", self.items)
        if is_whole:
            response["completed_at"] = int(time.time())
        else:
            # None of OpenAI's reasons fits an abort, and the AI SDK can't read a null one.
            reason = "max_output_tokens" if finish.reason == "length" else "abort"
            response["incomplete_details"] = {"reason": reason}
        response["usage"] = self._usage(choice)
        return response | self.extensions(choice, finish)

    def _response(self, status: str, items: list[Item]) -> Json:
        return {
            "id": self.context.id,
            "object": "response",
            "created_at": self._created,
            "model": self.context.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._as_json(item, _final_status(item)) for item in items],
            "usage": None,
            "background": False,
            "store": self.is_stored,
            "truncation": "disabled",
            **self._echo,
        }

    def _usage(self, choice: Choice) -> Json:
        prompt_tokens = self.request.prompt_tokens
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": prompt_tokens + len(choice.tokens),
        }

    def _as_json(self, item: Item, status: str) -> Json:
        own: Json
        if item.name:
            own = _call(item, self._own.callees[item.name])
        elif item.kind == "reasoning":
            # Clients read one of these or the other. The AI SDK, for one, shows only a summary.
            own = {"type": "reasoning", "summary": [_summary(item)], "content": [_thought(item)]}
            if self._own.marks_reasoning:
                own["encrypted_content"] = _NOT_ENCRYPTED
        else:
            own = {"type": "message", "role": "assistant", "content": [_text(item)]}
        return {"id": self._id(item), "status": status, **own}

    def _kind(self, item: Item) -> str:
        return self._own.callees[item.name].kind if item.name else item.kind

    def _id(self, item: Item) -> str:
        return item_id(_ID_PREFIXES[self._kind(item)], self.name, item.id)

    def _address(self, item: Item) -> Json:
        """The fields by which an event names its item."""
        return {"item_id": self._id(item), "output_index": item.index}


def _piece(name: str, fields: Json) -> bytes:
    """A delta event, as a format that takes its number and its encoded text."""
    event = named_event(name, sequence_number=GAP, **fields, delta=GAP)
    return event.replace(b"\0", b"%d", 1).replace(b"\0", b"%b")


def _call(item: Item, callee: Callee) -> Json:
    call: Json = {"call_id": f"call_{item.id}"}
    if callee.kind == SEARCH:
        arguments = _as_object(item.text or "{}")
        return call | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    call["name"] = callee.name
    if callee.namespace:
        call["namespace"] = callee.namespace
    if callee.kind == "custom":
        return call | {"type": "custom_tool_call", "input": _custom_input(item.text)}
    return call | {"type": "function_call", "arguments": item.text}


def _as_object(arguments: str) -> Json | str:
    """Arguments that are malformed or cut short stay text, so that the client can refuse them."""
    with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        value = orjson.loads(arguments)
        orjson.dumps([[[[value]]]])  # orjson reads deeper nesting than it writes
        if isinstance(value, dict):
            return value
    return arguments


def _custom_input(arguments: str) -> str:
    value = _as_object(arguments)
    if isinstance(value, dict) and isinstance(value.get(CUSTOM_ARGUMENT), str):
        return str(value[CUSTOM_ARGUMENT])
    return arguments


def _text(item: Item) -> Json:
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}


def _thought(item: Item) -> Json:
    return {"type": "reasoning_text", "text": item.text}


def _summary(item: Item) -> Json:
    return {"type": "summary_text", "text": item.text}


def _final_status(item: Item) -> str:
    return "incomplete" if item.cut_short else "completed"
