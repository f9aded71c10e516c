"""A checkpoint's tokenizer, chat templates, end tokens and sampling defaults."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from engine_worker.checkpoints import traits
from engine_worker.checkpoints.added_tokens import add_tokens
from engine_worker.checkpoints.json_files import ConfigError, read_json
from engine_worker.checkpoints.tokenizer_config import TokenizerConfig, read_tokenizer_config
from tidegate.protocol.model import RESPONSE_TEMPLATE, TokenizerFiles

log = logging.getLogger("tidegate.worker")

TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.json",
    "*.jinja",
    "additional_chat_templates/*.jinja",
]
_EXCERPT_MARGIN = 30  # characters on each side of a difference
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
        eos_token_ids=_end_tokens(folder, tokenizer, config.special_tokens),
        sampling_defaults=_sampling_defaults(folder),
        stored_json=stored_json,
        vocab_size=vocab_size,
    )


def text_differences(folder: Path, live: TextSettings) -> str:
    """How what an update's folder says of text differs from `live`. Raises ConfigError."""
    offered = {}
    config = read_tokenizer_config(folder)
    templates = config.chat_templates
    # A base model has end tokens and defaults too, but the fleet's template goes with the fleet's.
    if templates:
        special_tokens = live.files.special_tokens | config.special_tokens
        end_tokens = _end_tokens(folder, live.tokenizer, special_tokens)
        offered["chat template"] = traits.describe_templates(templates, special_tokens)
        offered["end tokens"] = traits.describe_end_tokens(end_tokens)
    if templates and (folder / "generation_config.json").exists():
        defaults = _sampling_defaults(folder)
        offered["sampling defaults"] = traits.describe_sampling_defaults(defaults)
    if _gives_other_ids(folder / "tokenizer.json", config, live):
        return "a tokenizer.json that gives other ids"
    held = text_traits(live.files, live.eos_token_ids, live.sampling_defaults)
    if templates and offered["chat template"] != held["chat template"]:
        return _template_difference(config, live.files)
    return traits.differences(offered, held)


def _template_difference(offered: TokenizerConfig, live: TokenizerFiles) -> str:
    ours = _prompt_templates(live)
    theirs = offered.chat_templates
    if not ours:
        return "a chat template, and the fleet's model has none"
    if theirs.keys() != ours.keys():
        return f"the chat templates {sorted(theirs)}, where the fleet has {sorted(ours)}"
    for name in ours:
        if theirs[name] != ours[name]:
            return f"another chat template: {_first_difference(theirs[name], ours[name])}"
    changes = [
        f"{name} is {token!r}, not {live.special_tokens.get(name)!r}"
        for name, token in offered.special_tokens.items()
        if token != live.special_tokens.get(name)
    ]
    return f"other special tokens for its chat template: {', '.join(changes)}"


def _first_difference(theirs: str, ours: str) -> str:
    same = os.path.commonprefix([theirs, ours])  # noqa: RUF071 (these are texts, not paths)
    line = same.count("\n") + 1
    excerpt = slice(max(len(same) - _EXCERPT_MARGIN, 0), len(same) + _EXCERPT_MARGIN)
    return f"line {line} has {theirs[excerpt]!r}, where the fleet's has {ours[excerpt]!r}"


def _prompt_templates(files: TokenizerFiles) -> dict[str, str]:
    """A response template changes no token, and TRL adds one to the tokenizers that it saves."""
    templates = dict(files.chat_templates)
    templates.pop(RESPONSE_TEMPLATE, None)
    return templates


def text_traits(
    files: TokenizerFiles, end_tokens: list[int], sampling_defaults: dict[str, float]
) -> dict[str, str]:
    templates = _prompt_templates(files)
    return {
        "chat template": traits.describe_templates(templates, files.special_tokens),
        "end tokens": traits.describe_end_tokens(end_tokens),
        "sampling defaults": traits.describe_sampling_defaults(sampling_defaults),
    }


def _gives_other_ids(path: Path, config: TokenizerConfig, live: TextSettings) -> bool:
    if not path.exists():
        return False
    # A trainer may copy tokenizer.json without the files that add tokens to it.
    accepted = (live.files.tokenizer_json, live.stored_json)
    try:
        offered_json = add_tokens(path.read_text("utf-8"), config.token_lists, live.vocab_size)
        if offered_json in accepted:
            return False
        offered = traits.describe_tokenizer(offered_json, live.vocab_size)
        return all(offered != traits.describe_tokenizer(each, live.vocab_size) for each in accepted)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"can't read {path}: {error}") from error


def _vocab_size(folder: Path) -> int | None:
    config = read_json(folder / "config.json", optional=True)
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def _end_tokens(folder: Path, tokenizer: Tokenizer, special_tokens: dict[str, str]) -> list[int]:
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


def _sampling_defaults(folder: Path) -> dict[str, float]:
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
