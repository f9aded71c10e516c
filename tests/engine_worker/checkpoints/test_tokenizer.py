"""Odd values in a checkpoint's generation_config.json."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers

from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.text_differences import text_differences
from engine_worker.checkpoints.tokenizer import read_text_settings
from loadtest.harness.checkpoints import write_checkpoint
from tests.support.scripted_model import ScriptedModel


def settings_with(folder, **generation):
    (write_checkpoint(folder) / "generation_config.json").write_text(json.dumps(generation))
    return read_text_settings(folder)


def test_an_unusable_default_is_named_and_ignored(tmp_path, caplog):
    settings = settings_with(tmp_path, temperature=[0.7], max_new_tokens=-1, top_k=-1, top_p=0.9)
    assert settings.sampling_defaults == {"top_k": -1, "top_p": 0.9}
    assert [each.fields["field"] for each in caplog.records] == ["temperature", "max_new_tokens"]


def test_llama_2s_tokenizer_saved_again_by_transformers_is_the_same(tmp_path):
    from transformers import AutoTokenizer

    folder = write_checkpoint(tmp_path / "model")
    pieces = ["<unk>", "<s>", "</s>", *[f"<0x{byte:02X}>" for byte in range(256)], "▁", "H", "▁H"]
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "H")], unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')

    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert text_differences(tmp_path / "saved", read_text_settings(folder)) == ""


def test_a_response_template_is_passed_on_and_is_no_difference(tmp_path):
    without = read_text_settings(write_checkpoint(tmp_path))
    stated = {"fields": {"thinking": {"open": "<hmm>", "close": "</hmm>"}}}
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": stated}))
    settings = read_text_settings(tmp_path)
    assert ScriptedModel(settings.files).streams("<hmm>So.</hmm>Four.") == ("So.", "Four.", [])
    assert text_differences(tmp_path, without) == ""


def test_an_end_token_that_is_no_id_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="eos_token_id"):
        settings_with(tmp_path, eos_token_id="<|im_end|>")
