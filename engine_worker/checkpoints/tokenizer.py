"""A checkpoint's tokenizer, chat templates, end tokens and sampling defaults."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from engine_worker.checkpoints.json_files import ConfigError, read_json
from engine_worker.checkpoints.tokenizer_files import add_tokens, read_tokenizer_config
from tidegate.protocol.model import RESPONSE_TEMPLATE, TokenizerFiles

log = logging.getLogger("tidegate.worker")

# sentence-transformers' own, which pipeline.py reads.
PIPELINE_FILES = [
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    *(f"*_{kind}*/config.json" for kind in ("Pooling", "Dense", "LayerNorm", "Normalize")),
]
TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.json",
    "*.jinja",
    "additional_chat_templates/*.jinja",
    "vocab.txt",
    *PIPELINE_FILES,
]
# The tokenizer of a model that embeds or classifies may be made from any of these.
VOCABULARY_FILES = [
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
]
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
)


@dataclass(frozen=True, slots=True)
class TextSettings:
    """All that a checkpoint says about text, as opposed to arithmetic."""

    files: TokenizerFiles
    tokenizer: Tokenizer
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    stored_json: str  # tokenizer.json, before the files beside it have added their tokens
    vocab_size: int | None  # the model's, if its config says


def read_text_settings(folder: Path) -> TextSettings:
    """Raises ConfigError."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ConfigError(f"{folder} has no tokenizer.json")
    config = read_tokenizer_config(folder)
    vocab_size = _vocab_size(folder)
    try:
        stored_json = path.read_text("utf-8")
        tokenizer_json = add_tokens(stored_json, config.token_lists, vocab_size)
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"can't read {path}: {error}") from error
    templates = config.chat_templates
    if templates and config.response_template:
        templates = templates | {RESPONSE_TEMPLATE: json.dumps(config.response_template)}
    return TextSettings(
        files=TokenizerFiles(tokenizer_json, templates, config.special_tokens),
        tokenizer=tokenizer,
        eos_token_ids=read_end_tokens(folder, tokenizer, config.special_tokens),
        sampling_defaults=read_sampling_defaults(folder),
        stored_json=stored_json,
        vocab_size=vocab_size,
    )


def _vocab_size(folder: Path) -> int | None:
    config = read_json(folder / "config.json", optional=True)
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def read_end_tokens(
    folder: Path, tokenizer: Tokenizer, special_tokens: dict[str, str]
) -> list[int]:
    names = ("generation_config.json", "config.json")
    configs = [read_json(folder / name, optional=True) for name in names]
    configs.append(configs[-1].get("text_config") or {})
    ends = [tokenizer.token_to_id(special_tokens.get("eos_token", "")), *_named_end_tokens(configs)]
    return [token for token in dict.fromkeys(ends) if token is not None]


def _named_end_tokens(configs: list[dict[str, Any]]) -> list[int]:
    """Those of the first config that names any."""
    for config in configs:
        named = config.get("eos_token_id")
        if named is not None:
            tokens = named if isinstance(named, list) else [named]
            if not all(isinstance(token, int | None) for token in tokens):
                raise ConfigError(f"the model's eos_token_id is {named!r}; expected token ids")
            return tokens
    return []


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"  # where transformers kept them at first, and still looks
    generation = read_json(path, optional=True)
    defaults = {}
    for name in _SAMPLING_DEFAULTS:
        value = generation.get(name)
        if isinstance(value, int | float) and (value >= 0 or name == "top_k"):
            defaults[name] = value
        elif value is not None:
            fields = {"field": name, "value": value}
            log.warning(f"ignoring a default in {path.name}", extra={"fields": fields})
    return defaults
