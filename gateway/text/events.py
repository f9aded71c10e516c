"""A choice's output in no dialect. A dialect renders these, and needs to know nothing else."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap

from gateway.text.experts import RoutedExperts
from tidegate.protocol.masks import Mask
from tidegate.protocol.sampling import Score

_HEAD = struct.Struct("<dII")  # the logprob, the rank, and how many alternatives follow
_ALTERNATIVE = struct.Struct("<Id")  # the token and its logprob


@dataclass(slots=True)
class Reasoning:
    """A piece of the model's thinking."""

    text: str


@dataclass(slots=True)
class CallDelta:
    """A piece of a tool call. A call's pieces come in a row.

    Their arguments add up to JSON, unless the model wrote them wrongly or was cut off.
    """

    index: int
    name: str | None  # set on a call's first piece only
    arguments: str


# In the order in which the model wrote them. A `str` is a piece of the answer, and may be empty.
Event = str | Reasoning | CallDelta


@dataclass(slots=True)
class Span:
    """The output tokens from `start` up to `end` were sampled by the weights labelled `version`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class AdapterSpan(Span):
    """Its `version` is an adapter's, which was applied to the weights labelled `base_version`."""

    base_version: str


@dataclass(slots=True)
class Finish:
    reason: str  # stop, length, abort or error
    stop_reason: str | int | None  # the caller's stop string or stop token, if one was met
    called_tools: bool  # and finished the calls
    spans: list[Span]
    has_unfinished_call: bool = False  # its last, whose arguments could not be made JSON
    routed_experts: RoutedExperts | None = None


@dataclass(slots=True)
class Delta:
    """What one choice has gained since its last delta. It shares nothing that can still change."""

    index: int  # of the choice
    prompt: int  # the index of its prompt
    first: bool
    version: str  # the choice's label
    events: list[Event]
    tokens: list[int]
    packed_scores: bytearray  # one for each token, if they were asked for
    masks: Sequence[Mask]  # likewise
    prompt_scores: list[Score] | None  # only in the first
    finish: Finish | None
    # The choice's counts so far.
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    scored_tokens: list[int] | None = None  # if only the answer's have scores
    base_version: str | None = None  # if `version` is an adapter's

    @property
    def text(self) -> str:
        return "".join([event for event in self.events if isinstance(event, str)])

    @property
    def reasoning(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, Reasoning)])

    def scores(self) -> Iterator[Score]:
        return _unpack_scores(self.packed_scores)

    def extend(self, later: "Delta") -> None:
        self.events += later.events
        self.tokens += later.tokens
        self.packed_scores += later.packed_scores
        if self.scored_tokens is not None:
            self.scored_tokens += later.scored_tokens or []
        self.masks = [*self.masks, *later.masks]
        self.finish = later.finish
        self.cached_tokens = later.cached_tokens
        self.reasoning_tokens = later.reasoning_tokens


def pack_score(score: Score) -> bytes:
    """As Python objects, scores would take ten times the memory."""
    logprob, rank, alternatives = score
    head = _HEAD.pack(logprob, rank, len(alternatives))
    if not alternatives:
        return head
    return head + b"".join(starmap(_ALTERNATIVE.pack, alternatives))


def _unpack_scores(packed: bytearray) -> Iterator[Score]:
    end = 0
    while end < len(packed):
        logprob, rank, count = _HEAD.unpack_from(packed, end)
        start = end + _HEAD.size
        end = start + count * _ALTERNATIVE.size
        alternatives = list(_ALTERNATIVE.iter_unpack(packed[start:end])) if count else []
        yield logprob, rank, alternatives
