"""What an inference route must supply: a parser for its body, and a reply in its own shapes.

A dialect knows nothing of links or workers, and nothing else knows its field names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

from gateway.api.validation.bodies import Body
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.fields import V1Fields
from gateway.text.choice import Choice
from gateway.text.codec import Codec
from gateway.text.events import Delta
from gateway.text.lazy_json import encode, encode_in_pieces
from gateway.valid_request import ValidRequest
from tidegate.runtime.errors import ApiError
from tidegate.runtime.keys import Headers

T = TypeVar("T")
Json = dict[str, Any]

CLIENT_LEFT = 499  # as a status, in logs and metrics


class ReplyContext(NamedTuple):
    id: str
    request: ValidRequest
    model_name: str
    codec: Codec
    is_split: bool = False  # so even a reply that has no `model` otherwise says who answered


@dataclass(slots=True)
class ReplyOptions:
    """What a caller has asked to see."""

    stream: bool
    include_usage: bool
    continuous_usage: bool
    spans: bool
    prompt_logprobs: int | None
    token_ids: bool
    tokens_as_ids: bool = False

    @classmethod
    def of(cls, fields: V1Fields, *, tokens_as_ids: bool | None = None) -> Self:
        return cls(
            stream=bool(fields.stream),
            include_usage=fields.include_usage,
            continuous_usage=fields.continuous_usage,
            spans=bool(fields.return_weight_versions),
            prompt_logprobs=fields.prompt_logprobs,
            token_ids=bool(fields.return_token_ids),
            tokens_as_ids=bool(tokens_as_ids),
        )


class Reply(ABC):
    """Renders one request's output, either whole or as server-sent events."""

    extra_values = 0  # how many numbers a whole one holds, besides tokens and their logprobs

    def __init__(self, context: ReplyContext) -> None:
        self.context = context
        self.request = context.request
        self.codec = context.codec

    @abstractmethod
    def as_json(self, choices: list[Choice]) -> object:
        """The whole reply. Its long lists should be lazy."""

    @abstractmethod
    def events_of(self, delta: Delta) -> bytes: ...

    def next_events(self, choice: Choice) -> bytes:
        """A dialect may have a faster path to the same bytes."""
        return self.events_of(choice.take_delta())

    def keepalive_events(self) -> bytes:
        """For a stream that has been silent for a while."""
        return b": waiting\n\n"

    def last_events(self, choices: list[Choice], error: ApiError | None) -> bytes:
        failure = data_event(error.body()) if error else b""
        return failure + data_event(b"[DONE]")

    def whole(self, choices: list[Choice]) -> bytes:
        return encode(self.as_json(choices))

    def whole_in_pieces(self, choices: list[Choice]) -> Iterator[bytes]:
        """The same bytes as `whole`, each piece rendered only when it is asked for."""
        yield from encode_in_pieces(self.as_json(choices))


def data_event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Storing(NamedTuple):
    """That a response is to be stored."""

    conversation: bytes
    is_demanded: bool  # if so, the request fails when it can't be


@dataclass(frozen=True, slots=True)
class Lookup(Generic[T]):
    """What parsing gives in place of its result, for a body that refers to stored responses."""

    previous: str | None  # the stored name of the one that it goes on from
    referenced: dict[str, str]  # those of the ones whose items it names, with a field for errors
    body: bytes
    job: Callable[[bytes, Catalog], T]  # takes what was found, joined to the body
    needs_model: bool = False  # the previous response's


class ParsedBody(NamedTuple):
    """A large body is parsed in a child process, so all of this must pickle."""

    request: ValidRequest
    stream: bool
    make_reply: Callable[[ReplyContext], Reply]
    reply_id: str | None  # if the caller chose one
    ignored_fields: list[str]
    storing: Storing | None = None


@dataclass(frozen=True, slots=True)
class Dialect:
    path: str
    id_prefix: str
    body: type[Body]  # for /openapi.json
    parse: Callable[[bytes, Catalog], ParsedBody | Lookup[ParsedBody]]  # raises ApiError
    # The body of an error on its path and those below, where that is not in OpenAI's shape. It is
    # given the request's id.
    error_body: Callable[[ApiError, str], bytes] | None = None
    # For a client that knows some error only in a stream: that stream's events, or else None.
    error_stream: Callable[[ApiError, Headers], bytes | None] | None = None
