"""What a gateway sends on a link.

Each call carries `{"number", "intent", "commands"}`, and calls arrive in order. A worker ignores a
number that it has seen, so a retry is harmless. A call without commands is the gateway's heartbeat.
On the wire, the commands are:

    ["submit", Submit]
    ["abort", choice keys] and ["stop", choice keys]
    ["source", [choice keys, URL, generation]], with the adapter's generation too if there is one
    ["give_back", choices]
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import orjson
from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, with_config

from readiness.records import Intent, as_json, parse_intent
from tidegate.protocol.images import IMAGES, PromptImage
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.prompts import UnreadPrompt, set_prompts_aside
from tidegate.protocol.sampling import Count, Sampling
from tidegate.protocol.wire import Malformed, describe, readable_keys

# Among the features in a worker's report, if it honours a caller's field of this name.
MAX_RUNNING = "max_running"

# The prompts of a call with more bytes than this are parsed one by one, as each starts.
_LARGE_CALL = 1 << 20
_PromptsOnTheWire = list[Annotated[list[int], Field(min_length=1)]]


@dataclass(slots=True)
class ChoiceStart:
    """One choice of a Submit. With `output`, it continues a sequence that began elsewhere."""

    key: int
    prompt: Count  # index into Submit.prompts
    choice: Annotated[int, Field(ge=0, lt=2**31)]  # selects the choice's random numbers
    output: list[int]


@dataclass(frozen=True, slots=True)
class Caller:
    """Whose request it is, and what that entitles it to."""

    name: str
    weight: Annotated[float, Field(gt=0)] = 1.0
    max_waiting: Count | None = None  # choices in one worker's queue
    may_jump: bool = False  # its priorities order its requests among everyone's, not only its own
    max_running: Annotated[int, Field(ge=1)] | None = None  # choices in one worker's batch


# Of every request to a gateway that has one key or none.
SOLE_CALLER = Caller("default", may_jump=True)


# To ignore a field that we don't know could change the answer.
@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class Submit:
    """A request's unfinished choices, admitted all or none."""

    key: int
    prompts: Annotated[
        Sequence[list[int] | UnreadPrompt],
        GetPydanticSchema(lambda _, schema_of: schema_of(_PromptsOnTheWire)),
    ]
    choices: Annotated[list[ChoiceStart], Field(min_length=1)]
    sampling: Sampling
    priority: int = 0
    cache_salt: str = ""
    # True once any worker has accepted the request. A pause then holds it instead of refusing it.
    continuation: bool = False
    # The generation that sampled its last token. Older weights must not continue it.
    generation: int = 0
    # The worker passes these on to the other gateways, for their routing.
    prefix_hashes: Annotated[list[int], Field(alias="marks")] = field(default_factory=list)
    # "give" computes the prompt and retains its blocks. "take" waits for a `HandOff`.
    handoff: Literal["give", "take"] | None = None
    caller: Caller = SOLE_CALLER
    # It has changed queues often enough, so a `GiveBack` passes it over.
    no_requeue: Annotated[bool, Field(alias="stays")] = False
    images: Sequence[tuple[PromptImage, ...]] = ()  # of each prompt, if any has some
    adapter: str | None = None  # its name. Only to a worker that reports holding it.
    adapter_generation: int = 0  # as `generation`
    # For each choice, the first position whose routed experts the gateway lacks, if it wants any.
    experts_from: Sequence[Count] = ()
    pooled: Sequence[PooledInput] = ()  # of each prompt. Only to a worker whose model pools.
    # Beside `pooled`: once it has started, a commit or a `keep` pause waits for it to finish.
    holds_updates: bool = False

    @property
    def needed_features(self) -> tuple[str, ...]:
        return needed_features(self.sampling, self.images, self.caller)


def needed_features(
    sampling: Sampling, images: Sequence[tuple[PromptImage, ...]], caller: Caller
) -> tuple[str, ...]:
    """A worker gets a request only if its report lists all of these among its `features`."""
    needed = (*sampling.needed_features, IMAGES) if images else sampling.needed_features
    return (*needed, MAX_RUNNING) if caller.max_running else needed


@dataclass(frozen=True, slots=True)
class End:
    """End these choices: their caller has left ("abort"), or they met a stop string ("stop")."""

    keys: list[int]
    reason: Literal["abort", "stop"]


@dataclass(frozen=True, slots=True)
class HandOff:
    """Lets choices that wait for a hand-off go on.

    They pull their prompt's KV from `url`. If there is none, or the KV is of another generation
    than the worker's weights or its adapter, they compute it.
    """

    keys: list[int]
    url: str | None
    generation: int
    adapter_generation: int = 0


@dataclass(frozen=True, slots=True)
class GiveBack:
    """Another worker has room. End about so many choices as "requeued", by whole requests.

    Only this link's requests may go, and only those of which no choice has started.
    """

    choices: int


Command = Submit | End | HandOff | GiveBack


@dataclass(frozen=True, slots=True)
class Call:
    number: int
    intent: Intent | None  # only when the worker may not have it yet
    commands: list[Command | Malformed]


# Sending

# Listed by name, so that a field which is added to Sampling can't reach a worker that lacks it.
_SAMPLING_FIELDS = (
    "max_tokens",
    "seed",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "min_tokens",
    "stop_token_ids",
    "logprobs",
    "prompt_logprobs",
    "grammar",
)


def encode_call(number: int, intent: Intent | None, commands: list[Command]) -> bytes:
    call = {
        "number": number,
        "intent": orjson.Fragment(as_json(intent)) if intent else None,
        "commands": [_encode(command) for command in commands],
    }
    return orjson.dumps(call)


