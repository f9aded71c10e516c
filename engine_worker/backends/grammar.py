"""Structured output: a request's grammar, compiled by llguidance into a mask for each step."""

import asyncio
import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from engine_worker.backends.grammar_trial import TRIAL_STACK_BYTES, check_survivable, needs_trial
from engine_worker.backends.lenient_schemas import without_unenforceable
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.lark import NO_FORCING, as_expression, is_control_token
from tidegate.protocol.messages import Refusal
from tidegate.protocol.model import ModelCard, TokenizerFiles
from tidegate.protocol.sampling import NEEDS_STOP_TOKEN, GrammarSource
from tidegate.protocol.token_bytes import bytes_by_decoding

T = TypeVar("T")

_LONGEST_WITH_FORCING = 8 << 10
_REPEAT = re.compile(r'\{\d|"minItems":\s*(?![01]\D)')


class _Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    added_tokens: list[str]


class _Compiled(NamedTuple):
    """What the choices of a request share."""

    source: GrammarSource
    start: LLMatcher  # before any output
    stop_mask: npt.NDArray[np.uint8]  # laid out as the matcher's masks


class Matcher:
    """Follows a choice's output, so a continued or recomputed sequence needs no other state.

    llguidance's matcher grows with its grammar, so a choice has a copy only while it runs.
    """

    def __init__(self, compiled: _Compiled, *, is_shared: bool) -> None:
        self._compiled = compiled
        self._is_shared = is_shared
        self._matcher = None if is_shared else compiled.start
        self._consumed = 0

    @property
    def source(self) -> GrammarSource:
        return self._compiled.source

    def allowed(self, output: list[int]) -> bytes:
        try:
            return _raising_value_error(self._next_mask, output)
        except ValueError as error:
            raise ValueError(f"the grammar can't go on: {_cause(str(error))}") from None

    def release(self) -> None:
        if self._is_shared:
            self._matcher = None
            self._consumed = 0

    def _next_mask(self, output: list[int]) -> bytes:
        if self._matcher is None:
            self._matcher = self._compiled.start.deep_copy()
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        return _mask_of(self._matcher, self._compiled.stop_mask)


def _mask_of(matcher: LLMatcher, stop_mask: npt.NDArray[np.uint8]) -> bytes:
    """A stop token is allowed only where the output may end, even if it is ordinary text."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(stop_mask)]
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    mask = mask | stop_mask if matcher.is_accepting() else mask & ~stop_mask
    if not mask.any():
        raise ValueError(NEEDS_STOP_TOKEN)
    return mask.tobytes()


class GrammarCompiler:
    def __init__(self, card: ModelCard, files: TokenizerFiles) -> None:
        self._card = card
        self._tokenizer_json = files.tokenizer_json
        # What barely fits a trial's stack must fit ours. Python can't size one pool's stacks alone.
        threading.stack_size(2 * TRIAL_STACK_BYTES)
        # Compiling is slow, so it runs neither on the event loop nor on the steps' thread.
        self._threads = ThreadPoolExecutor(2, "grammar")
        # One of these may take many seconds, and mustn't keep small ones waiting.
        self._threads_for_large = ThreadPoolExecutor(2, "large-grammar")

    async def constrain(
        self, queue: SequenceQueue, sequences: list[Sequence], grammar: GrammarSource
    ) -> Refusal | None:
        """Give each sequence a matcher, or say why the grammar is unusable."""
        _, text = grammar
        threads = self._threads_for_large if needs_trial(text) else self._threads
        try:
            compiled = await asyncio.get_running_loop().run_in_executor(
                threads, _raising_value_error, self._compile, sequences, grammar
            )
        except ValueError as error:
            return Refusal("invalid", f"the grammar is unusable: {_cause(str(error))}", "grammar")
        if compiled:
            for sequence in sequences:
                queue.constrain(sequence, Matcher(compiled, is_shared=len(sequences) > 1))
        return None

    def _compile(self, sequences: list[Sequence], grammar: GrammarSource) -> _Compiled | None:
        """None if its caller has left."""

        def is_wanted() -> bool:
            return any(sequence.state != "finished" for sequence in sequences)

        if not is_wanted():
            return None
        stop_tokens = sequences[0].sampling.stop_token_ids
        matcher = self._matcher_of(self._as_lark(grammar, stop_tokens), is_wanted)
        if matcher and matcher.is_error():
            relaxed = without_unenforceable(
                grammar, lambda each: self._can_enforce(each, is_wanted)
            )
            if relaxed != grammar:
                grammar = relaxed
                matcher = self._matcher_of(self._as_lark(grammar, stop_tokens), is_wanted)
        if not matcher:
            return None
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        is_stop = np.isin(np.arange(self._card.vocab_size), stop_tokens)
        stop_mask = np.packbits(is_stop, bitorder="little")
        _mask_of(matcher, stop_mask)  # finds a grammar that no output can begin
        return _Compiled(grammar, matcher, stop_mask)

    def _matcher_of(self, lark: str, is_wanted: Callable[[], bool]) -> LLMatcher | None:
        check_survivable(lark, is_wanted)
        if not is_wanted():
            return None
        return LLMatcher(
            self._vocabulary.tokenizer,
            LLMatcher.grammar_from_lark(lark),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )

    def _can_enforce(self, lark: str, is_wanted: Callable[[], bool]) -> bool:
        """A demand that nothing satisfies is the caller's mistake, and stays an error."""
        matcher = self._matcher_of(lark, is_wanted)
        return not matcher or not matcher.is_error() or "Unsatisfiable" in matcher.get_error()

    def _as_lark(self, grammar: GrammarSource, stop_tokens: list[int]) -> str:
        """With forcing, text that the grammar dictates is spelled as the tokenizer spells it."""
        kind, text = grammar
        if kind == "grammar":
            return NO_FORCING + text.removeprefix(NO_FORCING)
        start = f"start: {as_expression(grammar)}"
        spelled = text.replace("\\", "")
        spells_added_token = any(token in spelled for token in self._vocabulary.added_tokens)
        # A forced token is the only one allowed, and it might be one of the caller's stop tokens.
        may_force_stop = not set(stop_tokens).issubset(self._card.eos_token_ids)
        # llguidance tokenises all of the dictated text again for each mask.
        may_dictate_much = len(text) > _LONGEST_WITH_FORCING or _REPEAT.search(text)
        if spells_added_token or may_force_stop or may_dictate_much:
            return NO_FORCING + start
        return start

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary:
        document = orjson.loads(self._tokenizer_json)
        added_tokens = [token["content"] for token in document.get("added_tokens") or ()]
        return _Vocabulary(grammar_tokenizer(document, self._card), added_tokens)


