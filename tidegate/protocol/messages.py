"""What a worker sends on a link: one JSON array per line.

On the wire, the messages are:

    ["intent", Intent]
    ["beat", Report, choices held]
    ["accepted", key] and ["refused", key, [code, message, param]]
    ["images", key, digests]
    ["step", generation, version, outputs]
    ["step", generation, version, outputs, [the adapter's generation, its version]]
    ["end", choice key, reason]
    ["warm", prefix hashes]
    ["room", choices]
    ["ack", the number of a call]
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import Field, TypeAdapter, ValidationError

from readiness.records import Intent, Report, as_json, parse_intent, parse_report
from tidegate.protocol.sampling import EndReason, Extra
from tidegate.protocol.wire import Malformed, describe, readable_keys


class Refusal(NamedTuple):
    # `paused` and `invalid` hold for every worker. After the others, another may still accept.
    code: Literal["paused", "invalid", "overloaded", "unavailable", "caller_limit"]
    message: str
    param: str | None = None  # for `invalid`: what is wrong, or None for a malformed submit


# A choice's key and its token. The token is None where there is only something else to say, such
# as the scores of a prompt. Tuples, since there is one for every token.
Output = Annotated[
    tuple[int, int] | tuple[int, int | None, Extra], Field(union_mode="left_to_right")
]


@dataclass(frozen=True, slots=True)
class NewIntent:
    """Sent first, and whenever the worker learns of a newer intent."""

    intent: Intent


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Sent at intervals, and whenever the report changes."""

    report: Report
    choices_held: int


@dataclass(slots=True)
class Accepted:
    """A submit was admitted whole."""

    key: int


@dataclass(frozen=True, slots=True)
class SubmitRefused:
    """A submit was not admitted at all."""

    key: int
    refusal: Refusal


@dataclass(frozen=True, slots=True)
class ImagesMissing:
    """A submit is held until these files of its images have been sent."""

    key: int
    digests: list[str]


class StepAdapter(NamedTuple):
    """Which generation of the adapter that a request has named."""

    generation: int
    version: str


class Labels(NamedTuple):
    """What a caller is told of the weights that gave an output."""

    version: str  # the adapter's, if there is one
    base_version: str | None = None  # only beside an adapter's


@dataclass(slots=True)
class Step:
    """What one step gave this link's choices of one adapter or of none, and on which weights."""

    generation: int
    version: str
    outputs: list[Output]
    adapter: StepAdapter | None = None

    @property
    def labels(self) -> Labels:
        return Labels(self.adapter.version, self.version) if self.adapter else Labels(self.version)

    @property
    def generations(self) -> tuple[int, int]:
        """The base's, and the adapter's or 0."""
        return self.generation, self.adapter.generation if self.adapter else 0


@dataclass(frozen=True, slots=True)
class Ended:
    """A choice ended between steps."""

    key: int
    reason: EndReason


@dataclass(frozen=True, slots=True)
class PrefixesSeen:
    """Another gateway's prompt is entering the prefix cache."""

    prefix_hashes: list[int]


@dataclass(frozen=True, slots=True)
class Room:
    """How many more choices could start at once. Below zero, it is the size of the backlog."""

    choices: int


@dataclass(slots=True)
class Acknowledged:
    """Every uploaded call up to this one has been carried out."""

    number: int


Message = (
    NewIntent
    | Heartbeat
    | Accepted
    | SubmitRefused
    | ImagesMissing
    | Step
    | Ended
    | PrefixesSeen
    | Room
    | Acknowledged
)


# Sending


def encode(message: Message) -> bytes:
    return orjson.dumps(_as_array(message), option=orjson.OPT_APPEND_NEWLINE)


