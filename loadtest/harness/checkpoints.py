"""Tiny random checkpoints, written without torch so that tests of the simulated engine start quickly."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_worker.checkpoints.config import ARCHITECTURES, parse_config

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
EOS = 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    """One token per byte, after the special tokens."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_checkpoint(folder, family="llama", seed=0, chat_template=CHAT_TEMPLATE, **overrides):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 32768,
        "rope_theta": 10000.0,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
        **overrides,
    }
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in parse_config(config).tensor_shapes().items():
        values = random.normal(1.0 if "norm" in name else 0.0, 0.15, shape)
        # Exact in float16, so that an engine which stores 16 bits computes with the same numbers.
        tensors[name] = values.astype(np.float16).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"chat_template": chat_template, "eos_token": SPECIAL_TOKENS[EOS]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def edited_checkpoint(source, folder, edit):
    """A copy of `source` after `edit` has changed its dict of tensors in place."""
    shutil.copytree(source, folder)
    tensors = load_file(Path(folder) / "model.safetensors")
    edit(tensors)
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)
