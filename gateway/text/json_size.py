"""How many values a JSON text holds, judged before it is parsed.

`{},` is three bytes of text, and a thousand once it is a message's model. Numbers cost little, and
prompts come as millions of them, so only a body's size limits those.
"""

from collections.abc import Iterator

MOST_CONTAINERS = 250_000
MOST_STRINGS = 1_000_000

_CHUNK_BYTES = 1 << 20


def excess_of(*texts: bytes) -> str | None:
    """What they have too many of together, if anything."""
    if sum(map(len, texts)) <= MOST_CONTAINERS:
        return None
    plain = [text.replace(b"\\\\", b"").replace(b'\\"', b"") for text in texts]
    if sum(text.count(b'"') for text in plain) > 2 * MOST_STRINGS:
        return f"more strings and keys than the limit of {MOST_STRINGS}"
    markup = (piece for text in plain for piece in _outside_strings(text))
    if sum(piece.count(b"{") + piece.count(b"[") for piece in markup) > MOST_CONTAINERS:
        return f"more objects and arrays than the limit of {MOST_CONTAINERS}"
    return None


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """Of a text with no escaped quotes. It goes in chunks, since each piece is an object."""
    quotes = 0
    for start in range(0, len(text), _CHUNK_BYTES):
        pieces = text[start : start + _CHUNK_BYTES].split(b'"')
        yield b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
