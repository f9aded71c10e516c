"""Tiny models that embed or classify. Only `save_encoder` imports torch.

`--engine simulated` serves them too, and its vectors then depend on `model.norm.weight`.
"""

import json
import string

import numpy as np
from safetensors.numpy import load_file, save_file

from loadtest.harness.checkpoints import write_checkpoint


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *modules, max_seq_length=64, **model_settings):
    """sentence-transformers' files. Each module after the Transformer is a kind and its config."""
    listed = [("Transformer", "")]
    for index, (kind, config) in enumerate(modules, start=1):
        listed.append((kind, f"{index}_{kind}"))
        if config:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    entries = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (kind, path) in enumerate(listed)
    ]
    write_json(folder / "modules.json", entries)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
    write_json(folder / "config_sentence_transformers.json", model_settings)
    return folder


def pooling(mode="lasttoken", width=64, **settings):
    return "Pooling", {"embedding_dimension": width, "pooling_mode": mode, **settings}


def write_embedder(folder, seed=0, max_seq_length=64, config=None, **model_settings):
    """Laid out as Qwen3-Embedding is. `model_settings` go in config_sentence_transformers.json."""
    folder = write_checkpoint(folder, "qwen3", seed, **(config or {}))
    modules = pooling(), ("Normalize", None)
    return write_modules(folder, *modules, max_seq_length=max_seq_length, **model_settings)


def write_classifier(folder, seed=0, labels=("reward",), **config):
    """With one label, it is a reward model or a reranker."""
    stated = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "id2label": dict(enumerate(labels)),
        "max_position_embeddings": 512,
    }
    folder = write_checkpoint(folder, "qwen3", seed)
    path = folder / "config.json"
    write_json(path, json.loads(path.read_text()) | stated | config)
    tensors = load_file(folder / "model.safetensors")
    tensors["score.weight"] = np.array(tensors.pop("lm_head.weight")[: len(labels)])
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_vocabulary(folder):
    """As BERT's first checkpoints have it, with no tokenizer.json."""
    letters = string.ascii_letters + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *letters, *(f"##{each}" for each in letters), *".,:?"]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
    write_json(folder / "tokenizer_config.json", config)


def save_encoder(folder, family, auto_class="AutoModel", **overrides):
    import torch
    import transformers

    sizes = {
        "vocab_size": 140,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    write_vocabulary(folder)
    if family == "modernbert":  # whose tokenizer's class reads only tokenizer.json
        transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder
