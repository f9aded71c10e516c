"""A sleep gives a real engine's memory back, and a wake gives the same model back."""

import psutil
import pytest
from safetensors.torch import load_file

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.memory import memory_of
from tests.support import listing_trainer
from tests.support.calls import GENERATE, complete, generate
from tests.support.logprobs import model_of
from tidegate import TrainerClient
from tidegate.transfer import group

MIB = 1 << 20
POOL = 96 * MIB
# About 66 MB of weights in float32, and 16 KiB of KV for each token.
SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
POOL_TOKENS = POOL // (16 << 10)
# On `device`, the CPU keeps its weights and its arena as a GPU does.
STAGINGS = ["host", "device"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("m"), seed=seed, **SHAPE) for seed in (0, 1)]


def start(fleet, model, staging, dtype="float32"):
    fleet.model = model
    settings = {"device": "cpu", "dtype": dtype, "staging": staging, "kv_cache_memory": POOL}
    return fleet.start(engine="torch", **settings)


def logprobs(fleet):
    choice = complete(fleet.gateway, range(10, 50), logprobs=0)
    return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


def assert_computes_as(fleet, checkpoint):
    tokens, found = logprobs(fleet)
    reference = model_of(checkpoint)
    ids = reference.lm_head.weight.new_tensor([[*range(10, 50), *tokens]]).long()
    expected = reference(ids).logits[0, 39:-1].log_softmax(-1)[range(len(tokens)), tokens]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


def fill_the_pool(fleet):
    """Its pages take memory only once they are written."""
    for first in range(POOL_TOKENS // 256):
        complete(fleet.gateway, [first] * 256, max_tokens=1)


def size_of(model):
    return (model / "model.safetensors").stat().st_size


def resident(fleet):
    return memory_of([fleet.workers[0].popen.pid], with_libraries=False)


@pytest.mark.parametrize("staging", STAGINGS)
@pytest.mark.alone
def test_sleep_gives_back_the_pool_and_at_level_2_the_weights(fleet, models, staging):
    gateway = start(fleet, models[0], staging).gateway
    weights = size_of(models[1])
    arena = weights if staging == "device" else 0
    gateway.call("/update_weights_from_disk", {"model_path": str(models[1])})  # fills the arena
    before = logprobs(fleet)
    fill_the_pool(fleet)

    awake = resident(fleet)
    gateway.call("/sleep", level=1)
    at_level_1 = resident(fleet)
    gateway.call("/wake_up")
    assert logprobs(fleet) == before
    gateway.call("/sleep", level=2)
    at_level_2 = resident(fleet)
    gateway.call("/wake_up")
    assert logprobs(fleet) == before

    print(f"MiB: weights {weights / MIB:.0f}", [n // MIB for n in (awake, at_level_1, at_level_2)])
    assert awake - at_level_1 > 0.95 * (POOL + arena)
    assert at_level_1 - at_level_2 > 0.95 * weights


@pytest.mark.parametrize("staging", STAGINGS)
@pytest.mark.alone
def test_the_boot_weights_go_too_and_come_back_from_their_files(fleet, models, staging):
    gateway = start(fleet, models[0], staging).gateway
    before = logprobs(fleet)
    gateway.call("/sleep", level=1)
    at_level_1 = resident(fleet)
    gateway.call("/sleep", level=2)
    assert at_level_1 - resident(fleet) > 0.95 * size_of(models[0])
    gateway.call("/wake_up")
    assert logprobs(fleet) == before


@pytest.mark.alone
def test_weights_in_their_own_type_go_too(fleet, tmp_path):
    model = write_checkpoint(tmp_path / "large", **SHAPE | {"num_hidden_layers": 24})
    gateway = start(fleet, model, "auto", dtype="auto").gateway
    before = logprobs(fleet)
    gateway.call("/sleep", level=1)
    at_level_1 = resident(fleet)
    gateway.call("/sleep", level=2)
    given_back = at_level_1 - resident(fleet)
    gateway.call("/wake_up")
    assert logprobs(fleet) == before
    assert given_back > 0.95 * size_of(model)


@pytest.mark.parametrize("staging", STAGINGS)
@pytest.mark.alone
def test_a_trainer_pushes_between_two_wakes_through_one_group(fleet, models, staging):
    gateway = start(fleet, models[0], staging).gateway
    worker = psutil.Process(fleet.workers[0].popen.pid)
    asleep = []
    receivers = set()
    with TrainerClient(gateway.url) as trainer:
        for model in (models[1], models[0], models[1]):
            gateway.call("/sleep", level=2)
            asleep.append(resident(fleet))
            gateway.call("/wake_up", tags="weights")
            trainer.push(load_file(model / "model.safetensors"))
            gateway.call("/wake_up", tags="kv_cache")
            assert_computes_as(fleet, model)
            receivers |= {child.pid for child in worker.children()}
    assert len(receivers) == 1
    assert max(asleep) - asleep[0] < 20 * MIB

    # Nobody holds pushed weights once they are dropped.
    gateway.call("/sleep", level=2)
    assert "did not come from a complete checkpoint" in gateway.call("/wake_up")["warning"]
    assert gateway.post(GENERATE, generate()).status_code == 503


@pytest.mark.slow
def test_after_level_2_a_broadcast_must_cover_every_tensor(fleet, models):
    gateway = start(fleet, models[0], "device").gateway
    members = listing_trainer.form_group(gateway.http)
    tensors = load_file(models[1] / "model.safetensors")

    def send(chosen):
        gateway.call("/start_weight_update")
        call = listing_trainer.announce(gateway.http, chosen)
        for tensor in chosen.values():
            group.broadcast(members, group.as_bytes(tensor))
        call.result().raise_for_status()
        return gateway.post("/finish_weight_update", {"partial": True})

    gateway.call("/sleep", level=2)
    gateway.call("/wake_up", tags="weights")
    refused = send(dict([next(iter(tensors.items()))]))
    assert (refused.status_code, "must cover every tensor" in refused.text) == (400, True)
    assert send(tensors).is_success
    gateway.call("/wake_up", tags="kv_cache")
    assert_computes_as(fleet, models[1])
