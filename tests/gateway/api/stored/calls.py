"""Recorded calls, made up."""

import os

import numpy as np
import orjson

from gateway.api.stored.episode_records import Call
from gateway.api.stored.trajectories import episode_json, tree_of
from gateway.text.events import Span


def call(prompt, output, parent=None, **fields):
    """A token's logprob follows from its id."""
    output = np.array(output, np.int32)
    defaults = {
        "keys": [os.urandom(16)],
        "began_after": 0,
        "body_digest": str(hash((parent, *prompt))),
        "is_first_attempt": False,
        "logprobs": -output.astype(np.float32) / 4,
        "spans": [Span("v", 0, len(output))],
        "facts": {},
    }
    return Call(
        parent=parent and parent.name,
        prompt=np.array(prompt, np.int32),
        output=output,
        **defaults | fields,
    )


def as_json(calls, **options):
    return orjson.loads(b"".join(episode_json({"id": "x"}, tree_of(calls, **options))))
