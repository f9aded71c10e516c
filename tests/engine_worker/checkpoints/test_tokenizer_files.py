"""Each file beside tokenizer.json has the effect that transformers gives it."""

import json
import shutil

import pytest

from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.text_differences import text_differences
from engine_worker.checkpoints.tokenizer import read_text_settings
from gateway.text.codec import Codec
from loadtest.harness.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.engine_worker.checkpoints.folders import edit_json, with_config

NEW = VOCAB_SIZE  # the first free id
CONFIG = "tokenizer_config.json"
MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
TEXT = "a <one> b<two> <three> <|im_start|> c <|im_end|>"


def entry(content, **flags):
    return {"content": content, "normalized": False, "special": True, **flags}


DECODER = {"added_tokens_decoder": {NEW + 1: entry("<two>", special=False), NEW: entry("<one>")}}
CASES = {
    "decoder": {CONFIG: DECODER},
    "decoder-with-a-gap": {CONFIG: {"added_tokens_decoder": {NEW + 3: entry("<one>")}}},
    "decoder-strips": {CONFIG: {"added_tokens_decoder": {1: entry("<|im_start|>", rstrip=True)}}},
    "decoder-demotes": {
        CONFIG: {"added_tokens_decoder": {1: entry("<|im_start|>", special=False)}}
    },
    "decoder-hides-older-files": {
        CONFIG: DECODER,
        MAP: {"eos_token": "<|endoftext|>", "bos_token": "<three>"},
        ADDED: {"<three>": NEW + 2},
    },
    "named": {CONFIG: {"pad_token": "<one>", "bos_token": "<two>", "image_token": "<three>"}},
    "named-with-flags": {
        CONFIG: {"pad_token": {"__type": "AddedToken", **entry("<one>", lstrip=True)}}
    },
    "named-and-listed": {CONFIG: DECODER | {"pad_token": "<two>"}},
    "additional": {CONFIG: {"additional_special_tokens": ["<two>", "<one>", "<|im_start|>"]}},
    "extra-list": {CONFIG: {"extra_special_tokens": ["<two>"], "pad_token": "<one>"}},
    "extra-dict": {CONFIG: {"extra_special_tokens": {"image_token": "<one>"}}},
    "map-wins": {MAP: {"eos_token": {"content": "<one>", "lstrip": True}}},
    "map-additional": {MAP: {"additional_special_tokens": ["<two>"]}},
    "map-extra": {
        CONFIG: {"extra_special_tokens": ["<one>"]},
        MAP: {"extra_special_tokens": ["<two>"]},
    },
    "map-list-and-config-dict": {
        CONFIG: {"extra_special_tokens": {"image_token": "<one>"}},
        MAP: {"extra_special_tokens": ["<two>"]},
    },
    "added": {ADDED: {"<two>": NEW + 1, "<one>": NEW, "<|im_start|>": 1}},
    "added-and-special": {
        ADDED: {"<two>": NEW + 1, "<one>": NEW},
        CONFIG: {"additional_special_tokens": ["<two>"]},
    },
    "no-bos-from-the-config": {CONFIG: {"bos_token": "<|im_start|>", "add_bos_token": True}},
}


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("padded"), vocab_size=VOCAB_SIZE + 8)


def with_files(source, folder, files):
    shutil.copytree(source, folder)
    for name, contents in files.items():
        edit_json(folder / name, **contents)
    return folder


