"""Giving tokenizer.json the tokens that only the files beside it name."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

import orjson
from tokenizers import AddedToken, Tokenizer

log = logging.getLogger("tidegate.worker")

_Entry = dict[str, Any]  # of tokenizer.json's "added_tokens"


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
