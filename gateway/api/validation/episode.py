"""What an episode brings to the parsing of a body, and what parsing leaves for its record.

A body that may go on from an earlier call is parsed twice: the first time up to `EarlierWanted`,
and the second time with what was found.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from gateway.api.validation.fields import V1Fields

Fields = TypeVar("Fields", bound=V1Fields)

_SHAPING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class Note(NamedTuple):
    """What a call leaves for the one that goes on from it."""

    ran_out_of_room: bool  # so its text is all of its tokens, and can be continued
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
        """A stream is held until it is recorded, so it has the limits of a whole reply."""
        changes: dict[str, Any] = {"stream": False}
        if self.fixes_distribution:
            changes |= dict.fromkeys(_SHAPING)
        if "max_tokens" in self.sampling:
            changes |= {"max_completion_tokens": None, "min_tokens": None}
        if self.fixes_model:
            changes["lora_path"] = None
        return fields.model_copy(update=changes | self.sampling)
