"""The tokens that the simulated engine must give, worked out apart from any server."""

import functools

import numpy as np
from safetensors.numpy import load_file

from engine_worker.checkpoints.config import FINAL_NORM
from engine_worker.engines.simulated import next_token, plain_tokens, salt_of
from loadtest.harness.checkpoints import byte_tokenizer

_TOKENS = plain_tokens(byte_tokenizer())


@functools.cache
def _salt(checkpoint):
    norm = (
        load_file(checkpoint / "model.safetensors")[FINAL_NORM]
        if checkpoint
        else np.ones(64, "<f4")
    )
    return salt_of(norm.tobytes())


def expected_tokens(prompt, spans, checkpoints=None, seed=0, choice=0):
    """`spans` is a reply's, or a count of tokens on the boot weights. `checkpoints` is by label."""
    if isinstance(spans, int):
        spans = [{"version": "default", "start": 0, "end": spans}]
    tokens = list(prompt)
    for span in spans:
        assert span["start"] == len(tokens) - len(prompt) < span["end"], spans
        salt = _salt(None if span["version"] == "default" else checkpoints[span["version"]])
        for _ in range(span["start"], span["end"]):
            tokens.append(next_token(_TOKENS, salt, seed, choice, len(tokens), tokens[-1]))
    return tokens[len(prompt) :]
