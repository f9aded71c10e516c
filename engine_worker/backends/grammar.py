"""Structured output: a request's grammar, compiled by llguidance into a mask for each step."""

import functools
import re

import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

# Unbounded whitespace lets a weak model pad its answer until it runs out of tokens.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,12}"


class GrammarError(Exception):
    """The caller's grammar is invalid or too complex."""


class Matcher:
    """Follows a choice's output by itself, so a continued or recomputed sequence needs no other state."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def allowed(self, output: list[int]) -> bytes:
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(f"the grammar can't go on: {_cause(self._matcher.get_error())}")
        return mask


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_json, self._vocab_size, self._eos = (
            tokenizer_json,
            vocab_size,
            eos_token_ids,
        )

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._tokenizer_json, self._vocab_size, self._eos or None)

    @functools.cached_property
    def _special_tokens(self) -> list[str]:
        added = orjson.loads(self._tokenizer_json).get("added_tokens") or ()
        return [token["content"] for token in added]

    def _lark(self, kind: str, text: str) -> str:
        if kind == "json":
            schema = orjson.loads(text)
            if not isinstance(schema, dict):
                raise ValueError("a schema must be a JSON object")
            rule = (
                "%json "
                + orjson.dumps(
                    schema | {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}}
                ).decode()
            )
        elif kind == "regex":
            rule = f"/{regex_to_lark(text)}/"
        else:
            rule = " | ".join(
                orjson.dumps(option).decode() for option in orjson.loads(text)
            ).replace("\x7f", r"\u007f")
        # llguidance tokenises forced text with special tokens on, and then forbids the result.
        spelled = text.replace("\\", "")
        clashes = any(token in spelled for token in self._special_tokens)
        return '%llguidance {"no_forcing": true}\n' * clashes + f"start: {rule}"

    def compile(self, kind: str, text: str, copies: int) -> list[Matcher]:
        """Slow, so never called on the event loop or the steps' thread."""
        try:
            grammar = LLMatcher.grammar_from_lark(self._lark(kind, text))
            matcher = LLMatcher(
                self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
            )
        except ValueError as error:
            raise GrammarError(_cause(str(error))) from error
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing satisfies
        if matcher.is_error():
            raise GrammarError(_cause(matcher.get_error()))
        return [Matcher(matcher.deep_copy()) for _ in range(copies)]


def _cause(error: str) -> str:
    """Without the Rust backtrace, which names the server's paths."""
    return re.split(r"(?i)stack backtrace|\n +0: ", error)[0].strip()[:500]
