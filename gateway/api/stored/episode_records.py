"""What is kept of an episode: the trainer's terms, and its calls.

Calls form a tree. Each holds only the tokens that it adds to those of its parent.
"""

import hashlib
import math
import re
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import orjson

from gateway.text.events import AdapterSpan, Span
from tidegate.protocol.masks import Mask

Tokens = npt.NDArray[np.int32]

_ID = re.compile(r"(ep_[0-9a-f]{8})[0-9a-f]{32}")
_TOKEN = np.dtype("<i4")
_LOGPROB = np.dtype("<f4")
_HEAD_SIZE = struct.Struct("<I")


def new_episode_id(fleet: str) -> str:
    return fleets_prefix(fleet) + secrets.token_hex(16)


def fleets_prefix(fleet: str) -> str:
    """What the id of each of its episodes starts with."""
    return f"ep_{_digest(fleet)[:8]}"


def prefix_of(episode_id: str) -> str | None:
    match = _ID.fullmatch(episode_id)
    return match[1] if match else None


def tag_of(episode_id: str) -> str:
    """Stands for the id, which is a secret, in Redis and among the ids of a live request."""
    return f"episode-{_digest(episode_id)[:32]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@dataclass(frozen=True, slots=True)
class Terms:
    """What the trainer has fixed, whatever the agent asks for."""

    model: str | None = None  # or adapter
    sampling: dict[str, Any] = field(default_factory=dict)  # by the names of a chat's body
    token_budget: int | None = None  # for the outputs of all calls together
    time_limit: float | None = None  # in seconds from its start


class Episode(NamedTuple):
    """As it was when a call began."""

    id: str
    fleet: str
    terms: Terms
    calls: int  # how many had been recorded
    output_tokens: int  # of those
    age: float  # in seconds

    @property
    def tokens_left(self) -> int | None:
        budget = self.terms.token_budget
        return None if budget is None else budget - self.output_tokens

    @property
    def seconds_left(self) -> float | None:
        limit = self.terms.time_limit
        return None if limit is None else limit - self.age

    @property
    def reached_limit(self) -> str | None:
        if self.tokens_left is not None and self.tokens_left <= 0:
            return "token_budget"
        if self.seconds_left is not None and self.seconds_left <= 0:
            return "time_limit"
        return None


class Earlier(NamedTuple):
    """A recorded call that a new one goes on from."""

    position: int  # of its key, among those that were looked for
    name: str
    tokens: Tokens  # its whole prompt, and then its output
    note: bytes


@dataclass(slots=True, eq=False)
class Call:
    keys: Sequence[bytes]  # by which later calls find it; of two with one key, the later is found
    parent: str | None  # the name of the call whose tokens come before `prompt`
    began_after: int  # `Episode.calls` when it began
    body_digest: str
    is_first_attempt: bool  # its client has said so
    prompt: Tokens
    output: Tokens
    logprobs: npt.NDArray[np.float32]  # for each of `output`; NaN if it was written, not sampled
    spans: Sequence[Span]  # which index into `output`
    facts: dict[str, Any]  # JSON for the trainer: `id`, `route`, `finish_reason` and the like
    note: bytes = b""  # a few bytes for whichever call goes on from it
    masks: Sequence[Mask] | None = None  # for each of `output`
    # [positions, layers, top_k], from its parent's last token up to its own last but one.
    routed_experts: npt.NDArray[np.integer[Any]] | None = None
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    is_abandoned: bool = False  # its reply is known not to have reached the agent


def pack_tokens(call: Call) -> bytes:
    return b"".join(np.asarray(ids, _TOKEN).tobytes() for ids in (call.prompt, call.output))


def unpack_tokens(packed: bytes) -> Tokens:
    return np.frombuffer(packed, _TOKEN)


def pack_details(call: Call) -> bytes:
    """All that only the trainer reads: a head in JSON, and then arrays."""
    arrays: dict[str, npt.NDArray[Any]] = {"logprobs": np.asarray(call.logprobs, _LOGPROB)}
    if call.masks is not None:
        arrays["mask_sizes"] = np.array([len(mask) for mask in call.masks], _TOKEN)
        arrays["mask_ids"] = np.concatenate([np.empty(0, _TOKEN), *call.masks], dtype=_TOKEN)
    if call.routed_experts is not None:
        arrays["routed_experts"] = call.routed_experts
    head = orjson.dumps(
        {
            "parent": call.parent,
            "began_after": call.began_after,
            "body_digest": call.body_digest,
            "is_first_attempt": call.is_first_attempt,
            "prompt_tokens": len(call.prompt),
            "spans": list(call.spans),
            "facts": call.facts,
            "arrays": {name: (array.dtype.str, array.shape) for name, array in arrays.items()},
        }
    )
    contents = [np.ascontiguousarray(array).data for array in arrays.values()]
    return b"".join([_HEAD_SIZE.pack(len(head)), head, *contents])


def unpack_call(name: str, tokens: bytes, details: bytes, is_abandoned: bool) -> Call:
    """Without its keys and its note, which only later calls need."""
    offset = _HEAD_SIZE.size + _HEAD_SIZE.unpack_from(details)[0]
    head = orjson.loads(details[_HEAD_SIZE.size : offset])
    arrays = {}
    for array_name, (dtype, shape) in head["arrays"].items():
        array = np.frombuffer(details, dtype, math.prod(shape), offset)
        arrays[array_name] = array.reshape(shape)
        offset += array.nbytes
    masks = None
    if "mask_sizes" in arrays:
        masks = _PackedMasks(arrays["mask_ids"], arrays["mask_sizes"])
    ids = unpack_tokens(tokens)
    return Call(
        keys=(),
        parent=head["parent"],
        began_after=head["began_after"],
        body_digest=head["body_digest"],
        is_first_attempt=head["is_first_attempt"],
        prompt=ids[: head["prompt_tokens"]],
        output=ids[head["prompt_tokens"] :],
        logprobs=arrays["logprobs"],
        spans=[_span(fields) for fields in head["spans"]],
        facts=head["facts"],
        masks=masks,
        routed_experts=arrays.get("routed_experts"),
        name=name,
        is_abandoned=is_abandoned,
    )


class _PackedMasks(Sequence[Mask]):
    """Each becomes an array only when it is read, since there is one for every token."""

    def __init__(self, ids: Tokens, sizes: npt.NDArray[np.int32]) -> None:
        self._ids = ids
        self._sizes = sizes
        self._ends = np.cumsum(sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        end = self._ends[index]
        return self._ids[end - self._sizes[index] : end]


def _span(fields: dict[str, Any]) -> Span:
    return AdapterSpan(**fields) if "base_version" in fields else Span(**fields)
