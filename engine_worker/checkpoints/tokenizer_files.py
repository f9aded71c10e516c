"""The files beside tokenizer.json, and giving it the tokens that only they name.

transformers decides what those files say. It never gets tokenizer.json, which is the reference for
ids: its classes rebuild the pipeline and change tokens' flags, and the digest covers the text.
"""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from tokenizers import AddedToken, Tokenizer

from engine_worker.checkpoints.json_files import ConfigError, read_json
from engine_worker.checkpoints.library import import_transformers

log = logging.getLogger("tidegate.worker")

_Entry = dict[str, Any]  # of tokenizer.json's "added_tokens"

# What a `tokenizer_class` takes for the start and the end of a text, unless a file says.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>"},
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>"},
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
# `added_tokens_decoder` took the place of these. The keys are transformers' names for them.
_OLDER_FILES = {
    "special_tokens_map_file": "special_tokens_map.json",
    "added_tokens_file": "added_tokens.json",
}


@dataclass(frozen=True, slots=True)
class TokenLists:
    """What the files beside tokenizer.json say of its tokens."""

    # In the order of their ids, from `added_tokens_decoder` or else from added_tokens.json.
    listed: tuple[tuple[int, AddedToken], ...]
    # Only `added_tokens_decoder` has a say on a token that tokenizer.json lists too.
    overrides_file: bool
    # The special tokens. Each is added only if no file lists it.
    mentioned: tuple[AddedToken, ...]
    named: frozenset[str]  # those of them that have a name, such as `eos_token`


@dataclass(frozen=True, slots=True)
class TokenizerConfig:
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]  # by the name that a template knows them under
    token_lists: TokenLists
    response_template: object


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    """Raises ConfigError."""
    try:
        return _read(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"can't read the tokenizer's files in {folder}: {error!r}") from error


def _read(folder: Path) -> TokenizerConfig:
    config = read_json(folder / "tokenizer_config.json", optional=True)
    older_files = {} if "added_tokens_decoder" in config else _OLDER_FILES
    # Reading each first gives an error that names the file.
    older = {key: read_json(folder / name, optional=True) for key, name in older_files.items()}
    paths = {key: folder / name for key, name in older_files.items() if older[key]}
    tokenizer = _without_vocabulary(folder, config, paths)

    tokenizer_class = (config.get("tokenizer_class") or "").removesuffix("Fast")
    # transformers forgets this section if the config has any other name of the model's own.
    entries = tokenizer._special_tokens_map | (config.get("model_specific_special_tokens") or {})
    for name, default in _CLASS_DEFAULTS.get(tokenizer_class, {}).items():
        if name not in tokenizer.init_kwargs:
            entries[name] = default
    named = {name: _special_token(entry) for name, entry in entries.items() if entry is not None}
    special_tokens = {name: token.content for name, token in named.items()}
    unnamed = tokenizer._extra_special_tokens
    extras = (config | older.get("special_tokens_map_file", {})).get("extra_special_tokens")
    if extras and isinstance(extras, dict):
        unnamed = []  # transformers would add `additional_special_tokens`, but digests lack them
    token_lists = TokenLists(
        listed=tuple(sorted(tokenizer.init_kwargs["added_tokens_decoder"].items())),
        overrides_file="added_tokens_decoder" in config,
        mentioned=(*named.values(), *map(_special_token, unnamed)),
        named=frozenset(special_tokens.values()),
    )
    templates = _template_files(folder) or _templates_in(config)
    if not templates:  # a multimodal model may have only its processor's
        templates = _templates_in(read_json(folder / "chat_template.json", optional=True))
    return TokenizerConfig(templates, special_tokens, token_lists, config.get("response_template"))


def _without_vocabulary(folder: Path, config: dict[str, Any], paths: dict[str, Path]) -> Any:
    """A tokenizer of transformers' that knows only the added and special tokens.

    `from_pretrained` would parse all of tokenizer.json at each update, and holds the GIL meanwhile.
    """
    # An empty list would hide the one in special_tokens_map.json.
    stated = {name: config[name] for name in _TOKEN_LISTS if config.get(name)}
    for name, value in config.items():
        if name.endswith("_token"):
            stated[name] = _special_token(value) if isinstance(value, dict) else value

    class WithoutVocabulary(import_transformers().PreTrainedTokenizerBase):  # type: ignore[misc]
        added_tokens_decoder = None  # the base class leaves it abstract

    return WithoutVocabulary._from_pretrained(paths, folder, stated)


