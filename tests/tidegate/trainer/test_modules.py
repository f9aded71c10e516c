"""What is pushed for a module is what its checkpoint would hold, however it is wrapped."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from engine_worker.checkpoints.config import LM_HEAD
from loadtest.harness.checkpoints import write_checkpoint
from tests.support.logprobs import model_of, tensors_of
from tidegate.trainer.tensors import RepeatableTensors

RANDOM = {"init_lora_weights": False}
ADAPTERS = {
    "LoRA": peft.LoraConfig(target_modules="all-linear", **RANDOM),
    "DoRA": peft.LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True, **RANDOM),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens"], use_rslora=True, **RANDOM),
    "whole modules": peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]),
    "some tokens": peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[3, 4]),
    "IA3": peft.IA3Config(init_ia3_weights=False),
}


def pushed(tensors):
    with RepeatableTensors(tensors).one_pass(on_every_rank=False) as each:
        return dict(each)


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), atol=0, rtol=0)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_wrappers_leave_no_trace_in_the_names(tiny, one_rank):
    model = model_of(tiny)
    layers = model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    layers[1] = torch.compile(layers[1])
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    for tensors in (wrapped, wrapped.state_dict(), wrapped.named_parameters, wrapped.state_dict):
        assert_same(pushed(tensors), tensors_of(tiny))


def test_a_tied_head_is_sent_once(tmp_path):
    tied = write_checkpoint(tmp_path, tie_word_embeddings=True)
    assert LM_HEAD not in tensors_of(tied)
    assert_same(pushed(model_of(tied)), tensors_of(tied))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_are_merged_as_peft_does_and_the_model_is_untouched(tiny, kind):
    torch.manual_seed(0)
    model = peft.get_peft_model(model_of(tiny), ADAPTERS[kind])
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    before = copy.deepcopy(model)
    found = pushed(torch.compile(model))

    assert_same(model.state_dict(), before.state_dict())
    tokens = torch.arange(9)[None]
    assert model(tokens).logits.equal(before(tokens).logits)
    with model.disable_adapter():
        assert_same(pushed(model), tensors_of(tiny))
    assert_same(found, before.merge_and_unload().state_dict())
    model.merge_adapter()
    assert_same(pushed(model), found)


def test_a_learned_prompt_is_refused(tiny):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(TypeError, match="learned prompt"):
        pushed(peft.get_peft_model(model_of(tiny), config))


@pytest.mark.parametrize("nothing", [{}, list, torch.nn.ReLU()])
def test_nothing_to_push_is_an_error(nothing):
    with pytest.raises(ValueError, match="no tensors"):
        pushed(nothing)


@pytest.mark.parametrize(
    ("given", "words"), [("a/path", "update_from_disk"), ({"w": [1.0]}, "w is a list")]
)
def test_what_is_no_tensor_is_named(given, words):
    with pytest.raises(TypeError, match=words):
        pushed(given)


def test_an_unfinished_generator_is_closed_with_its_pass(tiny):
    def tensors():
        with torch.no_grad():
            yield from tensors_of(tiny).items()

    with RepeatableTensors(tensors).one_pass(on_every_rank=False) as unfinished:
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled() and len(list(unfinished)) == 1
