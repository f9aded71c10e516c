"""What trainers save besides a plain model: value heads, adapters, and templates of their own."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine_worker.checkpoints.files import open_checkpoint
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.writers import Writers
from loadtest.harness.checkpoints import CHAT_TEMPLATE, edited_checkpoint, write_checkpoint
from tests.engine_worker.checkpoints.folders import edit_json, load
from tests.engine_worker.updates.test_updates import assert_serves

VALUE_HEAD = {
    "v_head.summary.weight": np.ones((1, 64), np.float32),
    "v_head.summary.bias": np.ones(1, np.float32),
}


def with_tensors(source, folder, extra):
    return edited_checkpoint(source, folder, lambda tensors: tensors.update(extra))


def staged_fingerprint(loaded, folder, root=None):
    checker = UpdateChecker(loaded.weight_holder, loaded.spec, Writers())
    with open_checkpoint(str(folder), loaded.spec, root, committed=False) as tensors:
        stage_in_any_order(checker, tensors)
    return checker.seal(partial=False)


@pytest.fixture(scope="module")
def loaded(tiny):
    return load(tiny)


@pytest.mark.parametrize("code", ["native", "transformers"])
def test_a_value_head_is_skipped_and_other_tensors_are_not(loaded, tiny, tmp_path, code):
    folder = with_tensors(tiny, tmp_path / "with_head", VALUE_HEAD)
    with_head = load(folder, model_impl=code)
    assert with_head.boot.fingerprint == loaded.boot.fingerprint
    assert staged_fingerprint(with_head, folder) == loaded.boot.fingerprint

    stranger = with_tensors(tiny, tmp_path / "odd", {"model.v_head.bias": np.ones(1, np.float32)})
    with pytest.raises(WeightsError, match=r"no tensor model\.v_head\.bias"):
        staged_fingerprint(with_head, stranger)


@pytest.mark.slow
def test_a_model_that_is_wrapped_with_a_value_head_can_be_pushed(fleet, checkpoints):
    import torch
    from safetensors.torch import load_file

    from tidegate import TrainerClient

    tensors = load_file(checkpoints["v2"] / "model.safetensors")
    tensors = {f"pretrained_model.{name}": tensor for name, tensor in tensors.items()}
    tensors |= {name: torch.from_numpy(values) for name, values in VALUE_HEAD.items()}
    with TrainerClient(fleet.start().gateway.url) as trainer:
        trainer.push(tensors, "v2")
    assert_serves(fleet, "v2", checkpoints)


def write_adapter(folder):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({name: np.ones((2, 64), np.float32)}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_is_called_one_at_a_start_and_in_an_update(loaded, tiny, tmp_path, with_config):
    adapter = write_adapter(tmp_path / "adapter")
    if with_config:
        shutil.copytree(tiny, adapter, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)
    advice = "is a PEFT adapter for 'org/base'.*tidegate load.*merge_and_unload"
    with pytest.raises(WeightsError, match=advice):
        load(adapter)
    for root in (None, tmp_path):
        with pytest.raises(WeightsError, match=advice):
            staged_fingerprint(loaded, adapter, root)


def test_an_adapters_tensors_are_called_so_without_its_config(loaded, tmp_path):
    (write_adapter(tmp_path) / "adapter_config.json").unlink()
    with pytest.raises(WeightsError, match="merge its adapter"):
        staged_fingerprint(loaded, tmp_path)


def test_a_merged_model_may_lie_beside_its_adapter(loaded, tiny, tmp_path):
    folder = write_adapter(shutil.copytree(tiny, tmp_path / "both"))
    assert staged_fingerprint(loaded, folder) == loaded.boot.fingerprint


def test_another_template_is_quoted_and_the_advice_works(loaded, tmp_path):
    write_checkpoint(tmp_path, chat_template=CHAT_TEMPLATE.replace("assistant", "model"))
    quoted = r"line 3 has '.*>model\\n.*', where the fleet's has '.*>assistant\\n"
    with pytest.raises(WeightsError, match=f"{quoted}.*only the safetensors and config.json"):
        staged_fingerprint(loaded, tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    assert staged_fingerprint(loaded, tmp_path) == loaded.boot.fingerprint


def test_a_token_that_the_template_uses_is_named(tmp_path):
    spec = load(write_checkpoint(tmp_path, chat_template="{{ eos_token }}")).spec
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    with pytest.raises(WeightsError, match=r"eos_token is '<\|endoftext\|>', not '<\|im_end\|>'"):
        spec.check_text(tmp_path)
