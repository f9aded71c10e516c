"""What an inference route must supply: a parser for its body, and a reply in its own shapes.

A dialect knows nothing of links or workers, and nothing else knows its field names.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gateway.api.validation.bodies import Body
from gateway.api.validation.validator import Catalog
from gateway.text.choice import Choice
from gateway.text.codec import Codec
from gateway.text.events import Delta
from gateway.valid_request import ValidRequest
from tidegate.runtime.errors import ApiError

Json = dict[str, Any]


class Reply(Protocol):
    """Renders one request's output, either whole or as server-sent events."""

    def whole(self, choices: list[Choice]) -> bytes: ...

    def whole_in_pieces(self, choices: list[Choice]) -> Iterator[bytes]:
        """The same bytes as `whole`, each piece rendered only when it is asked for."""

    def events_of(self, delta: Delta) -> bytes: ...

    def next_events(self, choice: Choice) -> bytes:
        """The same as `events_of(choice.take_delta())`, but free to take a faster path."""

    def last_events(self, choices: list[Choice], error: ApiError | None) -> bytes: ...


class ReplyContext(NamedTuple):
    id: str
    request: ValidRequest
    model_name: str
    codec: Codec


class ParsedBody(NamedTuple):
    """A large body is parsed in a child process, so all of this must pickle."""

    request: ValidRequest
    stream: bool
    make_reply: Callable[[ReplyContext], Reply]
    reply_id: str | None  # if the caller chose one
    ignored_fields: list[str]


@dataclass(frozen=True, slots=True)
class Dialect:
    path: str
    id_prefix: str
    body: type[Body]  # for /openapi.json
    parse: Callable[[bytes, Catalog], ParsedBody]  # raises ApiError
    # The body of an error on its path and those below, where that is not in OpenAI's shape. It is
    # given the request's id.
    error_body: Callable[[ApiError, str], bytes] | None = None
