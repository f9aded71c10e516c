"""Odd values in a checkpoint's generation_config.json."""

import json

import pytest

from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.tokenizer import read_text_settings
from loadtest.harness.checkpoints import write_checkpoint


def settings_with(folder, **generation):
    (write_checkpoint(folder) / "generation_config.json").write_text(json.dumps(generation))
    return read_text_settings(folder)


def test_an_unusable_default_is_named_and_ignored(tmp_path, caplog):
    settings = settings_with(tmp_path, temperature=[0.7], max_new_tokens=-1, top_k=-1, top_p=0.9)
    assert settings.sampling_defaults == {"top_k": -1, "top_p": 0.9}
    assert [each.fields["field"] for each in caplog.records] == ["temperature", "max_new_tokens"]


def test_an_end_token_that_is_no_id_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="eos_token_id"):
        settings_with(tmp_path, eos_token_id="<|im_end|>")