def _encode(command: Command) -> tuple[str, object]:
    match command:
        case Submit():
            return "submit", _encode_submit(command)
        case End():
            return command.reason, command.keys
        case HandOff():
            source = (command.keys, command.url, command.generation)
            of_adapter = command.adapter_generation
            return "source", (*source, of_adapter) if of_adapter else source
        case GiveBack():
            return "give_back", command.choices


def _encode_submit(submit: Submit) -> dict[str, object]:
    sampling = {name: getattr(submit.sampling, name) for name in _SAMPLING_FIELDS}
    # A worker refuses a field that it doesn't know, so these go only when they are used.
    if submit.sampling.masks:
        sampling["masks"] = True
    if submit.sampling.fallback:
        sampling["fallback"] = submit.sampling.fallback
    if submit.sampling.logprob_token_ids:
        sampling["logprob_token_ids"] = submit.sampling.logprob_token_ids
    if submit.sampling.routed_experts_start is not None:
        sampling["routed_experts_start"] = submit.sampling.routed_experts_start
    fields: dict[str, object] = {
        "key": submit.key,
        "prompts": submit.prompts,
        "choices": submit.choices,
        "sampling": sampling,
        "priority": submit.priority,
        "cache_salt": submit.cache_salt,
        "continuation": submit.continuation,
        "generation": submit.generation,
        "marks": submit.prefix_hashes,
        "handoff": submit.handoff,
    }
    if submit.caller is not SOLE_CALLER:
        fields["caller"] = _encode_caller(submit.caller)
    if submit.experts_from:
        fields["experts_from"] = submit.experts_from
    if submit.no_requeue:
        fields["stays"] = True
    if submit.images:
        fields["images"] = [list(map(_without_file, images)) for images in submit.images]
    if submit.adapter:
        fields["adapter"] = submit.adapter
        fields["adapter_generation"] = submit.adapter_generation
    if submit.pooled:
        fields["pooled"] = list(map(tuple, submit.pooled))
    if submit.holds_updates:
        fields["holds_updates"] = True
    return fields


def _encode_caller(caller: Caller) -> dict[str, object]:
    fields = {name: getattr(caller, name) for name in ("name", "weight", "max_waiting", "may_jump")}
    if caller.max_running:
        fields["max_running"] = caller.max_running
    return fields


def _without_file(image: PromptImage) -> dict[str, object]:
    return {name: getattr(image, name) for name in ("digest", "start", "end", "width", "height")}


# Receiving

_SUBMIT = TypeAdapter(Submit)
_KEYS = TypeAdapter(list[int])
_HANDOFF = TypeAdapter(tuple[list[int], str | None, int, int])


def decode_call(body: bytes) -> Call:
    """Raises ValueError if the call as a whole is unreadable."""
    set_aside: list[list[UnreadPrompt]] = []
    if len(body) > _LARGE_CALL:
        body, set_aside = set_prompts_aside(body)
    match orjson.loads(body):
        case {"number": int(number), "intent": dict() | None as intent, "commands": list(items)}:
            commands = [_decode_or_describe(item, set_aside) for item in items]
            return Call(number, parse_intent(intent) if intent else None, commands)
    raise ValueError("expected an object with number, intent and commands")


def _decode_or_describe(command: Any, set_aside: list[list[UnreadPrompt]]) -> Command | Malformed:
    try:
        return _decode(command, set_aside)
    except ValueError as error:
        return Malformed(_keys_in(command), describe(error))


def _decode(command: Any, set_aside: list[list[UnreadPrompt]]) -> Command:
    match command:
        case ["submit", fields]:
            return _decode_submit(fields, set_aside)
        case ["abort", keys]:
            return End(_KEYS.validate_python(keys), "abort")
        case ["stop", keys]:
            return End(_KEYS.validate_python(keys), "stop")
        case ["source", [keys, url, generation]]:
            return HandOff(*_HANDOFF.validate_python((keys, url, generation, 0)))
        case ["source", fields]:
            return HandOff(*_HANDOFF.validate_python(fields))
        case ["give_back", int(choices)]:
            return GiveBack(choices)
    raise ValueError("there is no such command")


def _decode_submit(fields: Any, set_aside: list[list[UnreadPrompt]]) -> Submit:
    match fields:
        case {"prompts": int(number)} if 0 <= number < len(set_aside):
            submit = _SUBMIT.validate_python(fields | {"prompts": []})
            submit.prompts = set_aside[number]
        case _:
            submit = _SUBMIT.validate_python(fields)
    if any(choice.prompt >= len(submit.prompts) for choice in submit.choices):
        raise ValueError("a choice names a prompt that is not there")
    wants_experts = submit.sampling.routed_experts_start is not None
    if len(submit.experts_from) != wants_experts * len(submit.choices):
        raise ValueError("experts_from doesn't match the choices")
    if submit.images:
        _check_places_of_images(submit)
    if submit.pooled and len(submit.pooled) != len(submit.prompts):
        raise ValueError("`pooled` must have an entry for each prompt")
    return submit


def _check_places_of_images(submit: Submit) -> None:
    for prompt, images in zip(submit.prompts, submit.images, strict=True):
        end = 0
        for image in images:
            if not end <= image.start < image.end <= len(prompt):
                raise ValueError("an image overlaps another, or is outside its prompt")
            end = image.end


def _keys_in(command: Any) -> list[int]:
    match command:
        case ["submit", {"key": keys}, *_] | ["source", [keys, *_], *_]:
            return readable_keys(keys)
        case ["abort" | "stop", keys, *_]:
            return readable_keys(keys)
    return []
