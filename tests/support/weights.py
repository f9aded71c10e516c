"""Weights whose sizes fit no alignment, and what a fleet holds of them."""

import torch

from engine_worker.updates.peer import open_peer
from loadtest.harness.checkpoints import write_checkpoint
from readiness.records import parse_intent
from tests.support.logprobs import tensors_of

NORM = "model.norm.weight"
_TYPES = (torch.bfloat16, torch.float32, torch.float16)


def write_odd_checkpoint(folder):
    sizes = {"hidden_size": 65, "num_attention_heads": 5, "num_key_value_heads": 1}
    return write_checkpoint(folder, **sizes)


def new_weights(fleet, seed):
    """In three types, with values that each of them holds exactly."""
    random = torch.Generator().manual_seed(seed)
    weights = {}
    for index, (name, tensor) in enumerate(tensors_of(fleet.model).items()):
        values = torch.randint(-120, 120, tensor.shape, generator=random) / 512
        weights[name] = values.to(_TYPES[index % 3])
    return weights


def with_nan(weights):
    spoiled = weights[NORM].clone()
    spoiled[3] = torch.nan
    return weights | {NORM: spoiled}


def assert_holds(fleet, weights, version):
    """Every worker has exactly these values."""
    current = parse_intent(fleet.intent()).weights
    assert current.version == version
    for worker in fleet.gateway.status()["workers"]:
        with open_peer(worker["url"], None, current, list(weights)) as tensors:
            for tensor in tensors:
                data = bytearray().join(piece.tobytes() for piece in tensor.pieces)
                held = torch.frombuffer(data, dtype=getattr(torch, tensor.dtype))
                assert held.float().equal(weights[tensor.name].float().flatten()), tensor.name
