"""Models that generate nothing, and give each input one vector: an embedding, or its scores.

An input is a prompt with one choice and `max_tokens` 0. Its one output has no token, and carries
the vector. A classifier's scores travel raw, and the gateway applies the activation.
"""

import base64
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidegate.protocol.sampling import Count

Task = Literal["embed", "classify"]
Activation = Literal["sigmoid", "softmax", "none"]

# The error of an input that updates interrupted until the worker gave up.
OUTRUN_BY_UPDATES = "the weights were updated more often than one long input could be computed"


@dataclass(frozen=True, slots=True)
class Pooling:
    """What such a model's files say of its inputs and its vectors."""

    task: Task
    dimensions: int  # of a vector, so a classifier's number of labels
    labels: list[str] = field(default_factory=list)
    activation: Activation = "none"  # what makes probabilities of a classifier's scores
    normalizes: bool = False  # its embeddings have a length of 1
    is_matryoshka: bool = False  # an embedding's first so many numbers are an embedding too
    matryoshka_dimensions: list[int] = field(default_factory=list)  # how many, if not just any
    default_dimensions: int | None = None  # sentence-transformers' `truncate_dim`
    prompts: dict[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt: str | None = None  # one of those names
    include_prompt: bool = True  # whether that text's tokens count in the pooling
    truncation_side: Literal["left", "right"] = "right"
    # Whether texts go through the chat template: one as a user's message, and a pair as the roles
    # "query" and "document".
    uses_chat_template: bool = False


class PooledInput(NamedTuple):
    """What a worker must know of an input, beside its tokens."""

    second_start: Count = 0  # the first position whose token type is 1, or 0 if there is none
    skip: Count = 0  # leading tokens that are left out of the pooling


def encode_vector(vector: NDArray[np.float32]) -> str:
    """As OpenAI's `encoding_format: "base64"` has it."""
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def decode_vector(encoded: str) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(encoded), "<f4")
