"""What trainers do, against the torch engine on a tiny model."""

import functools
import logging
import math
import signal
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_worker.checkpoints.config import EMBEDDING, FINAL_NORM, LM_HEAD
from loadtest.harness.checkpoints import edited_checkpoint, write_checkpoint
from loadtest.harness.processes import ROOT, Process
from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, complete, generate, stream
from tests.support.logprobs import assert_computes_as, model_of, tensors_of
from tidegate import FleetError, TrainerClient

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Checkpoints with tied embeddings, and so no lm_head. With `zero`, every logit is 0."""
    folder = tmp_path_factory.mktemp("tied")
    made = {
        f"v{seed}": write_checkpoint(folder / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in range(3)
    }
    return made | {
        "zero": edited_checkpoint(
            made["v0"], folder / "zero", lambda tensors: tensors[FINAL_NORM].fill(0)
        )
    }


@pytest.fixture(scope="module")
def started(module_fleet, tied):
    module_fleet.model = tied["v0"]
    return module_fleet.start(workers=2, engine="torch", device="cpu", kv_cache_memory="64MiB")


@pytest.fixture(scope="module")
def client(started):
    """Shared, with its group: forming one starts a process beside each worker."""
    with TrainerClient(started.gateway.url) as client:
        yield client


@pytest.fixture
def trainer(started, client, tied):
    client.update_from_disk(str(tied["v1"]), "v1")
    yield client
    started.wait_clean()


@pytest.mark.parametrize("mode", ["keep", "abort", None])
def test_span_boundary_is_at_the_first_token_of_the_new_weights(started, trainer, tied, mode):
    call = stream(started.gateway, PROMPT).read_tokens(3)
    if mode:
        trainer.pause(mode, clear_cache=False)
    trainer.update_from_disk(str(tied["zero"]), "zero")
    trainer.resume()
    while call.read_event() and call.tokens()[-3:] != [0, 0, 0]:
        pass
    started.gateway.call("/abort_requests")
    tokens = call.finish().tokens()
    spans = call.terminal()["weight_versions"]
    boundary = tokens.index(0) if 0 in tokens else len(tokens)
    after = [] if mode == "abort" else [{"version": "zero", "start": boundary, "end": len(tokens)}]
    assert spans == [{"version": "v1", "start": 0, "end": boundary}, *after]
    assert not any(tokens[boundary:])


def test_kept_request_leaves_no_old_kv_for_new_ones(started, trainer, tied):
    def scored(salt):
        reply = started.gateway.call(GENERATE, generate(PROMPT, logprobs=0) | {"cache_salt": salt})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0][
            "logprobs"
        ]

    kept = [
        stream(started.gateway, PROMPT).read_tokens(1) for _ in range(20)
    ]  # enough to reach both workers
    trainer.pause("keep", clear_cache=False)
    assert all(worker.stats()["running"] for worker in started.workers[:2])
    trainer.update_from_disk(str(tied["v2"]), "v2")
    generated = started.total("generated_tokens")
    trainer.resume()
    wait_for(lambda: started.total("generated_tokens") > generated + 1000)
    for call in kept:
        call.hang_up()
    started.wait_clean()
    assert scored("") == scored("never seen") and scored("nor this")[0] == 0
    assert_computes_as(started, tied["v2"], "v2")


@pytest.mark.parametrize(("backend", "sharing"), [(None, 2), ("gloo", 0)])
@pytest.mark.slow
def test_a_yielded_tensor_need_last_only_until_the_next(started, tied, caplog, backend, sharing):
    """The buckets are far smaller than a matrix, and each tensor overwrites the one before."""
    scratch = torch.empty(1 << 16)

    def tensors(version, dtype):
        for name, tensor in tensors_of(tied[version]).items():
            transposed = scratch.view(dtype)[: tensor.numel()].view(tensor.shape[::-1])
            yield name, transposed.t().copy_(tensor)
            scratch.fill_(math.nan)

    caplog.set_level(logging.INFO, "tidegate.trainer")
    with TrainerClient(started.gateway.url, backend=backend, bucket_size=3000) as trainer:
        for version, dtype in [("v2", torch.float32), ("v0", torch.float16)]:
            trainer.push(functools.partial(tensors, version, dtype), version)
            assert_computes_as(started, tied[version], version)
    assert caplog.messages[0].startswith(f"{sharing} workers read this process's memory")


@pytest.mark.slow
def test_push_reuses_its_group_and_forms_it_again_when_members_change(started, trainer, tied):
    assert trainer.push(tensors_of(tied["v2"]), "v2") == "v2"
    assert_computes_as(started, tied["v2"], "v2")
    group = started.intent()["group"]
    changed = {
        name: tensor
        for name, tensor in tensors_of(tied["v0"]).items()
        if "k_proj" in name or name == EMBEDDING
    }
    trainer.push(changed, "mixed", partial=True)
    assert started.intent()["group"] == group
    arrays = {name: tensor.numpy() for name, tensor in changed.items()}
    mixed = edited_checkpoint(
        tied["v2"], started.folder / "mixed", lambda tensors: tensors.update(arrays)
    )
    late = started.add_worker(engine="torch", device="cpu", kv_cache_memory="64MiB")
    started.wait_ready(3)
    assert_computes_as(started, mixed, "mixed")
    assert late.stats()["generated_tokens"]
    late.signal(signal.SIGTERM)
    late.popen.wait()
    started.workers[0].signal(signal.SIGTERM)
    started.workers[0].popen.wait()
    started.workers[0] = started.add_worker(engine="torch", device="cpu", kv_cache_memory="64MiB")
    started.workers.pop()
    started.wait_ready(2)
    with_tied_head = AutoModelForCausalLM.from_pretrained(tied["v1"]).state_dict()
    trainer.push(with_tied_head, "v1")
    assert started.intent()["group"] != group
    assert_computes_as(started, tied["v1"], "v1")


@pytest.mark.slow
def test_one_small_step_in_float32_arrives(started, trainer, tied):
    model = model_of(tied["v1"])
    tokens = torch.tensor([[5, 6, 0, *complete(started.gateway, [5, 6, 0])["token_ids"]]])
    before = model(tokens, labels=tokens).loss
    before.backward()
    torch.optim.Adam(model.parameters(), lr=1e-6).step()
    assert before - model(tokens, labels=tokens).loss > 1e-3
    trainer.push(torch.compile(model), "stepped")
    assert_computes_as(started, model, "stepped")


def test_a_checkpoint_may_have_a_wrappers_names(started, trainer, tied, tmp_path):
    def wrap(tensors):
        for name in list(tensors):
            inner = name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
            tensors[f"_orig_mod.module.{inner}"] = tensors.pop(name)

    trainer.update_from_disk(str(edited_checkpoint(tied["v2"], tmp_path / "saved", wrap)), "v2")
    assert_computes_as(started, tied["v2"], "v2")


def test_the_trainers_own_exception_is_raised_and_rolls_back(started, trainer, tied):
    def tensors():
        yield from list(tensors_of(tied["v2"]).items())[:5]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer.push(tensors)
    assert_computes_as(started, tied["v1"], "v1")


@pytest.mark.slow
def test_push_of_wrong_tensors_names_one_and_rolls_back(started, trainer, tied):
    whole = tensors_of(tied["v2"])
    for tensors, named in [
        ({FINAL_NORM: whole[FINAL_NORM]}, EMBEDDING),
        (whole | {LM_HEAD: whole[EMBEDDING].flip(0)}, LM_HEAD),
        (whole | {FINAL_NORM: torch.ones(3)}, FINAL_NORM),
    ]:
        with pytest.raises(FleetError, match=named) as failure:
            trainer.push(tensors)
        assert failure.value.status == 400
    assert_computes_as(started, tied["v1"], "v1")


def test_broadcast_calls_that_cannot_work_are_refused(started, trainer):
    info = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 3}
    for change, words in [
        ({"packed": True}, "TrainerClient"),
        ({"world_size": 2}, "2 workers"),
        ({"backend": "nccl"}, "gloo"),
    ]:
        refused = started.gateway.post("/init_weight_transfer_engine", {"init_info": info | change})
        assert refused.status_code == 400 and words in refused.text
    assert started.ready_key()


@pytest.mark.third_party
def test_trl_client_drives_an_update(fleet, checkpoints):
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient

    PartialState()
    fleet.start(gateway={"api_key": "a", "admin_key": "b"})
    client = AsyncVLLMClient(fleet.gateway.url.replace("//", "//trl:b@"), timeout=30)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype(), client.get_world_size()) == (
        32768,
        "torch.float32",
        1,
    )
    client.pause()
    client.start_weight_update()
    client.update_weights({"path": str(checkpoints["v1"])})
    client.finish_weight_update()
    assert not fleet.ready_key()
    client.resume()
    assert fleet.ready_key() and complete(fleet.gateway)["weight_versions"][0][
        "version"
    ].startswith("update-")


@pytest.mark.slow
def test_example_loop_raises_its_reward(started, trainer, tied, tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/rl_loop.py",
        "--url",
        started.gateway.url,
        "--model",
        tied["v1"],
    ]
    process = Process(
        [*command, "--steps=8", "--learning-rate=0.01"],
        tmp_path / "loop.log",
        {"OMP_NUM_THREADS": "1"},
    )
    assert process.popen.wait(150) == 0, process.output()
    rewards = [
        float(line.split()[3]) for line in process.output().splitlines() if line.startswith("step")
    ]
    assert len(rewards) == 8 and rewards[-1] > rewards[0] + 0.2
