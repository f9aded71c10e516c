"""What a worker saves, transformers loads whole, and so does another worker."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_worker.checkpoints.files import open_checkpoint, stored_tensors
from engine_worker.checkpoints.writing import write_tensors
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.saving import save_checkpoint
from engine_worker.updates.writers import Writers
from tests.engine_worker.checkpoints import folders
from tests.support.families import FAMILIES, load_with_transformers, save_family


def load(folder):
    loaded = folders.load(folder)
    return loaded, map(loaded.weight_holder.export, loaded.spec.shapes)


def assert_same_model(folder, other):
    expected = load_with_transformers(other).state_dict()
    for name, tensor in load_with_transformers(folder).state_dict().items():
        assert torch.equal(tensor, expected[name]), name


@pytest.mark.parametrize("family", ["llama", "qwen3", *FAMILIES])
def test_a_saved_model_is_the_same_model(tmp_path, family):
    boot = save_family(tmp_path / "boot", family)
    loaded, live = load(boot)
    saved = tmp_path / "saved"
    fingerprint = save_checkpoint(saved, live, loaded.spec, boot).text
    assert_same_model(saved, boot)

    checker = UpdateChecker(loaded.weight_holder, loaded.spec, Writers())
    with open_checkpoint(str(saved), loaded.spec, None, committed=False) as tensors:
        stage_in_any_order(checker, tensors)
    assert checker.seal(partial=False) == fingerprint


@pytest.mark.parametrize(("dtype", "code"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_a_model_of_16_bits_is_saved_in_its_own_type(tmp_path, dtype, code):
    boot = save_family(tmp_path / "boot", "llama")
    load_with_transformers(boot).to(dtype).save_pretrained(boot)
    loaded, live = load(boot)
    saved = tmp_path / "saved"
    save_checkpoint(saved, live, loaded.spec, boot)
    assert {tensor.dtype for tensor in stored_tensors(saved)} == {code}
    assert AutoModelForCausalLM.from_pretrained(saved).dtype == dtype
    for before, after in zip(load(boot)[1], load(saved)[1], strict=True):
        assert before.data.tobytes() == after.data.tobytes()


def test_a_large_model_is_saved_in_shards(tmp_path):
    boot = save_family(tmp_path / "boot", "llama")
    sharded = save_family(tmp_path / "sharded", "llama", seed=1)
    (sharded / "model.safetensors").unlink()
    write_tensors(sharded, load(boot)[1], shard_bytes=100_000)
    assert len({tensor.extents[0].path for tensor in stored_tensors(sharded)}) > 2
    assert_same_model(sharded, boot)
