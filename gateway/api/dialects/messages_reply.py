"""A message, the events that build one up, and Anthropic's errors."""

import base64
import contextlib

import orjson

from gateway.api.dialect import Json, ReplyContext, ReplyOptions
from gateway.api.dialects.items_reply import Item, ItemsReply, named_event
from gateway.api.validation.bodies import bad
from gateway.text.choice import Choice
from gateway.text.events import Finish
from gateway.text.lazy_json import GAP
from tidegate.runtime.errors import ApiError

# Nothing checks it, but clients send back only the thinking that has a signature.
_SIGNATURE = "unsigned"
# A hidden thought follows this in its signature, in base64. Any gateway can then read it back, and
# it needs no key, since its caller could have asked to see it.
_CARRYING_SIGNATURE = "tidegate.1."
_DELTAS = {
    "text": {"type": "text_delta", "text": GAP},
    "reasoning": {"type": "thinking_delta", "thinking": GAP},
    "call": {"type": "input_json_delta", "partial_json": GAP},
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesReply(ItemsReply):
    def __init__(self, options: ReplyOptions, hides_thoughts: bool, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._hides_thoughts = hides_thoughts
        self._piece_format = b""  # the open block's delta event, less its text; empty if hidden

    def whole_reply(self, choice: Choice, finish: Finish) -> Json:
        message = self._message([self._block(item) for item in self.items])
        message["usage"] = self._final_usage(choice)
        return message | self._stop(choice, finish) | self.extensions(choice, finish)

    def begin_events(self) -> bytes:
        return named_event("message_start", message=self._message([]))

    def keepalive_events(self) -> bytes:
        return self.begin_once() + named_event("ping")

    def open_events(self, item: Item) -> bytes:
        piece = named_event("content_block_delta", index=item.index, delta=_DELTAS[item.kind])
        hidden = self._hides_thoughts and item.kind == "reasoning"
        self._piece_format = b"" if hidden else piece.replace(b"\0", b"%b")
        block = self._block(item)
        if item.kind == "reasoning":
            block["signature"] = ""
        return named_event("content_block_start", index=item.index, content_block=block)

    def piece_event(self, text: str) -> bytes:
        return self._piece_format and self._piece_format % orjson.dumps(text)

    def close_events(self, item: Item) -> bytes:
        stop = named_event("content_block_stop", index=item.index)
        if item.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": self._block(item)["signature"]}
        return named_event("content_block_delta", index=item.index, delta=signature) + stop

    def end_events(self, choice: Choice, finish: Finish) -> bytes:
        delta = self._stop(choice, finish) | self.extensions(choice, finish)
        usage = self._final_usage(choice)
        return named_event("message_delta", delta=delta, usage=usage) + named_event("message_stop")

    def error_events(self, choice: Choice, error: ApiError) -> bytes:
        return named_event("error", error=_details(error))

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.context.id,
            "type": "message",
            "role": "assistant",
            "model": self.context.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._prompt_usage() | {"output_tokens": 0},
        }

    def _block(self, item: Item) -> Json:
        if item.kind == "text":
            return {"type": "text", "text": item.text}
        if item.kind == "call":
            input = _as_input(item.text or "{}")
            return {"type": "tool_use", "id": f"toolu_{item.id}", "name": item.name, "input": input}
        if self._hides_thoughts:
            signature = _CARRYING_SIGNATURE + base64.b64encode(item.text.encode()).decode()
            return {"type": "thinking", "thinking": "", "signature": signature}
        return {"type": "thinking", "thinking": item.text, "signature": _SIGNATURE}

    def _stop(self, choice: Choice, finish: Finish) -> Json:
        sequence = None
        if finish.reason == "length":
            reached_max = len(choice.tokens) >= self.request.sampling.max_tokens
            reason = "max_tokens" if reached_max else "model_context_window_exceeded"
        elif finish.reason != "stop":
            reason = "pause_turn"  # unfinished, and to be sent back in order to go on
        elif finish.called_tools:
            reason = "tool_use"
        elif isinstance(finish.stop_reason, str):
            reason = "stop_sequence"
            sequence = finish.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _prompt_usage(self) -> Json:
        """Unlike OpenAI's, these three add up to the prompt."""
        return {
            "input_tokens": self.request.prompt_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
        }

    def _final_usage(self, choice: Choice) -> Json:
        return {
            **self._prompt_usage(),
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        }


def thought_in(signature: str, param: str) -> str:
    """The thought that a block's signature carries. Another server's carries none for us."""
    if not signature.startswith(_CARRYING_SIGNATURE):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRYING_SIGNATURE), validate=True).decode()
    except ValueError:
        # It begins with Anthropic's words, by which clients know to drop their thinking blocks.
        problem = "Invalid `signature` in `thinking` block; send it back as it came"
        raise bad(f"{param}.signature", problem) from None


def error_body(error: ApiError, request_id: str) -> bytes:
    return orjson.dumps({"type": "error", "error": _details(error), "request_id": request_id})


def _details(error: ApiError) -> Json:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    details: Json = {**error.details(), "type": _ERROR_TYPES.get(error.status, default_type)}
    if error.param == "thread":
        # The SDK's tool runner asks for a thread unbidden, and on this code goes on without one.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return details


def _as_input(arguments: str) -> object:
    """An input must be an object, so arguments that are malformed or cut short are put in one."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return orjson.Fragment(arguments)  # as written, since parsing rounds long numbers
    return {"INVALID_JSON": arguments}