def _special_token(entry: str | dict[str, Any] | AddedToken) -> AddedToken:
    """It is special unless the entry says otherwise."""
    if isinstance(entry, str):
        return AddedToken(entry, special=True, normalized=False)
    if isinstance(entry, dict):
        flags = {"special": True} | {name: entry[name] for name in _FLAGS if name in entry}
        return AddedToken(entry["content"], **flags)
    return entry


def _template_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    others = folder / "additional_chat_templates"
    if others.is_dir():
        # `glob` would take a folder that it may not list for an empty one.
        paths |= {path.stem: path for path in others.iterdir() if path.suffix == ".jinja"}
    return {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}


def _templates_in(config: dict[str, Any]) -> dict[str, str]:
    stated = config.get("chat_template") or {}
    if isinstance(stated, str):
        return {"default": stated}
    if isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in stated}
    if not all(isinstance(template, str) for template in stated.values()):
        raise ConfigError("the tokenizer's chat_template is not a string")
    return dict(stated)


@functools.lru_cache(maxsize=2)  # the fleet's, and the one that its trainer saves at every step
def add_tokens(tokenizer_json: str, lists: TokenLists, vocab_size: int | None) -> str:
    """Raises whatever the library does.

    The model's digest covers the result, so it is the very same text unless a token matters.
    """
    tokenizer = Tokenizer.from_str(tokenizer_json)
    before = _entries(tokenizer)
    tokenizer.add_tokens(_tokens_to_add(lists, before))

    entries = dict(before)
    for id, entry in _entries(tokenizer).items():
        # The library goes on hiding a token that was special, whatever its flag now says.
        entry["special"] |= id in before and before[id]["special"]
        if entry == before.get(id):
            continue
        if vocab_size and id >= vocab_size and id not in before:
            fields = {"token": entry["content"], "vocab_size": vocab_size}
            log.warning("ignoring a token beyond the model's vocabulary", extra={"fields": fields})
        elif _matters(entry, before.get(id), tokenizer, lists.named):
            entries[id] = entry
    if entries == before:
        return tokenizer_json
    # The library's own text could differ between its releases, and the digest with it.
    document = orjson.loads(tokenizer_json)
    document["added_tokens"] = [entries[id] for id in sorted(entries)]
    return orjson.dumps(document).decode()


def _tokens_to_add(lists: TokenLists, in_file: dict[int, _Entry]) -> list[AddedToken]:
    """As in transformers, the listed ids give only an order, and a token takes the next free id."""
    tokens = [token for id, token in lists.listed if lists.overrides_file or id not in in_file]
    known = {entry["content"] for entry in in_file.values()} | {token.content for token in tokens}
    return tokens + [token for token in lists.mentioned if token.content not in known]


def _entries(tokenizer: Tokenizer) -> dict[int, _Entry]:
    return {
        id: {
            "id": id,
            "content": token.content,
            "single_word": token.single_word,
            "lstrip": token.lstrip,
            "rstrip": token.rstrip,
            "normalized": token.normalized,
            "special": token.special,
        }
        for id, token in tokenizer.get_added_tokens_decoder().items()
    }


def _matters(
    entry: _Entry, earlier: _Entry | None, tokenizer: Tokenizer, named: frozenset[str]
) -> bool:
    """Gateways take a named token for special anyway, provided that it has an id."""
    is_named = entry["content"] in named
    if earlier is None:
        if not is_named or tokenizer.model.token_to_id(entry["content"]) is None:
            return True
        earlier = dict.fromkeys(entry, False)
    flags = ["single_word", "lstrip", "rstrip"]
    if not is_named:
        flags.append("special")
    if tokenizer.normalizer:
        flags.append("normalized")
    return any(entry[flag] != earlier[flag] for flag in flags)
