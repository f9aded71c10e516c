"""Tiny random checkpoints. Torch is slow to import, so they are written without it."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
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

Tensors = dict[str, npt.NDArray[Any]]


def byte_tokenizer() -> Tokenizer:
    """One token per byte, after the special tokens."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_checkpoint(
    folder: Path | str,
    family: str = "llama",
    seed: int = 0,
    chat_template: str | None = CHAT_TEMPLATE,
    **overrides: object,
) -> Path:
    """Write a model with its tokenizer. `overrides` are entries of its config.json."""
    folder = Path(folder)
    config = write_config_and_tokenizer(folder, family, chat_template, **overrides)
    _save_tensors(_random_tensors(config, seed), folder)
    return folder


def write_config_and_tokenizer(
    folder: Path,
    family: str = "llama",
    chat_template: str | None = CHAT_TEMPLATE,
    **overrides: Any,
) -> dict[str, Any]:
    """Returns the config."""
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
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"chat_template": chat_template, "eos_token": SPECIAL_TOKENS[EOS]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return config


def edited_checkpoint(
    source: Path | str, folder: Path | str, edit: Callable[[Tensors], object]
) -> Path:
    """A copy of `source` after `edit` has changed its dict of tensors in place."""
    folder = Path(folder)
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    _save_tensors(tensors, folder)
    return folder


def _random_tensors(config: dict[str, Any], seed: int) -> Tensors:
    random = np.random.default_rng(seed)
    tensors: Tensors = {}
    for name, shape in parse_config(config).tensor_shapes().items():
        mean = 1.0 if "norm" in name else 0.0
        values = random.normal(mean, 0.15, shape)
        # Some engines store 16 bits. Rounding here lets them compute with the same numbers.
        tensors[name] = values.astype(np.float16).astype(np.float32)
    return tensors


def _save_tensors(tensors: Tensors, folder: Path) -> None:
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
