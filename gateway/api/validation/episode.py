"""What an episode brings to the parsing of a body, and what parsing leaves for its record.

A body that may go on from an earlier call is parsed twice: the first time up to `EarlierWanted`,
and the second time with what was found.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from gateway.api.validation.fields import V1Fields

Fields = TypeVar("Fields", bound=V1Fields)

# Where a reply stopped. A "whole" one has an end token, and a "cut" one ran out of room in its
# text. A "broken" one was cut off in a thought or a call, and no turn can follow it.
Ending = Literal["whole", "cut", "stop_string", "broken"]

_SHAPING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class Note(NamedTuple):
    """What a call leaves for the one that goes on from it."""

    ending: Ending
    worker: str | None
    thoughts: list[str]  # as in `Echo`


class EarlierCall(NamedTuple):
    key: bytes
    tokens: npt.NDArray[np.int32]  # its whole prompt, and then its output
    note: Note


class EarlierWanted(Exception):
    """Its argument has the keys of the calls that the body may go on from."""


@dataclass(frozen=True, slots=True)
class InEpisode:
    sampling: dict[str, Any]  # what the trainer has fixed
    fixes_model: bool
    has_looked: bool = False  # for `earlier`
    earlier: EarlierCall | None = None

    @property
    def fixes_distribution(self) -> bool:
        """If the trainer gives any part of it, the agent and the model's files have no say."""
        return not self.sampling.keys().isdisjoint(_SHAPING)

    def overrule(self, fields: Fields) -> Fields:
        changes: dict[str, Any] = dict.fromkeys(_SHAPING) if self.fixes_distribution else {}
        if "max_tokens" in self.sampling:
            changes |= {"max_completion_tokens": None, "min_tokens": None}
        if self.fixes_model:
            changes["lora_path"] = None
        return fields.model_copy(update=changes | self.sampling)
