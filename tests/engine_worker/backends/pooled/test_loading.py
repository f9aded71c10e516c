"""What a checkpoint's files say is honoured or refused, at start-up and in an update."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer

from engine_worker.backends.pooled.loading import load_pooled_backend, names_a_pooling_model
from engine_worker.checkpoints.config import ConfigError
from engine_worker.checkpoints.files import open_checkpoint
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import StartupError
from loadtest.harness.checkpoints import write_checkpoint
from tests.support.pooling_models import (
    pooling,
    write_classifier,
    write_embedder,
    write_json,
    write_modules,
    write_vocabulary,
)
from tidegate.runtime.worker_settings import WorkerSettings

CONFIG = "config.json"
MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
DENSE = {"in_features": 64, "out_features": 1}


def load(folder, **settings):
    settings = WorkerSettings(**{"engine": "simulated"} | settings)
    return asyncio.run(load_pooled_backend(str(folder), settings))


def edit(folder, file, **changes):
    write_json(folder / file, json.loads((folder / file).read_text()) | changes)
    return folder


def check_update(loaded, folder):
    with open_checkpoint(str(folder), loaded.spec, None, committed=False) as tensors:
        assert tensors


@pytest.mark.parametrize(
    ("family", "architecture", "pools"),
    [
        ("qwen3", "Qwen3ForCausalLM", False),
        ("qwen3", "FSDPQwen3ForSequenceClassification", True),
        ("qwen3", "Qwen3Model", False),  # nothing says how to pool it
        ("bert", "BertModel", True),
        ("bert", "BertForMaskedLM", True),
        ("bert", "BertLMHeadModel", False),
        ("chatglm", "ChatGLMModel", False),
    ],
)
def test_a_config_tells_whether_its_model_pools(tmp_path, family, architecture, pools):
    write_json(tmp_path / CONFIG, {"model_type": family, "architectures": [architecture]})
    assert names_a_pooling_model(str(tmp_path), None) == pools


def test_a_reranker_that_answers_in_words_generates(tmp_path):
    write_modules(write_checkpoint(tmp_path), ("LogitScore", None), model_type="CrossEncoder")
    edit(tmp_path, TRANSFORMER, transformer_task="text-generation")
    assert not names_a_pooling_model(str(tmp_path), None)


def test_digests_never_change(tmp_path):
    assert load(write_embedder(tmp_path / "a")).card.digest == "86a3976bc30ac863"
    assert load(write_classifier(tmp_path / "b")).card.digest == "94e493e42eec269c"


def test_old_and_new_spellings_of_a_pooling_are_one_model(tmp_path):
    new = load(write_embedder(tmp_path))
    switches = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_json(tmp_path / POOLING, {"word_embedding_dimension": 64, **switches})
    assert load(tmp_path).card == new.card
    edit(tmp_path, POOLING, pooling_mode_mean_tokens=True)
    assert load(tmp_path).card.digest != new.card.digest


@pytest.mark.parametrize(
    ("labels", "config", "activation"),
    [
        ("a", {}, "sigmoid"),
        ("ab", {}, "softmax"),
        ("ab", {"problem_type": "multi_label_classification"}, "sigmoid"),
        ("a", {"problem_type": "regression"}, "none"),
        ("a", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "none"),
    ],
)
def test_a_classifier_has_its_labels_and_activation(tmp_path, labels, config, activation):
    card = load(write_classifier(tmp_path, labels=labels, **config)).card.pooling
    assert (card.task, card.labels, card.activation) == ("classify", list(labels), activation)


@pytest.mark.parametrize("document", [{}, {"document": ""}, {"document": None}])
def test_a_document_has_an_empty_prompt_in_place_of_the_default(tmp_path, document):
    prompts = {"query": "ask: "} | document
    card = load(write_embedder(tmp_path, prompts=prompts, default_prompt_name="query")).card
    assert card.pooling.prompts == {"query": "ask: ", "document": ""}


def test_a_cross_encoder_may_score_with_a_dense_module(tmp_path):
    dense = "Dense", DENSE | {"module_output_name": "scores"}
    write_modules(write_embedder(tmp_path), pooling(), dense, model_type="CrossEncoder")
    card = load(tmp_path).card.pooling
    assert (card.task, card.dimensions, card.activation) == ("classify", 1, "sigmoid")


def test_the_length_is_the_files_unless_a_flag_says_and_the_positions_allow(tmp_path):
    folder = write_embedder(tmp_path, max_seq_length=50, config={"max_position_embeddings": 90})
    assert load(folder).card.max_model_len == 50
    assert load(folder, max_model_len=90).card.max_model_len == 90
    with pytest.raises(StartupError, match="beyond the model's 90 positions"):
        load(folder, max_model_len=91)


def test_the_gateway_gets_a_tokenizer_that_neither_cuts_nor_pads_and_may_lower_case(tmp_path):
    folder = edit(write_embedder(tmp_path), TRANSFORMER, do_lower_case=True)
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = [stored.encode(text).ids for text in ("a", "abcdefgh")]
    stored.enable_truncation(4)
    stored.enable_padding(length=4)
    stored.save(str(folder / "tokenizer.json"))
    served = Tokenizer.from_str(load(folder).tokenizer.tokenizer_json)
    assert [served.encode(text).ids for text in ("A", "ABCDefgh")] == expected


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (POOLING, {"pooling_mode": "median"}, "1_Pooling.*pooling_mode"),
        (MODEL, {"model_type": "SparseEncoder"}, "model_type"),
        (MODEL, {"default_prompt_name": "query"}, "no prompt 'query'"),
        (TRANSFORMER, {"transformer_task": "text-generation"}, "transformer_task"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "config_args"),
        (TRANSFORMER, {"modality_config": {"text": {"method": "encode"}}}, "model's encode"),
        (CONFIG, {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        (CONFIG, {"model_type": "novel"}, "novel"),
        (CONFIG, {"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, file, changes, cause):
    with pytest.raises((ConfigError, StartupError), match=cause):
        load(edit(write_embedder(tmp_path), file, **changes))


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([], "nothing after the Transformer"),
        ([("Dense", DENSE)], "Dense after the Transformer"),
        ([pooling(), ("LSTM", None)], "lists LSTM"),
        ([pooling(["cls", "max"]), ("Dense", DENSE)], "takes 64 numbers, but gets 128"),
        ([pooling(), ("Dense", DENSE | {"activation_function": "own.Tanh"})], "'own.Tanh'"),
        ([pooling(), ("Normalize", {"module_input_name": "token_embeddings"})], "module_input"),
    ],
)
def test_modules_that_cannot_be_honoured_are_refused(tmp_path, modules, cause):
    with pytest.raises(ConfigError, match=cause):
        load(write_modules(write_checkpoint(tmp_path), *modules))


def test_an_adapter_of_a_reward_model_or_an_embedder_must_be_merged(tmp_path):
    write_json(tmp_path / "reward/adapter_config.json", {"task_type": "SEQ_CLS"})
    write_json(tmp_path / "embedder/adapter_config.json", {})
    write_modules(tmp_path / "embedder", pooling())
    for name in ("reward", "embedder"):
        with pytest.raises(WeightsError, match="takes no adapters; merge it"):
            names_a_pooling_model(str(tmp_path / name), None)


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    (write_embedder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match="vocabulary"):
        load(tmp_path)


@pytest.mark.parametrize(
    "setting", [{"engine": "vllm"}, {"role": "prefill"}, {"deterministic": True}]
)
def test_a_flag_that_cannot_be_honoured_is_refused(tmp_path, setting):
    with pytest.raises(StartupError, match=f"can't take --{min(setting)}"):
        load(write_embedder(tmp_path), **setting)


def test_an_update_may_bring_other_tensors_but_not_another_model(tmp_path):
    loaded = load(write_embedder(tmp_path / "live"))
    check_update(loaded, write_embedder(tmp_path / "trained", seed=1, max_seq_length=16))
    bare = write_checkpoint(tmp_path / "bare", "qwen3")
    check_update(loaded, edit(bare, CONFIG, architectures=["Qwen3Model"]))
    for file, changes, cause in [
        (POOLING, {"pooling_mode": "mean"}, r"pooling \['mean'\]"),
        (MODEL, {"prompts": {"query": "Q: "}}, "prompts"),
        (TRANSFORMER, {"do_lower_case": True}, "other ids"),
        (CONFIG, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
    ]:
        with pytest.raises(WeightsError, match=cause):
            check_update(loaded, edit(write_embedder(tmp_path / "other"), file, **changes))

    # A folder may have the modules' files and no config.json.
    (edit(write_embedder(tmp_path / "other"), POOLING, pooling_mode="max") / CONFIG).unlink()
    with pytest.raises(WeightsError, match=r"pooling \['max'\]"):
        check_update(loaded, tmp_path / "other")

    (bare / "tokenizer.json").unlink()
    write_vocabulary(bare)
    with pytest.raises(WeightsError, match="other ids"):
        check_update(loaded, bare)


def test_an_update_with_other_labels_is_another_model(tmp_path):
    loaded = load(write_classifier(tmp_path / "live", labels=["bad", "good"]))
    check_update(loaded, write_classifier(tmp_path / "same", seed=1, labels=["bad", "good"]))
    with pytest.raises(WeightsError, match=r"labels \['good', 'bad'\]"):
        check_update(loaded, write_classifier(tmp_path / "other", labels=["good", "bad"]))
