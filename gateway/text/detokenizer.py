"""From token ids to text, all at once or one token at a time."""

import codecs
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tokenizers import Tokenizer

from tidegate.protocol.token_bytes import BYTE_PIECE, bytes_by_decoding

_REPLACEMENT = "\ufffd"
# A character has four bytes at most, and each may be a token of its own.
_TOKENS_PER_CHARACTER = 4
# How much of a prompt's end is read as context.
_CONTEXT_TOKENS = 8
# The most tokens that are held back for a character that may yet be completed.
_MOST_WAITING_TOKENS = 32
_NO_TEXTS: dict[int, str] = {}
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class Detokenizer(Protocol):
    def push(self, token: int) -> str:
        """The text that this token completes."""

    def flush(self) -> str:
        """What is left at the end of the output, less an incomplete character."""

    @property
    def within_character(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class _Spelling:
    """A decoder for which a text's bytes are simply its tokens' bytes in a row."""

    piece_bytes: Callable[[str], bytes]
    # SentencePiece puts a space before a text when it encodes, and takes it off when it decodes.
    strips_first_space: bool


def _byte_level() -> _Spelling:
    # Printable bytes stand for themselves. The others take the code points from 256 up, in order.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = {chr(byte): byte for byte in printable}
    others = sorted(set(range(256)).difference(printable))
    for rank, byte in enumerate(others):
        alphabet[chr(256 + rank)] = byte

    def piece_bytes(piece: str) -> bytes:
        try:
            return bytes([alphabet[char] for char in piece])
        except KeyError:  # an added token, which is stored as plain text
            return piece.encode()

    return _Spelling(piece_bytes, strips_first_space=False)


def _sentencepiece(space: str, *, strips_first_space: bool) -> _Spelling:
    def piece_bytes(piece: str) -> bytes:
        byte = BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(space, " ").encode()

    return _Spelling(piece_bytes, strips_first_space)


def _spelling(decoder: dict[str, Any]) -> _Spelling | None:
    """The spelling of a decoder from tokenizer.json, or None if it isn't one that we know."""
    match decoder.get("decoders", [decoder]):
        case [{"type": "ByteLevel"}]:
            return _byte_level()
        case [
            {"type": "Replace", "pattern": {"String": str(space)}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *rest,
        ] if rest in ([], [_STRIP_FIRST_SPACE]):
            return _sentencepiece(space, strips_first_space=bool(rest))
    return None


class Vocabulary:
    """What each token spells."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spelling: _Spelling | None = None
        if tokenizer.decoder is not None:
            self._spelling = _spelling(json.loads(tokenizer.decoder.__getstate__()))
        # By the set of hidden tokens, the texts of the tokens that are whole characters. Filled on
        # first use, which keeps start-up short; threads that race here store the same value.
        self._tables: dict[frozenset[int], dict[int, str]] = {}

    @functools.cached_property
    def digest(self) -> int:
        """Of every token's piece, however the tokenizer's file was written."""
        ids = range(self._tokenizer.get_vocab_size())
        return hash(tuple(map(self.token_piece, ids)))

    def token_piece(self, token: int) -> str:
        """The vocabulary's own spelling, such as `Ġthe`."""
        # The library raises on an id that doesn't fit 32 bits.
        if not 0 <= token < 2**32:
            return ""
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """Empty for an id that the tokenizer lacks, since a model's vocabulary can be padded."""
        if self._spelling is not None:
            return self._spelling.piece_bytes(self.token_piece(token))
        return bytes_by_decoding(
            token, self.token_piece(token), lambda ids: self.decode(ids, frozenset())
        )

    def decode(self, ids: list[int], hidden: frozenset[int]) -> str:
        shown = [token for token in ids if token not in hidden]
        if self._spelling is None:
            known = [token for token in shown if self.token_piece(token)]
            return self._tokenizer.decode(known, skip_special_tokens=False)
        spelled = {token: self.token_bytes(token) for token in set(shown)}
        text = b"".join([spelled[token] for token in shown]).decode(errors="replace")
        return text.removeprefix(" ") if self._spelling.strips_first_space else text

    def detokenizer(self, prompt: list[int], hidden: frozenset[int]) -> Detokenizer:
        context = prompt[-_CONTEXT_TOKENS:]
        if self._spelling is None:
            return _WindowDetokenizer(self, hidden, context)
        table = self._tables.setdefault(hidden, {})
        # Only a text's first space is stripped, and a longer prompt's lies before the context.
        strip_space = self._spelling.strips_first_space and context == prompt
        detokenizer = _TableDetokenizer(self, hidden, table, strip_space)
        for token in context:
            detokenizer.push(token)
        return detokenizer


class _TableDetokenizer:
    """One dictionary look-up per token, except at the start of a text and within a character."""

    __slots__ = ("_hidden", "_partial", "_strip_space", "_table", "_texts", "_vocabulary")

    def __init__(
        self, vocabulary: Vocabulary, hidden: frozenset[int], table: dict[int, str], strips: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._table = table
        self._strip_space = strips
        self._partial = b""
        # The table's text is wrong at the start of a text and within a character. At those times
        # this is an empty dictionary, so that `push` has a single test to make.
        self._texts = _NO_TEXTS if strips else table

    def push(self, token: int) -> str:
        text = self._texts.get(token)
        return self._push_bytes(token) if text is None else text

    def flush(self) -> str:
        # An incomplete character decodes to one U+FFFD, and is dropped. Python also holds back the
        # first two bytes of a surrogate, which no third could make valid. Those decode to two
        # U+FFFD, and are shown like any other invalid bytes.
        text = self._partial.decode(errors="replace")
        self._partial = b""
        return "" if text == _REPLACEMENT else text

    @property
    def within_character(self) -> bool:
        return bool(self._partial)

    def _push_bytes(self, token: int) -> str:
        data = self._partial
        if token not in self._hidden:
            data += self._vocabulary.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        if data and not self._partial and used == len(data):
            self._table[token] = text
        self._partial = data[used:]
        if self._strip_space and text:
            text = text.removeprefix(" ")
            self._strip_space = False
        self._texts = _NO_TEXTS if self._partial or self._strip_space else self._table
        return text


class _WindowDetokenizer:
    """For any other decoder: what new tokens add to the decoding of the ones just before them."""

    __slots__ = ("_hidden", "_shown", "_vocabulary", "_waiting")

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], context: list[int]) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._shown: list[int] = []
        self._waiting: list[int] = []
        # A window that starts within a character can spoil the decoding of the whole ones after it.
        while self._starts_within_character(context):
            context = context[1:]
        for token in context:
            self.push(token)

    def push(self, token: int) -> str:
        if token in self._hidden or not self._vocabulary.token_piece(token):
            return ""
        self._waiting.append(token)
        text = self._added_text()
        # A final U+FFFD may be a character that later tokens complete, so it waits. Without the
        # bound, a long run of invalid bytes would be decoded again at every token.
        if text.endswith(_REPLACEMENT) and len(self._waiting) < _MOST_WAITING_TOKENS:
            return ""
        self._shown = self._waiting
        self._waiting = []
        return text

    def flush(self) -> str:
        text = self._added_text().rstrip(_REPLACEMENT)
        self._waiting = []
        return text

    @property
    def within_character(self) -> bool:
        return bool(self._waiting)

    def _added_text(self) -> str:
        before = self._vocabulary.decode(self._shown, self._hidden)
        after = self._vocabulary.decode(self._shown + self._waiting, self._hidden)
        return after[len(before) :]

    def _starts_within_character(self, tokens: list[int]) -> bool:
        if len(tokens) < _TOKENS_PER_CHARACTER:
            return False
        for end in range(1, _TOKENS_PER_CHARACTER + 1):
            if _REPLACEMENT not in self._vocabulary.decode(tokens[:end], self._hidden):
                return False
        return True
