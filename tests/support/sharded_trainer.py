"""One of two ranks that train a model with FSDP2 on the CPU, and push it together.

Takes its rank, a file for the ranks to meet at, a gateway's URL and a checkpoint.
"""

import sys

import httpx
import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from tests.support.calls import GENERATE, generate
from tidegate import FleetError, TrainerClient


def trained(checkpoint, adapters):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    layers = model.model.layers
    if adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    for layer in layers:
        fully_shard(layer)
    fully_shard(model)
    tokens = torch.arange(20)[None] + dist.get_rank()
    model(tokens, labels=tokens).loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-2).step()
    return model


def assert_fleet_computes_as(model, url, version, /, **fields):
    """The ranks take turns, and so do the idle workers."""
    for turn in range(2):
        choices = [None]
        if dist.get_rank() == 0:
            body = generate([5, 6, turn], logprobs=0) | fields
            choices = httpx.post(url + GENERATE, json=body, trust_env=False).json()["choices"]
        dist.broadcast_object_list(choices)
        (choice,) = choices
        with torch.no_grad():
            logits = model(torch.tensor([[5, 6, turn, *choice["token_ids"]]])).logits
        expected = logits[0, 2:-1].log_softmax(-1).max(-1).values.tolist()
        found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected, abs=1e-4)
        assert choice["weight_versions"][0]["version"] == version


def main(rank, meeting, url, checkpoint):
    dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
    with TrainerClient(url, bucket_size=10_000) as fleet:
        model = trained(checkpoint, adapters=True)
        assert fleet.push(model, "unmerged", adapter="policy") == "unmerged"
        assert_fleet_computes_as(model, url, "unmerged", model="policy")
        if dist.get_rank() == 0:
            fleet.unload_adapter("policy")
        assert fleet.push(model, "adapters") == "adapters"
        assert_fleet_computes_as(model, url, "adapters")

        model = trained(checkpoint, adapters=False)
        assert fleet.push(model.state_dict(), "mapping") == "mapping"
        assert_fleet_computes_as(model, url, "mapping")
        assert fleet.push(model, "module") == "module"  # the forward pass has left it gathered
        assert_fleet_computes_as(model, url, "module")
        assert fleet.push(model.named_parameters, "module") == "module"

        def misnamed():
            for name, tensor in model.state_dict().items():
                yield name.replace("layers.0.mlp", "stranger"), tensor

        with pytest.raises(FleetError, match="stranger") as refusal:
            fleet.push(misnamed)
        assert refusal.value.status == 400

        def failing():
            yield from list(model.state_dict().items())[:5]
            raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            fleet.push(failing)
        assert_fleet_computes_as(model, url, "module")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
