"""The prompts of a large call, left as text until each is about to run.

Parsing millions of tokens takes seconds, during which no other thread runs. Finding where each
prompt ends takes a fraction of that, and a prompt is smaller as text than as Python's integers.
"""

from typing import Annotated

import numpy as np
import orjson
from pydantic import Field, StrictInt, TypeAdapter

# This can't be within a JSON string, in which every quote follows a backslash.
_OPENING = b',"prompts":[['
_TOKENS: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[StrictInt], Field(min_length=1)])


class UnreadPrompt:
    def __init__(self, text: bytes) -> None:
        self._text = text
        commas = np.count_nonzero(np.frombuffer(text, np.uint8) == ord(","))
        self._length = int(commas) + 1
        self._tokens: list[int] = []
        self.vocab_size = 0  # set by whoever admits it

    def __len__(self) -> int:
        return self._length

    def read(self) -> list[int]:
        """The same list each time. Raises ValueError unless all are tokens of the vocabulary."""
        if not self._tokens:
            tokens = _TOKENS.validate_python(orjson.loads(self._text))
            if min(tokens) < 0 or max(tokens) >= self.vocab_size:
                raise ValueError(f"a token is outside the vocabulary of {self.vocab_size}")
            self._tokens = tokens
            self._text = b""
        return self._tokens


def set_prompts_aside(body: bytes) -> tuple[bytes, list[list[UnreadPrompt]]]:
    """The call with a number in place of each submit's prompts, and the prompts by that number.

    Raises ValueError if a list of prompts has no end.
    """
    pieces = []
    set_aside: list[list[UnreadPrompt]] = []
    position = 0
    while (found := body.find(_OPENING, position)) >= 0:
        pieces += [body[position:found], b',"prompts":%d' % len(set_aside)]
        prompts, position = _cut_out(body, found + len(_OPENING) - 1)
        set_aside.append(prompts)
    pieces.append(body[position:])
    return b"".join(pieces), set_aside


def _cut_out(body: bytes, start: int) -> tuple[list[UnreadPrompt], int]:
    """The prompts from the one at `start` on, and the position after their list."""
    prompts = []
    while True:
        end = body.index(b"]", start) + 1
        prompts.append(UnreadPrompt(body[start:end]))
        start = end + 1
        if body[end:start] != b",":
            return prompts, start