def grammar_tokenizer(document: dict[str, Any], card: ModelCard) -> LLTokenizer:
    """From tokenizer.json, less the tokens that the model has no logit for."""
    added = [token for token in document.get("added_tokens") or () if token["id"] < card.vocab_size]
    tokenizer_json = orjson.dumps(document | {"added_tokens": added}).decode()
    ends = [token for token in card.eos_token_ids if token < card.vocab_size]
    decoder = document.get("decoder")
    steps = {step["type"] for step in decoder.get("decoders", [decoder])} if decoder else set()
    # It refuses most other decoders, and takes no notice of a Metaspace beside a ByteFallback.
    knows_decoder = "ByteLevel" in steps or steps >= {"Replace", "ByteFallback"}
    if knows_decoder and len(document["model"]["vocab"]) <= card.vocab_size:
        return LLTokenizer(tokenizer_json, card.vocab_size, ends or None)
    spelled_out = _SpelledOut(tokenizer_json, card.vocab_size, ends)
    return LLTokenizer(TokenizerWrapper(spelled_out), eos_token=ends or None)


class _SpelledOut:
    """Each token's bytes, under the names that TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokenizer_json: str, vocab_size: int, ends: list[int]) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self.eos_token_id = ends[0] if ends else None
        self.tokens = [self._bytes(token) for token in range(vocab_size)]
        self.special_token_ids = [
            id
            for id, token in self._tokenizer.get_added_tokens_decoder().items()
            if is_control_token(token.content, special=token.special)
        ]
        self._ids = {data: id for id, data in enumerate(self.tokens)}

    def __call__(self, text: bytes) -> list[int]:
        """llguidance forces no tokens with such a tokenizer, so any spelling will do."""
        return [self._ids[bytes([byte])] for byte in text if bytes([byte]) in self._ids]

    def _bytes(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        return bytes_by_decoding(token, piece, self._decode) if piece else b""

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _raising_value_error(work: Callable[..., T], *arguments: Any) -> T:
    """A caller's grammar can make a library raise anything, and a Rust panic is no `Exception`."""
    try:
        return work(*arguments)
    except BaseException as error:
        raise ValueError(str(error) or type(error).__name__) from None


def _cause(error: str) -> str:
    """Without the Rust backtrace, which names the server's paths."""
    return re.split(r"(?i)stack backtrace|\n +0: ", error)[0].strip()[:500]
