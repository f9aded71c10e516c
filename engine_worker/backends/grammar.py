"""Structured output: a request's grammar, compiled by llguidance into a mask for each step."""

import asyncio
import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from engine_worker.backends.grammar_trial import TRIAL_STACK_BYTES, check_survivable
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.messages import Refusal
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.protocol.sampling import GrammarSource

T = TypeVar("T")

# With unbounded whitespace, a weak model pads its answer until it runs out of tokens.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,12}"}}


class Matcher:
    """Follows a choice's output, so a continued or recomputed sequence needs no other state."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def allowed(self, output: list[int]) -> bytes:
        try:
            return _raising_value_error(self._next_mask, output)
        except ValueError as error:
            raise ValueError(f"the grammar can't go on: {_cause(str(error))}") from None

    def _next_mask(self, output: list[int]) -> bytes:
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error())
        return mask


class GrammarCompiler:
    def __init__(self, card: ModelCard, files: TokenizerFiles) -> None:
        self._card = card
        self._tokenizer_json = files.tokenizer_json
        # What barely fits a trial's stack must fit ours. Python can't size one pool's stacks alone.
        threading.stack_size(2 * TRIAL_STACK_BYTES)
        # Compiling is slow, so it runs neither on the event loop nor on the steps' thread.
        self._threads = ThreadPoolExecutor(2, "grammar")

    async def constrain(
        self, scheduler: Scheduler, sequences: list[Sequence], grammar: GrammarSource
    ) -> Refusal | None:
        """Give each sequence a matcher, or say why the grammar is unusable."""
        loop = asyncio.get_running_loop()
        try:
            matchers = await loop.run_in_executor(
                self._threads, _raising_value_error, self._matchers, sequences, grammar
            )
        except ValueError as error:
            return Refusal("invalid", f"the grammar is unusable: {_cause(str(error))}", "grammar")
        for sequence, matcher in zip(sequences, matchers, strict=False):
            scheduler.constrain(sequence, matcher)
        return None

    def _matchers(self, sequences: list[Sequence], grammar: GrammarSource) -> list[Matcher]:
        if all(sequence.state == "finished" for sequence in sequences):
            return []  # its caller left while it waited for a thread
        lark = self._as_lark(grammar)
        check_survivable(lark)
        matcher = LLMatcher(
            self._tokenizer,
            LLMatcher.grammar_from_lark(lark),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing satisfies
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return [Matcher(matcher.deep_copy()) for _ in sequences]

    def _as_lark(self, grammar: GrammarSource) -> str:
        start = f"start: {_as_rule(grammar)}"
        # Where a grammar forces a special token's text, llguidance tokenises that as the special
        # token, and then forbids it.
        spelled = grammar[1].replace("\\", "")
        if any(token in spelled for token in self._added_tokens):
            return '%llguidance {"no_forcing": true}\n' + start
        return start

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        ends = self._card.eos_token_ids or None
        return LLTokenizer(self._tokenizer_json, self._card.vocab_size, ends)

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        added = orjson.loads(self._tokenizer_json).get("added_tokens") or ()
        return [token["content"] for token in added]


def _raising_value_error(work: Callable[..., T], *arguments: Any) -> T:
    """A caller's grammar can make a library raise anything, and a Rust panic is no `Exception`."""
    try:
        return work(*arguments)
    except BaseException as error:
        raise ValueError(str(error) or type(error).__name__) from None


def _as_rule(grammar: GrammarSource) -> str:
    kind, text = grammar
    if kind == "regex":
        return f"/{regex_to_lark(text)}/"
    if kind == "choice":
        options = [orjson.dumps(option).decode() for option in orjson.loads(text)]
        return " | ".join(options).replace("\x7f", r"\u007f")  # Lark refuses a raw DEL
    schema = orjson.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return "%json " + orjson.dumps(schema | _JSON_OPTIONS).decode()


def _cause(error: str) -> str:
    """Without the Rust backtrace, which names the server's paths."""
    return re.split(r"(?i)stack backtrace|\n +0: ", error)[0].strip()[:500]
