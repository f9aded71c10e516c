"""A prompt past the context, in the forms that make Codex compact. Other clients get the 400.

Codex takes any 400 as a plain error. After a stream that fails with the error's code it ends its
turn, and compacts before the next. Within a turn, it compacts only when a reply's usage is high.
"""

import os
import re
import time
from collections.abc import Sequence

from gateway.api.dialect import Json
from gateway.api.dialects.items_reply import named_event
from gateway.api.dialects.responses_body import InputItem
from tidegate.runtime.errors import ApiError
from tidegate.runtime.keys import Headers

_TOO_LONG = "context_length_exceeded"
_VERSION = re.compile(rb"[^/]*/(\d{1,6})\.(\d{1,6})")
# The oldest that is known to read `end_turn`. One that doesn't would take the reply for success.
_GOES_ON_SINCE = (0, 177)
# Codex goes by its own idea of the context, which may be far larger than the model's.
_OVER_ANY_CONTEXT = 1 << 30


class _OverflowInToolLoop(ApiError):
    """The conversation fitted until its tools' latest outputs were added."""


def noting_tool_loop(error: ApiError, items: Sequence[InputItem]) -> ApiError:
    """Codex's request for a summary, and its first one after that, end in a user's message.

    So both get the plain error, and a conversation that can't be made to fit doesn't loop.
    """
    said = (item for item in reversed(items) if item.role not in ("developer", "system"))
    last = next(said, None)
    if error.code == _TOO_LONG and last and last.kind.endswith("_output"):
        return _OverflowInToolLoop(*error.args)
    return error


def error_stream(error: ApiError, headers: Headers) -> bytes | None:
    agent = headers.get(b"user-agent", b"")
    # A program that embeds Codex puts its own name in both headers.
    is_codex = b"originator" in headers or agent.startswith(b"codex")
    is_stream = b"text/event-stream" in headers.get(b"accept", b"")
    if error.code != _TOO_LONG or not is_codex or not is_stream:
        return None
    if isinstance(error, _OverflowInToolLoop) and _version(agent) >= _GOES_ON_SINCE:
        usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": _OVER_ANY_CONTEXT}
        return _empty_stream({"status": "completed", "end_turn": False, "usage": usage})
    return _empty_stream({"status": "failed", "error": error.details()})


def _version(agent: bytes) -> tuple[int, int]:
    found = _VERSION.match(agent)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _empty_stream(end: Json) -> bytes:
    response = {
        "id": f"resp_{os.urandom(16).hex()}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
    }
    created = named_event("response.created", sequence_number=0, response=response)
    ended = named_event(f"response.{end['status']}", sequence_number=1, response=response | end)
    return created + ended
