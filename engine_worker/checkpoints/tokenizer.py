"""A checkpoint's tokenizer, chat templates, end tokens and sampling defaults."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer

from engine_worker.checkpoints import traits
from engine_worker.checkpoints.config import ConfigError
from tidegate.protocol.model import TokenizerFiles

log = logging.getLogger("tidegate.worker")

TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "*.jinja",
    "additional_chat_templates/*.jinja",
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


def read_text_settings(folder: Path) -> TextSettings:
    """Raises ConfigError."""
    files = _read_tokenizer_files(folder)
    try:
        tokenizer = Tokenizer.from_str(files.tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"can't read {folder / 'tokenizer.json'}: {error}") from error
    generation = _read_json(folder / "generation_config.json")
    return TextSettings(
        files=files,
        tokenizer=tokenizer,
        eos_token_ids=_end_tokens(folder, tokenizer, files.special_tokens),
        sampling_defaults=_sampling_defaults(generation),
    )


def text_differences(folder: Path, live: TextSettings) -> str:
    """How what an update's folder says of text differs from `live`. Raises ConfigError."""
    offered = {}
    config = _read_tokenizer_config(folder)
    templates = _chat_templates(folder, config)
    # A base model has end tokens and defaults too, but the fleet's template goes with the fleet's.
    if templates:
        special_tokens = live.files.special_tokens | _special_tokens(config)
        end_tokens = _end_tokens(folder, live.tokenizer, special_tokens)
        offered["chat template"] = traits.describe_templates(templates, special_tokens)
        offered["end tokens"] = traits.describe_end_tokens(end_tokens)
    generation_path = folder / "generation_config.json"
    if templates and generation_path.exists():
        defaults = _sampling_defaults(_read_json(generation_path))
        offered["sampling defaults"] = traits.describe_sampling_defaults(defaults)
    if _gives_other_ids(folder / "tokenizer.json", live.files.tokenizer_json):
        return "a tokenizer.json that gives other ids"
    held = text_traits(live.files, live.eos_token_ids, live.sampling_defaults)
    return traits.differences(offered, held)


def text_traits(
    files: TokenizerFiles, end_tokens: list[int], sampling_defaults: dict[str, float]
) -> dict[str, str]:
    return {
        "chat template": traits.describe_templates(files.chat_templates, files.special_tokens),
        "end tokens": traits.describe_end_tokens(end_tokens),
        "sampling defaults": traits.describe_sampling_defaults(sampling_defaults),
    }


def _gives_other_ids(path: Path, live_json: str) -> bool:
    if not path.exists():
        return False
    try:
        offered_json = path.read_text("utf-8")
        if offered_json == live_json:
            return False
        return traits.describe_tokenizer(offered_json) != traits.describe_tokenizer(live_json)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"can't read {path}: {error}") from error


def _read_tokenizer_files(folder: Path) -> TokenizerFiles:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ConfigError(f"{folder} has no tokenizer.json")
    config = _read_tokenizer_config(folder)
    templates = _chat_templates(folder, config)
    return TokenizerFiles(path.read_text("utf-8"), templates, _special_tokens(config))


def _read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "special_tokens_map.json")
    return config | _read_json(folder / "tokenizer_config.json")


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else value["content"]
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By name. A template in a file of its own wins over one in the config."""
    listed = config.get("chat_template") or []
    if isinstance(listed, str):
        templates = {"default": listed}
    else:
        templates = {entry["name"]: entry["template"] for entry in listed}
    for path in folder.glob("chat_template.jinja"):
        templates["default"] = path.read_text("utf-8")
    for path in folder.glob("additional_chat_templates/*.jinja"):
        templates[path.stem] = path.read_text("utf-8")
    return templates


def _end_tokens(folder: Path, tokenizer: Tokenizer, special_tokens: dict[str, str]) -> list[int]:
    configs = [_read_json(folder / name) for name in ("generation_config.json", "config.json")]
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


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {}
    for name in _SAMPLING_DEFAULTS:
        value = generation.get(name)
        if isinstance(value, int | float) and (value >= 0 or name == "top_k"):
            defaults[name] = value
        elif value is not None:
            fields = {"field": name, "value": value}
            log.warning("ignoring a default in generation_config.json", extra={"fields": fields})
    return defaults


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is not there."""
    try:
        return dict(orjson.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"can't read {path}: {error}") from error
