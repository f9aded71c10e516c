"""Texts to embed or score, for a model whose files send them through its chat template.

As in sentence-transformers, a text is a user's message, a pair has the roles "query" and
"document", and the model's prompt is a system message.
"""

from itertools import takewhile
from typing import Any

from gateway.text.codec import Codec
from gateway.text.errors import TextError

# They have no token in common.
_SAMPLE = "a"
_OTHER_SAMPLE = "7 8"


class InputTemplate:
    """For inputs of these roles. Raises TextError."""

    def __init__(
        self, codec: Codec, roles: list[str], prompt: str, variables: dict[str, Any], limit: int
    ) -> None:
        self._codec = codec
        self._prompt = {"system": prompt} if prompt else {}
        self._variables = variables
        self._limit = limit
        # Some read only lists of parts. One that drops a text would give a score without it.
        self._needs_parts = False
        self._needs_parts = bool(self._roles_left_out(roles))
        if self._needs_parts and (left_out := self._roles_left_out(roles)):
            raise TextError(f"The model's chat template leaves out the role {left_out[0]!r}.")
        one = self.encode(dict.fromkeys(roles, _SAMPLE))
        other = self.encode(dict.fromkeys(roles, _OTHER_SAMPLE))
        backwards = zip(reversed(one), reversed(other), strict=False)
        in_common = [id for id, _ in takewhile(lambda ids: ids[0] == ids[1], backwards)]
        self.ending = in_common[::-1]  # the last ids of every input

    def encode(self, texts: dict[str, str]) -> list[int]:
        """`texts` are by role."""
        turns = []
        for role, text in (self._prompt | texts).items():
            content = [{"type": "text", "text": text}] if self._needs_parts else text
            turns.append({"role": role, "content": content})
        return self._codec.encode_turns(turns, self._variables, self._limit)

    def _roles_left_out(self, roles: list[str]) -> list[str]:
        samples = dict.fromkeys(roles, _SAMPLE)
        usual = self.encode(samples)
        return [role for role in roles if self.encode(samples | {role: _OTHER_SAMPLE}) == usual]
