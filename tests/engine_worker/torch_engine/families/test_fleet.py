"""Real workers on transformers' code: pushes, peers, the prefix cache, preemption and hand-offs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.engine_worker.torch_engine.driving import prompt, reference, tensors_of
from tests.support.calls import complete
from tests.support.families import MAIN_FAMILIES, save_family, tiny_model
from tests.support.logprobs import assert_computes_as
from tests.support.sglang_trainer import Stage
from tests.support.vllm_trainer import VllmTrainer
from tidegate import FleetError, TrainerClient

TORCH = {"engine": "torch", "device": "cpu", "max_model_len": 256}


def assert_follows(folder, tokens, choice):
    expected = reference(folder, tokens + choice["token_ids"])[len(tokens) - 1 : -1].max(1)
    assert choice["token_ids"] == expected.indices.tolist()
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "gemma3"])
def test_the_cache_and_then_a_push_of_named_parameters(fleet, tmp_path, family):
    fleet.model = save_family(tmp_path / "model", family)
    fleet.start(**TORCH)
    tokens = prompt(40)
    for _ in range(2):
        assert_follows(fleet.model, tokens, complete(fleet.gateway, tokens, logprobs=0))
    assert fleet.total("prefilled_tokens") == 40 + 8

    trained = tiny_model(family, seed=1)
    with TrainerClient(fleet.gateway.url) as client:
        client.push(trained.named_parameters(), "trained")
    assert_computes_as(fleet, trained, "trained")
    assert all(line.startswith("{") for line in fleet.workers[0].output().splitlines())


def test_experts_from_every_source(fleet, tmp_path):
    fleet.model, apart = (save_family(tmp_path / str(seed), "mixtral", seed) for seed in range(2))
    fleet.start(**TORCH)
    with TrainerClient(fleet.gateway.url, backend="gloo") as client:
        client.update_from_disk(str(apart), "apart on disk")
        assert_computes_as(fleet, apart, "apart on disk")

        fused = tiny_model("mixtral", seed=2)
        fused.save_pretrained(tmp_path / "fused", save_original_format=False)
        client.update_from_disk(str(tmp_path / "fused"), "fused on disk")
        assert_computes_as(fleet, fused, "fused on disk")

        tensors = tensors_of(apart)
        last_expert = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
        with pytest.raises(FleetError, match="NaN"):
            client.push(tensors | {last_expert: tensors[last_expert] * torch.nan}, "spoiled")
        assert_computes_as(fleet, fused, "fused on disk")

        rounded = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        client.push(rounded, "pushed apart")
    expected = tiny_model("mixtral", seed=1)
    for tensor in expected.parameters():
        tensor.data = tensor.data.bfloat16().float()
    fleet.add_worker(**TORCH)  # which copies the push from its peer
    fleet.wait_ready(2)
    assert_computes_as(fleet, expected, "pushed apart")


@pytest.fixture
def default_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("default_group")
def test_experts_in_the_formats_of_vllm_and_sglang(fleet, tmp_path):
    fleet.model = save_family(tmp_path / "model", "qwen3_moe")
    fleet.start(gateway={"packed_layout": "0.35"}, **TORCH)
    saved = save_family(tmp_path / "saved", "qwen3_moe", seed=1)
    held = tiny_model("qwen3_moe", seed=2)
    updates = {"apart": (tensors_of(saved), saved), "fused": (held.state_dict(), held)}

    trainer = VllmTrainer(fleet.gateway, "vllm-0.35", buffer_size=20_007)
    for version, (tensors, expected) in updates.items():
        trainer.push(tensors, version)
        assert_computes_as(fleet, expected, version)

    stage = Stage(fleet.gateway, "slime")
    for version, (tensors, expected) in updates.items():
        fleet.gateway.call("/pause_generation", {})
        # The matrices of one fused tensor are spread over the buckets.
        for first in range(4):
            bucket = dict(list(tensors.items())[first::4])
            assert stage.send(bucket, weight_version=version).json()["success"]
        fleet.gateway.call("/continue_generation", {})
        assert_computes_as(fleet, expected, version)


@pytest.mark.parametrize(
    ("text_prefix", "head_name"),
    [("model", "lm_head.weight"), ("language_model.model", "language_model.lm_head.weight")],
)
def test_a_tied_head_is_compared_under_any_of_its_names(fleet, tmp_path, text_prefix, head_name):
    fleet.model = save_family(tmp_path / "model", "gemma3")
    fleet.start(**TORCH)
    trained = tiny_model("gemma3", seed=1)
    tensors = trained.model.language_model.state_dict(prefix=f"{text_prefix}.")
    head = trained.lm_head.weight.detach()
    with TrainerClient(fleet.gateway.url) as client:
        client.push(tensors | {head_name: head}, "tied")
        with pytest.raises(FleetError, match="to which the model ties it"):
            client.push(tensors | {head_name: head.flip(0)}, "reordered")
    assert_computes_as(fleet, trained, "tied")


def test_preemption_and_a_hand_off_change_no_token(fleet, tmp_path):
    fleet.model = save_family(tmp_path / "model", "gpt_oss")
    bytes_per_token = 2 * 4 * 16 * 4  # layers, key and value heads, their width, float32
    small = TORCH | {"kv_cache_memory": 256 * bytes_per_token, "max_num_batched_tokens": 24}
    fleet.start(role="decode", **small)

    def ask(tokens):
        choice = complete(fleet.gateway, tokens, max_tokens=100, logprobs=0)
        assert_follows(fleet.model, tokens, choice)

    reference(fleet.model, [0])  # loads it once, before the threads do
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(ask, [prompt(40, seed) for seed in range(4)]))
    assert fleet.workers[0].metric("vllm:num_preemptions_total") > 0

    prefill = fleet.add_worker(role="prefill", **TORCH)
    fleet.wait_ready(2)
    before = fleet.workers[0].stats()["prefilled_tokens"]
    ask(prompt(132))
    assert prefill.stats()["prefilled_tokens"] >= 128
    assert fleet.workers[0].stats()["prefilled_tokens"] - before == 4
