"""The tokens that the simulated engine must give, worked out apart from any server."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from engine_worker.checkpoints.config import FINAL_NORM
from engine_worker.engines.simulated import (
    next_token,
    plain_tokens,
    routed_experts,
    salt_of,
    salt_of_adapter,
    with_adapter,
)
from loadtest.harness.checkpoints import byte_tokenizer
from tidegate.protocol.experts import Rows

_PLAIN_TOKENS = plain_tokens(byte_tokenizer())


@functools.cache
def _salt(checkpoint: Path | None) -> int:
    """None stands for the weights that the engine boots with."""
    if checkpoint is None:
        return salt_of(np.ones(64, "<f4").tobytes())
    tensors = load_file(checkpoint / "model.safetensors")
    return salt_of(tensors[FINAL_NORM].tobytes())


@functools.cache
def _adapters_salt(folder: Path) -> int:
    tensors = load_file(folder / "adapter_model.safetensors")
    return salt_of_adapter(tensor.astype("<f4").tobytes() for tensor in tensors.values())


def _salt_of_span(span: Mapping[str, Any], folders: Mapping[str, Any]) -> int:
    if "base_version" not in span:
        return _salt(folders[span["version"]])
    adapter = _adapters_salt(folders[span["version"]])
    return with_adapter(_salt(folders[span["base_version"]]), adapter)


def expected_experts(
    prompt: list[int],
    output: list[int],
    spans: Sequence[Mapping[str, Any]] | None = None,
    checkpoints: Mapping[str, Path | None] | None = None,
) -> Rows:
    """Of the tiny model, from position 0. Each row is by the weights that gave the next token."""
    folders = {**(checkpoints or {}), "default": None}
    tokens = prompt + output
    pieces = []
    start = 0
    for span in spans or [{"version": "default", "end": len(output)}]:
        end = len(prompt) + span["end"] - 1
        pieces.append(routed_experts(_salt_of_span(span, folders), 2, tokens[start:end], start))
        start = end
    return np.concatenate(pieces)


def expected_tokens(
    prompt: Iterable[int],
    spans: Sequence[Mapping[str, Any]] | int,
    checkpoints: Mapping[str, Path | None] | None = None,
    seed: int = 0,
    choice: int = 0,
) -> list[int]:
    """The output that must follow `prompt`.

    `spans` says which version of the weights sampled which tokens, as a reply lists them. A number
    stands for that many tokens on the boot weights. `checkpoints` has each other version's folder,
    an adapter's too.
    """
    if isinstance(spans, int):
        spans = [{"version": "default", "start": 0, "end": spans}]
    folders = {**(checkpoints or {}), "default": None}
    tokens = list(prompt)
    prompt_length = len(tokens)
    for span in spans:
        assert span["start"] == len(tokens) - prompt_length, spans
        assert span["start"] < span["end"], spans
        salt = _salt_of_span(span, folders)
        for _ in range(span["start"], span["end"]):
            token = next_token(
                _PLAIN_TOKENS, salt, seed, choice, position=len(tokens), previous=tokens[-1]
            )
            tokens.append(token)
    return tokens[prompt_length:]
