"""Checking which weights a fleet on the torch engine computes with."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.calls import GENERATE, generate


def tensors_of(checkpoint):
    return load_file(checkpoint / "model.safetensors")


def model_of(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def complete_with(adapter, gateway, prompt):
    body = generate(prompt, logprobs=0) | ({"model": adapter} if adapter else {})
    return gateway.call(GENERATE, body)["choices"][0]


def assert_computes_as(fleet, reference, version, adapter=None):
    """On every worker, the logprobs are those of `reference`: a model, or a checkpoint's folder."""
    model = reference if isinstance(reference, torch.nn.Module) else model_of(reference)
    assert fleet.ready_key()
    for turn, _ in enumerate(fleet.gateway.status()["workers"]):
        prompt = [5, 6, turn]  # too short to have a prefix, so idle workers take turns
        choice = complete_with(adapter, fleet.gateway, prompt)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + choice["token_ids"]])).logits
        expected = logits[0, 2:-1].log_softmax(-1).max(-1).values.tolist()
        found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected, abs=1e-4)
        span = {"version": version, "start": 0, "end": 8}
        if adapter:
            span["base_version"] = fleet.gateway.status()["weight_version"]
        assert choice["weight_versions"] == [span]
