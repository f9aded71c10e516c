"""Structured output: a request's grammar, compiled by llguidance into a mask for each step."""

import functools

import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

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
            raise ValueError(f"the grammar can't go on: {self._matcher.get_error()[:500]}")
        return mask


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_json, self._vocab_size, self._eos = tokenizer_json, vocab_size, eos_token_ids

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._tokenizer_json, self._vocab_size, self._eos or None)

    def compile(self, kind: str, text: str, copies: int) -> list[Matcher]:
        """Slow, so never called on the event loop or the steps' thread."""
        try:
            if kind == "json":
                grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": _JSON_WHITESPACE})
            elif kind == "regex":
                grammar = LLMatcher.grammar_from_regex(text)
            else:
                options = (orjson.dumps(option).decode() for option in orjson.loads(text))
                grammar = LLMatcher.grammar_from_lark("start: " + " | ".join(options))
            matcher = LLMatcher(
                self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
            )
        except ValueError as error:
            raise GrammarError(str(error)[:500]) from error
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing satisfies
        if matcher.is_error():
            raise GrammarError(matcher.get_error()[:500])
        return [Matcher(matcher.deep_copy()) for _ in range(copies)]
