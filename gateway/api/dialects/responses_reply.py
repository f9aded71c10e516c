"""A response object, and the events that build one up."""

import time

import orjson

from gateway.api.dialect import Json, ReplyContext, ReplyOptions
from gateway.api.dialects.items_reply import Item, ItemsReply, named_event
from gateway.text.choice import Choice
from gateway.text.events import Finish
from gateway.text.lazy_json import GAP
from tidegate.runtime.errors import ApiError

_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
# The names of an item's delta and done events begin with these.
_EVENT_PREFIXES = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class ResponsesReply(ItemsReply):
    def __init__(
        self, options: ReplyOptions, echo: dict[str, bytes], context: ReplyContext
    ) -> None:
        """`echo` has the request's settings that a response repeats, each as JSON."""
        super().__init__(options, context)
        self._echo = {name: orjson.Fragment(value) for name, value in echo.items()}
        self._created = int(time.time())
        self._sequence_number = -1  # of the last event
        self._piece_format = b""  # the open item's delta event, less its number and its text

    def whole_reply(self, choice: Choice, finish: Finish) -> Json:
        response = self._response("completed" if finish.reason == "stop" else "incomplete")
        if finish.reason == "stop":
            response["completed_at"] = int(time.time())
        else:
            # None of OpenAI's reasons fits an abort, and its SDK's types allow no other.
            reason = "max_output_tokens" if finish.reason == "length" else None
            response["incomplete_details"] = {"reason": reason}
        response["usage"] = self._usage(choice)
        return response | self.extensions(choice, finish)

    def begin_events(self) -> bytes:
        response = self._response("in_progress")
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def open_events(self, item: Item) -> bytes:
        empty = _as_json(item, "in_progress")
        if item.kind != "call":
            empty["content"] = []
        events = self._event("response.output_item.added", output_index=item.index, item=empty)
        if item.kind != "call":
            events += self._event("response.content_part.added", **_address(item), part=_part(item))
        piece = named_event(
            f"{_EVENT_PREFIXES[item.kind]}.delta",
            sequence_number=GAP,
            **_address(item),
            delta=GAP,
            **_no_logprobs(item),
        )
        self._piece_format = piece.replace(b"\0", b"%d", 1).replace(b"\0", b"%b")
        return events

    def piece_event(self, text: str) -> bytes:
        self._sequence_number += 1
        return self._piece_format % (self._sequence_number, orjson.dumps(text))

    def close_events(self, item: Item) -> bytes:
        done = f"{_EVENT_PREFIXES[item.kind]}.done"
        if item.kind == "call":
            events = self._event(done, **_address(item), name=item.name, arguments=item.text)
        else:
            events = self._event(done, **_address(item), text=item.text, **_no_logprobs(item))
            events += self._event("response.content_part.done", **_address(item), part=_part(item))
        whole = _as_json(item, _final_status(item))
        events += self._event("response.output_item.done", output_index=item.index, item=whole)
        return events

    def end_events(self, choice: Choice, finish: Finish) -> bytes:
        response = self.whole_reply(choice, finish)
        return self._event(f"response.{response['status']}", response=response)

    def error_events(self, choice: Choice, error: ApiError) -> bytes:
        details = error.details()
        # The event's type has these at the top, but OpenAI's SDK raises only for a nested `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        events = self._event("error", **flat, error=details)
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": details["message"]}
        response["usage"] = self._usage(choice)
        return events + self._event("response.failed", response=response)

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence_number += 1
        return named_event(name, sequence_number=self._sequence_number, **fields)

    def _response(self, status: str) -> Json:
        return {
            "id": self.context.id,
            "object": "response",
            "created_at": self._created,
            "model": self.context.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [_as_json(item, _final_status(item)) for item in self.items],
            "usage": None,
            "background": False,
            "previous_response_id": None,
            "store": False,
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


def _as_json(item: Item, status: str) -> Json:
    own: Json
    if item.kind == "call":
        own = {
            "type": "function_call",
            "call_id": f"call_{item.id}",
            "name": item.name,
            "arguments": item.text,
        }
    elif item.kind == "reasoning":
        own = {"type": "reasoning", "summary": [], "content": [_part(item)]}
    else:
        own = {"type": "message", "role": "assistant", "content": [_part(item)]}
    return {"id": _ID_PREFIXES[item.kind] + item.id, "status": status, **own}


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}


def _address(item: Item) -> Json:
    """The fields by which an event names its item."""
    address = {"item_id": _ID_PREFIXES[item.kind] + item.id, "output_index": item.index}
    return address if item.kind == "call" else address | {"content_index": 0}


def _no_logprobs(item: Item) -> Json:
    return {"logprobs": []} if item.kind == "text" else {}


def _final_status(item: Item) -> str:
    return "incomplete" if item.cut_short else "completed"
