"""Each family embeds and classifies in a padded batch as transformers does for one input alone."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine_worker.backends.boot import load_weights
from engine_worker.backends.pooled.loading import load_pooled_backend, names_a_pooling_model
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.pooling import Input
from tests.support.pooling_models import pooling, save_encoder, write_embedder, write_modules
from tidegate.protocol.pooling import PooledInput
from tidegate.runtime.worker_settings import WorkerSettings

TEXTS = [("a",), ("Rather longer than the window of a layer, too.",), ("One text", "and another")]
_DECODER = {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
_SPECIAL = {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
FAMILIES = {
    "bert": {},
    "distilbert": {"hidden_dim": 48},
    "roberta": {"type_vocab_size": 2},
    "xlm-roberta": {"type_vocab_size": 2},
    "mpnet": {},
    "modernbert": {"local_attention": 8, **_SPECIAL},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 32,
    },
    "electra": {"embedding_size": 16},
    "albert": {"embedding_size": 16},
    "convbert": {"embedding_size": 32},  # padding leaks into its convolutions
    "qwen3": _DECODER,
    "gemma3_text": {**_DECODER, "sliding_window": 8, "use_bidirectional_attention": True},
}


def load(folder, **settings):
    assert names_a_pooling_model(str(folder), None)
    return asyncio.run(load_pooled_backend(str(folder), WorkerSettings(threads=1, **settings)))


def compute(loaded, texts=TEXTS):
    """In the batches that its queue allows."""
    inputs = []
    for text in texts:
        encoded = loaded.spec.text.tokenizer.encode(*text)
        second_start = encoded.type_ids.index(1) if 1 in encoded.type_ids else 0
        inputs.append(Input(encoded.ids, PooledInput(second_start)))
    can_pad = loaded.make_backend(None).queue.limits.can_pad
    batches = [inputs] if can_pad else [[each] for each in inputs]
    return np.concatenate([loaded.weight_holder.compute(each, lambda: None) for each in batches])


@torch.no_grad()
def outputs_of(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(*text, return_tensors="pt")) for text in TEXTS]


def means_of(model, folder):
    return np.concatenate([each.last_hidden_state.mean(1) for each in outputs_of(model, folder)])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_embeds(tmp_path, family):
    folder = write_modules(save_encoder(tmp_path, family, **FAMILIES[family]), pooling("mean", 32))
    expected = means_of(transformers.AutoModel.from_pretrained(folder), folder)
    assert compute(load(folder)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "deberta-v2", "qwen3"])
def test_a_family_classifies(tmp_path, family):
    auto_class = "AutoModelForSequenceClassification"
    folder = save_encoder(tmp_path, family, auto_class, num_labels=3, **FAMILIES[family])
    model = getattr(transformers, auto_class).from_pretrained(folder)
    expected = np.concatenate([each.logits for each in outputs_of(model, folder)])
    assert compute(load(folder)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert", "electra"])
def test_a_bare_encoder_embeds_by_its_mean_whatever_head_it_was_trained_with(tmp_path, family):
    folder = save_encoder(tmp_path, family, "AutoModelForMaskedLM", **FAMILIES[family])
    expected = means_of(transformers.AutoModel.from_pretrained(folder), folder)
    assert compute(load(folder)) == pytest.approx(expected, abs=1e-4)


def test_t5_embeds_with_its_encoder(tmp_path):
    folder = save_encoder(tmp_path, "t5", "AutoModelForTextEncoding", d_kv=8, d_ff=48)
    write_modules(folder, pooling("mean", 32))
    expected = means_of(transformers.T5EncoderModel.from_pretrained(folder), folder)
    assert compute(load(folder)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"staging": "device"}])
def test_a_language_model_with_pooling_files_embeds_and_wakes_from_a_sleep(tmp_path, settings):
    folder = write_embedder(tmp_path)
    outputs = outputs_of(transformers.AutoModel.from_pretrained(folder), folder)
    last = torch.cat([each.last_hidden_state[:, -1] for each in outputs])
    loaded = load(folder, **settings)
    engine = loaded.weight_holder
    engine.release_pool()
    engine.release_weights(keep_on_host=True)
    engine.restore_weights()
    engine.restore_pool()
    expected = torch.nn.functional.normalize(last).numpy()
    assert compute(loaded) == pytest.approx(expected, abs=1e-4)


def test_the_longest_input_of_roberta_leaves_out_the_positions_that_it_skips(tmp_path):
    loaded = load(save_encoder(tmp_path, "roberta", pad_token_id=1, max_position_embeddings=66))
    assert loaded.card.max_model_len == 64
    assert np.isfinite(compute(loaded, [("a" * 62,)])).all()


def test_an_old_checkpoint_has_the_same_weights(tmp_path):
    folder = save_encoder(tmp_path, "bert")
    fingerprint = load(folder).boot.fingerprint
    old = {"bert.embeddings.position_ids": torch.arange(1024)[None]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        old[
            f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        ] = tensor.clone()
    save_file(old, folder / "model.safetensors")
    assert load(folder).boot.fingerprint == fingerprint


def test_a_trainer_may_hold_the_tensors_in_any_wrapper_but_may_add_none(tmp_path):
    folder = save_encoder(tmp_path, "bert", "AutoModelForSequenceClassification")
    loaded = load(folder)

    def push(prefix, **others):
        named = {
            prefix + name: each for name, each in load_file(folder / "model.safetensors").items()
        }
        tensors = [
            RawTensor(name, "float32", tuple(each.shape), each.numpy().reshape(-1).view(np.uint8))
            for name, each in (named | others).items()
        ]
        incoming = [each.incoming() for each in tensors]
        return load_weights(loaded.weight_holder, loaded.spec, incoming, partial=False).text

    for prefix in ("", "model.", "0.model.", "0.auto_model.", "module.0.model."):
        assert push(prefix) == loaded.boot.fingerprint
    with pytest.raises(WeightsError, match=r"no tensor 2\.linear\.weight"):
        push("", **{"2.linear.weight": torch.zeros(2, 2)})
