"""What the replies with embeddings or scores share. They are never streamed."""

import time

import numpy as np
from numpy.typing import NDArray

from gateway.api.dialect import Json, Reply
from gateway.text.choice import Choice
from gateway.text.events import Delta
from tidegate.protocol.pooling import Pooling

Vector = NDArray[np.float32]

_SHORTEST_NORM = 1e-12  # as in torch's `normalize`


class VectorsReply(Reply):
    def events_of(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def envelope(self, choices: list[Choice]) -> Json:
        tokens = self.request.prompt_tokens
        return {
            "id": self.context.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.context.model_name,
            "system_fingerprint": choices[0].label,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }


def vector_of(choice: Choice) -> Vector:
    assert choice.vector is not None  # a request with a hole in it has failed
    return choice.vector


def normalized(vector: Vector) -> Vector:
    return vector / np.float32(max(float(np.linalg.norm(vector)), _SHORTEST_NORM))


def activated(scores: Vector, pooling: Pooling, use_activation: bool | None) -> list[float]:
    """A classifier's probabilities, or its raw scores if the caller or its files ask for those."""
    wide = scores.astype(np.float64)
    if use_activation is not False and pooling.activation == "softmax":
        wide = np.exp(wide - np.logaddexp.reduce(wide))
    elif use_activation is not False and pooling.activation == "sigmoid":
        wide = np.exp(-np.logaddexp(0, -wide))
    return list(wide.tolist())
