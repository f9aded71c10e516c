"""A model's tokenizer, as llguidance needs it."""

from typing import Any

import orjson
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from tidegate.protocol.lark import is_control_token
from tidegate.protocol.model import ModelCard
from tidegate.protocol.token_bytes import bytes_by_decoding


def grammar_tokenizer(parts: dict[str, Any], card: ModelCard) -> LLTokenizer:
    """`parts` is tokenizer.json. Tokens that the model has no logit for are left out."""
    added = [token for token in parts.get("added_tokens") or () if token["id"] < card.vocab_size]
    tokenizer_json = orjson.dumps(parts | {"added_tokens": added}).decode()
    ends = [token for token in card.eos_token_ids if token < card.vocab_size]
    decoder = parts.get("decoder")
    steps = {step["type"] for step in decoder.get("decoders", [decoder])} if decoder else set()
    # It refuses most other decoders, and takes no notice of a Metaspace beside a ByteFallback.
    knows_decoder = "ByteLevel" in steps or steps >= {"Replace", "ByteFallback"}
    if knows_decoder and len(parts["model"]["vocab"]) <= card.vocab_size:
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
