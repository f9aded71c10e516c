"""What is kept of an episode: the trainer's terms, and its calls.

Calls form a tree. Each holds only the tokens that it adds to those of its parent.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gateway.text.events import Span
from tidegate.protocol.masks import Mask

Tokens = npt.NDArray[np.int32]

_ID = re.compile(r"ep_([0-9a-f]{8})[0-9a-f]{32}")


def new_episode_id(fleet: str) -> str:
    return f"ep_{_digest(fleet)[:8]}{secrets.token_hex(16)}"


def is_of_fleet(episode_id: str, fleet: str) -> bool:
    match = _ID.fullmatch(episode_id)
    return match is not None and match[1] == _digest(fleet)[:8]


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
    tokens_left: int | None
    seconds_left: float | None


class Earlier(NamedTuple):
    """A recorded call that a new one goes on from."""

    position: int  # of its key, among those that were looked for
    name: str
    tokens: Tokens  # its whole prompt, and then its output
    note: bytes


@dataclass(slots=True, eq=False)
class Call:
    key: bytes  # by which a later call finds it; of two with one key, the later is found
    parent: str | None  # the name of the call whose tokens come before `prompt`
    began_after: int  # `Episode.calls` when it began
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