def transformers_tokenizer(folder):
    """The class that keeps tokenizer.json's own pipeline."""
    from transformers import TokenizersBackend

    return TokenizersBackend.from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_tokens_are_those_of_transformers(padded, tmp_path, case):
    folder = with_files(padded, tmp_path / "model", CASES[case])
    theirs = transformers_tokenizer(folder)
    text = read_text_settings(folder)
    codec = Codec(text.files)

    ids = codec.encode(TEXT, add_special_tokens=True, limit=None)
    assert ids == theirs.encode(TEXT)
    for skip in (True, False):
        shown = codec.decode(ids, skip_special_tokens=skip)
        assert shown == theirs.decode(ids, skip_special_tokens=skip)
    assert text.files.special_tokens == theirs.special_tokens_map
    assert theirs.eos_token_id in text.eos_token_ids

    theirs.save_pretrained(tmp_path / "saved")
    shutil.copy(folder / "config.json", tmp_path / "saved")
    assert text_differences(tmp_path / "saved", text) == ""
    assert text_differences(folder, text) == ""


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {1: entry("<|im_start|>"), 2: entry("<|im_end|>")}},
        {"added_tokens_decoder": {1: entry("<|im_start|>", normalized=True)}},  # no normaliser
        {"pad_token": "!"},  # gateways have always made this special
        {"pad_token": "<beyond the embedding>"},
    ],
)
def test_files_that_change_nothing_leave_the_digested_text_alone(tiny, tmp_path, config):
    folder = with_files(tiny, tmp_path / "model", {CONFIG: config})
    text = read_text_settings(folder)
    assert text.files.tokenizer_json == (folder / "tokenizer.json").read_text()
    transformers_tokenizer(folder).save_pretrained(tmp_path / "saved")
    assert text_differences(tmp_path / "saved", text) == ""


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_tokenizers_class_has_its_own_first_and_last_token(padded, tmp_path, name):
    import transformers

    folder = with_files(padded, tmp_path / "model", {})
    edit_json(folder / CONFIG, without=["eos_token"], tokenizer_class=name)
    theirs = getattr(transformers, name.removesuffix("Fast")).from_pretrained(folder)
    ours = read_text_settings(folder).files.special_tokens
    assert (ours.get("bos_token"), ours["eos_token"]) == (theirs.bos_token, theirs.eos_token)


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"additional_special_tokens": []}, MAP: {"additional_special_tokens": ["<one>"]}},
        {CONFIG: {"model_specific_special_tokens": {"a_token": "<one>"}, "b_token": "<two>"}},
    ],
)
def test_a_token_that_stored_digests_have_is_kept_though_transformers_drops_it(
    padded, tmp_path, files
):
    text = read_text_settings(with_files(padded, tmp_path / "model", files))
    assert text.tokenizer.token_to_id("<one>") >= NEW


def test_an_update_may_leave_added_tokens_out_but_not_change_them(padded, tmp_path):
    live = read_text_settings(with_files(padded, tmp_path / "live", CASES["decoder"]))
    assert text_differences(padded, live) == ""
    other = with_files(padded, tmp_path / "other", CASES["additional"])
    assert "other ids" in text_differences(other, live)


@pytest.mark.parametrize("file", [None, "chat_template.jinja", "additional_chat_templates/x.jinja"])
@pytest.mark.parametrize(
    "stated",
    [
        {"default": "A", "tool_use": "B"},
        [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}],
    ],
)
def test_templates_are_those_of_transformers(tiny, tmp_path, stated, file):
    folder = with_files(tiny, tmp_path / "model", {CONFIG: {"chat_template": stated}})
    if file:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("C")
    theirs = transformers_tokenizer(folder).chat_template
    expected = {"default": theirs} if isinstance(theirs, str) else theirs
    assert read_text_settings(folder).files.chat_templates == expected


@pytest.mark.parametrize(
    "config", [{"chat_template": {"default": 1}}, {"chat_template": 1}, {"eos_token": {}}]
)
def test_a_malformed_config_is_refused(tiny, tmp_path, config):
    with pytest.raises(ConfigError, match="tokenizer"):
        read_text_settings(with_files(tiny, tmp_path / "model", {CONFIG: config}))


def test_sampling_defaults_come_from_the_config_only_without_a_file_of_their_own(tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = with_config(tiny, tmp_path, temperature=0.5, do_sample=True)
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.temperature == 0.5
    assert read_text_settings(folder).sampling_defaults == {"temperature": 0.5}
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 3}))
    assert read_text_settings(folder).sampling_defaults == {"top_k": 3}


@pytest.mark.parametrize(("own", "expected"), [(None, "the processor's"), ("its own", "its own")])
def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path, own, expected):
    write_checkpoint(tmp_path, chat_template=own)
    edit_json(tmp_path / "chat_template.json", chat_template="the processor's")
    assert read_text_settings(tmp_path).files.chat_templates == {"default": expected}