def _as_array(message: Message) -> tuple[object, ...]:
    match message:
        case Step():
            step = ("step", message.generation, message.version, message.outputs)
            return (*step, tuple(message.adapter)) if message.adapter else step
        case Accepted():
            return "accepted", message.key
        case Acknowledged():
            return "ack", message.number
        case SubmitRefused():
            return "refused", message.key, tuple(message.refusal)
        case Ended():
            return "end", message.key, message.reason
        case ImagesMissing():
            return "images", message.key, message.digests
        case PrefixesSeen():
            return "warm", message.prefix_hashes
        case Room():
            return "room", message.choices
        case Heartbeat():
            return "beat", orjson.Fragment(as_json(message.report)), message.choices_held
        case NewIntent():
            return "intent", orjson.Fragment(as_json(message.intent))


# Receiving

# A line of any other kind may be dropped, and no stream loses by it.
_ESSENTIAL_KINDS = ("step", "accepted", "refused", "images", "end", "beat", "intent")
_OUTPUTS = TypeAdapter(list[Output]).validator
_LONG_OUTPUT = TypeAdapter(tuple[int, int | None, Extra])
_SHORT_OUTPUT = TypeAdapter(tuple[int, int])
_REFUSAL = TypeAdapter(Refusal)
_END_REASON: TypeAdapter[EndReason] = TypeAdapter(EndReason)
_HASHES = TypeAdapter(list[int])
_DIGESTS = TypeAdapter(list[str])


def decode(line: bytes, known: Intent) -> list[Message | Malformed]:
    """The line's message, and a `Malformed` for each piece of it that can't be read.

    `known` is the reader's newest intent. Raises if a line can't be traced to any request, since
    every stream on the link might then have lost a token.
    """
    array = orjson.loads(line)
    match array:
        case ["step", int(generation), str(version), list(outputs)]:
            return _decode_step(generation, version, outputs)
        case ["accepted", int(key)]:
            return [Accepted(key)]
        case ["ack", int(number)]:
            return [Acknowledged(number)]
        case ["step", int(generation), str(version), list(outputs), [int(), str()] as adapter]:
            return _decode_step(generation, version, outputs, StepAdapter(*adapter))
        case ["refused" | "end" | "accepted" | "images", int(key), *_]:
            return [_decode_keyed(key, array)]
        case ["beat", dict(report), int(choices_held)]:
            return [Heartbeat(parse_report(report), choices_held)]
        case ["intent", {"epoch": known.epoch}]:
            return [NewIntent(known)]  # every worker repeats it, and it may list many tensors
        case ["intent", dict(intent)]:
            return [NewIntent(parse_intent(intent))]
        case ["room", int(choices)]:
            return [Room(choices)]
        case ["warm", hashes]:
            try:
                return [PrefixesSeen(_HASHES.validate_python(hashes))]
            except ValidationError as error:
                return [Malformed([], describe(error))]
        case [str(kind), *_] if kind not in _ESSENTIAL_KINDS:
            return [Malformed([], f"there is no message {kind[:40]!r}")]
    raise ValueError("a message is malformed, and names no request")


def _decode_step(
    generation: int, version: str, outputs: list[Any], adapter: StepAdapter | None = None
) -> list[Message | Malformed]:
    try:
        return [Step(generation, version, _OUTPUTS.validate_python(outputs), adapter)]
    except ValidationError:
        return [_decode_alone(generation, version, output, adapter) for output in outputs]


def _decode_alone(
    generation: int, version: str, output: Any, adapter: StepAdapter | None
) -> Step | Malformed:
    if not isinstance(output, list) or not readable_keys(output[:1]):
        raise ValueError("a step's output names no choice")
    shape = _LONG_OUTPUT if len(output) > 2 else _SHORT_OUTPUT
    try:
        return Step(generation, version, [shape.validate_python(output)], adapter)
    except ValidationError as error:
        return Malformed([output[0]], describe(error))


def _decode_keyed(key: int, array: list[Any]) -> Message | Malformed:
    try:
        match array:
            case ["refused", _, refusal]:
                return SubmitRefused(key, _REFUSAL.validate_python(refusal))
            case ["end", _, reason]:
                return Ended(key, _END_REASON.validate_python(reason))
            case ["images", _, digests]:
                return ImagesMissing(key, _DIGESTS.validate_python(digests))
        return Malformed([key], f"{array[0]!r} has the wrong number of fields")
    except ValidationError as error:
        return Malformed([key], describe(error))
