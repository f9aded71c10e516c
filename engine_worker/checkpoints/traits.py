"""A model's traits: what decides an answer besides its tensors, in words that can be compared."""

import functools
from collections.abc import Iterable, Mapping

import orjson
import xxhash
from tokenizers import Tokenizer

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


def describe_templates(templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> str:
    if not templates:
        return "none"
    # Trainers often set a `pad_token`, which matters only if a template names it.
    named_tokens = {
        name: token
        for name, token in special_tokens.items()
        if any(name in template for template in templates.values())
    }
    return _hash([templates, named_tokens])


def describe_end_tokens(token_ids: Iterable[int]) -> str:
    return str(sorted(token_ids))


def describe_sampling_defaults(defaults: Mapping[str, float]) -> str:
    names = [name for name in sorted(defaults) if defaults[name] not in _NEUTRAL.get(name, [])]
    return str({name: float(defaults[name]) for name in names})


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


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Empty if the traits that both state are the same."""
    return "; ".join(
        _difference(name, ours[name], theirs[name])
        for name in ours
        if name in theirs and ours[name] != theirs[name]
    )


def _difference(name: str, ours: str, theirs: str) -> str:
    if name == "chat template" and "none" not in (ours, theirs):
        return f"another chat template, or other special tokens in it (hash {ours}, not {theirs})"
    return f"{name} {ours}, not {theirs}"


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
