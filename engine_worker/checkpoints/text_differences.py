"""Whether two checkpoints, or two workers, treat text alike: ids, prompts, ends and defaults."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import orjson
import xxhash
from tokenizers import Tokenizer

from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.tokenizer import (
    TextSettings,
    read_end_tokens,
    read_sampling_defaults,
)
from engine_worker.checkpoints.tokenizer_files import (
    TokenizerConfig,
    add_tokens,
    read_tokenizer_config,
)
from tidegate.protocol.model import RESPONSE_TEMPLATE, TokenizerFiles

# Libraries rewrite a tokenizer's rules in other words when they save it, so the rules are compared
# by what they make of this text. It has no leading space, where transformers' rewriting of
# Llama 2's rules differs from the original.
_PROBE = "Hello,  WORLD! It's 12345.67\n\n\tdef f(x):\r\n caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d "
# Sampling defaults that mean the same as none.
_NEUTRAL = {
    "temperature": [1],
    "top_p": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "repetition_penalty": [1],
}
_EXCERPT_MARGIN = 30  # characters on each side of a difference


def describe_text(
    files: TokenizerFiles, end_tokens: list[int], sampling_defaults: dict[str, float]
) -> dict[str, str]:
    """A model's answer settings for text. Workers compare these in their stored reports."""
    defaults = {
        name: float(value)
        for name, value in sorted(sampling_defaults.items())
        if value not in _NEUTRAL.get(name, [])
    }
    return {
        "chat template": _describe_templates(files),
        "end tokens": str(sorted(end_tokens)),
        "sampling defaults": str(defaults),
    }


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Empty if the descriptions agree in all that both state."""
    return "; ".join(
        _difference(name, ours[name], theirs[name])
        for name in ours
        if name in theirs and ours[name] != theirs[name]
    )


def _difference(name: str, ours: str, theirs: str) -> str:
    if name == "chat template" and "none" not in (ours, theirs):
        return f"another chat template, or other special tokens in it (hash {ours}, not {theirs})"
    return f"{name} {ours}, not {theirs}"


def text_differences(folder: Path, live: TextSettings) -> str:
    """How what an update's folder says of text differs from `live`. Raises ConfigError."""
    config = read_tokenizer_config(folder)
    if _gives_other_ids(folder / "tokenizer.json", config, live):
        return "a tokenizer.json that gives other ids"
    # A base model has end tokens and defaults too, but the fleet's template goes with the fleet's.
    if not config.chat_templates:
        return ""

    special_tokens = live.files.special_tokens | config.special_tokens
    files = TokenizerFiles(live.files.tokenizer_json, config.chat_templates, special_tokens)
    end_tokens = read_end_tokens(folder, live.tokenizer, special_tokens)
    has_defaults = (folder / "generation_config.json").exists()
    defaults = read_sampling_defaults(folder) if has_defaults else live.sampling_defaults
    update = describe_text(files, end_tokens, defaults)
    held = describe_text(live.files, live.eos_token_ids, live.sampling_defaults)
    if update["chat template"] != held["chat template"]:
        return _template_difference(config, live.files)
    return differences(update, held)


def _template_difference(update: TokenizerConfig, live: TokenizerFiles) -> str:
    ours = _prompt_templates(live)
    theirs = update.chat_templates
    if not ours:
        return "a chat template, and the fleet's model has none"
    if theirs.keys() != ours.keys():
        return f"the chat templates {sorted(theirs)}, where the fleet has {sorted(ours)}"
    for name in ours:
        if theirs[name] != ours[name]:
            return f"another chat template: {_first_difference(theirs[name], ours[name])}"
    changes = [
        f"{name} is {token!r}, not {live.special_tokens.get(name)!r}"
        for name, token in update.special_tokens.items()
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


def _describe_templates(files: TokenizerFiles) -> str:
    templates = _prompt_templates(files)
    if not templates:
        return "none"
    # Trainers often set a `pad_token`, which matters only if a template names it.
    named_tokens = {
        name: token
        for name, token in files.special_tokens.items()
        if any(name in template for template in templates.values())
    }
    return _hash([templates, named_tokens])


def _gives_other_ids(path: Path, config: TokenizerConfig, live: TextSettings) -> bool:
    if not path.exists():
        return False
    # A trainer may copy tokenizer.json without the files that add tokens to it.
    accepted = (live.files.tokenizer_json, live.stored_json)
    try:
        update_json = add_tokens(path.read_text("utf-8"), config.token_lists, live.vocab_size)
        if update_json in accepted:
            return False
        update = describe_tokenizer(update_json, live.vocab_size)
        return all(update != describe_tokenizer(each, live.vocab_size) for each in accepted)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"can't read {path}: {error}") from error


# The fleet's, with and without the tokens of other files, and the one that its trainer saves.
@functools.lru_cache(maxsize=3)
def describe_tokenizer(tokenizer_json: str, vocab_size: int | None) -> str:
    """The same for two files that give a model the same ids. Raises whatever the library does."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    merges = orjson.loads(tokenizer.to_str())["model"].get("merges")
    vocabulary = tokenizer.get_vocab()
    if vocab_size:
        vocabulary = {piece: id for piece, id in vocabulary.items() if id < vocab_size}
    return _hash([vocabulary, merges, tokenizer.encode(_PROBE).ids])


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
