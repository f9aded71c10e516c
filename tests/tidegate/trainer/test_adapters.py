"""Pushing a PEFT model's adapter from memory, to two workers on the torch engine."""

import json
import socket

import httpx
import peft
import pytest
import safetensors.torch
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from loadtest.harness.adapters import adapter_files
from tests.support.logprobs import assert_computes_as, model_of
from tests.support.settings import FOR_TRAINERS
from tidegate import FleetError, TrainerClient
from tidegate.runtime.threads import start_thread
from tidegate.trainer.adapters import ActiveAdapter, check_base
from tidegate.trainer.control import ControlClient
from tidegate.trainer.tensors import RepeatableTensors
from tidegate.transfer.adapter_files import MOST_BYTES, AdapterBody, parse_adapter_body

PUSH = "/push_lora_adapter"


def adapted(checkpoint, seed=0, **config):
    torch.manual_seed(seed)
    config = {"target_modules": "all-linear", "init_lora_weights": False} | config
    return peft.get_peft_model(model_of(checkpoint), peft.LoraConfig(**config))


@pytest.fixture(scope="module")
def started(module_fleet):
    """Its adapters are larger than any other body may be."""
    gateway = {"max_body_size": 4096}
    return module_fleet.start(workers=2, gateway=gateway, enable_lora=True, **FOR_TRAINERS)


@pytest.fixture
def client(started):
    with TrainerClient(started.gateway.url) as client:
        yield client


def labels(fleet):
    return {each["name"]: each["weight_version"] for each in fleet.gateway.status()["adapters"]}


def test_what_is_sent_is_what_peft_saves(tiny, tmp_path):
    model = adapted(tiny, use_rslora=True, rank_pattern={"q_proj": 2})
    model.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path, selected_adapters=["default"])
    layers = model.get_base_model().model.layers
    layers[0] = checkpoint_wrapper(layers[0])

    adapter = ActiveAdapter(torch.compile(model))
    with RepeatableTensors(adapter.tensors).one_pass(on_every_rank=False) as tensors:
        files = parse_adapter_body(memoryview(b"".join(adapter.body(tensors))))
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(safetensors.torch.load(bytes(files.tensors)), saved, rtol=0, atol=0)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    for field in ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern"):
        assert json.loads(files.config)[field] == config[field]


def test_a_model_that_an_adapter_would_not_reproduce_is_refused_by_name(tiny):
    def refusal(model):
        with TrainerClient() as client, pytest.raises(TypeError) as raised:
            client.push(model, adapter="policy")
        return str(raised.value)

    assert "not a dict" in refusal({})
    assert "one active adapter, but has []" in refusal(model_of(tiny))
    ia3 = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    assert "this is IA3" in refusal(peft.get_peft_model(model_of(tiny), ia3))
    model = adapted(tiny)
    model.get_base_model().model.norm.requires_grad_(True)
    assert "norm.weight is being trained too" in refusal(model)


def test_pushes_at_once_and_swaps_reach_every_worker_and_leave_the_base(started, client):
    first, second = adapted(started.model, 1), adapted(started.model, 2)
    with TrainerClient(started.gateway.url) as other:
        pushing = start_thread(lambda: other.push(second, "b&1", adapter="team/b é"))
        assert client.push(first, "a1", adapter="a") == "a1"
        assert pushing.result(30) == "b&1"
    assert_computes_as(started, first, "a1", adapter="a")
    assert_computes_as(started, second, "b&1", adapter="team/b é")

    label = client.push(second, adapter="a")
    assert_computes_as(started, second, label, adapter="a")
    assert_computes_as(started, started.model, "default")


def test_a_refused_adapter_leaves_the_last_one_serving(started, client):
    client.push(adapted(started.model), "good", adapter="kept")
    refused = {
        "use_dora": adapted(started.model, use_dora=True),
        "lora_embedding_A": adapted(started.model, target_modules=["embed_tokens", "q_proj"]),
    }
    for cause, model in refused.items():
        with pytest.raises(FleetError, match=cause) as raised:
            client.push(model, "bad", adapter="kept")
        assert raised.value.status == 400
    assert labels(started)["kept"] == "good"


def test_a_folder_is_loaded_and_unloaded(started, client, tmp_path):
    model = adapted(started.model, 3)
    model.save_pretrained(tmp_path)
    assert client.load_adapter("saved", tmp_path, "v1") == "v1"
    assert_computes_as(started, model, "v1", adapter="saved")
    client.unload_adapter("saved")
    assert "saved" not in labels(started)
    with pytest.raises(FleetError, match="no adapter is named 'saved'"):
        client.unload_adapter("saved")


def test_a_bad_upload_is_refused_and_its_connection_goes_on(started):
    whole = b"".join(AdapterBody(*adapter_files(started.model)))
    with httpx.Client(base_url=started.gateway.url, trust_env=False, timeout=10) as http:

        def refusal(content, **query):
            response = http.post(PUSH, params={"lora_name": "bad"} | query, content=content)
            return f"{response.status_code} {response.json()['error']['message']}"

        assert "400 the adapter was damaged" in refusal(whole[:-1] + b"!")
        assert "400 the body is no adapter" in refusal(b"")
        assert "400 the body is no adapter" in refusal(b"[]\n")
        assert "411" in refusal(iter([whole]))
        assert "400 lora_path: unknown query parameter" in refusal(whole, lora_path="x")
        assert "400 a name has" in refusal(whole, lora_name=" bad")
    assert "bad" not in labels(started)

    url = httpx.URL(started.gateway.url)
    with socket.create_connection((url.host, url.port), timeout=10) as connection:
        head = f"POST {PUSH}?lora_name=bad HTTP/1.1\r\nhost: localhost\r\n"
        connection.sendall(f"{head}content-length: {MOST_BYTES + 1}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(4096)


def test_another_base_is_told_from_the_same_one_in_another_type(started, checkpoints):
    control = ControlClient(started.gateway.url, None, retry_seconds=0)
    check_base(ActiveAdapter(adapted(started.model).bfloat16()).base_samples(), control)
    with pytest.raises(FleetError, match=r"layers\.0\.self_attn\.q_proj\.weight differs"):
        check_base(ActiveAdapter(adapted(checkpoints["v1"])).base_samples(), control)
    control.close()


@pytest.mark.slow
def test_a_push_starts_over_if_the_worker_that_takes_it_dies(fleet, tiny, monkeypatch):
    fleet.start(workers=2, enable_lora=True)
    pieces_of = AdapterBody.__iter__
    attempts = []

    def kill_the_holder_midway(body):
        attempts.append(body)
        (whole,) = pieces_of(body)
        yield whole[:100]
        if len(attempts) == 1:
            for worker in fleet.workers:  # since either may be the one
                worker.kill()
            fleet.add_worker(enable_lora=True)
            fleet.wait_ready(1)
        yield whole[100:]

    monkeypatch.setattr(AdapterBody, "__iter__", kill_the_holder_midway)
    with TrainerClient(fleet.gateway.url) as client:
        assert client.push(adapted(tiny), "v1", adapter="policy") == "v1"
    assert (len(attempts), labels(fleet)) == (2, {"policy": "v1"})
