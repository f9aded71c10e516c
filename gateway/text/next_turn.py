"""The tokens that follow a model's own reply, when a conversation goes on from it.

A template renders a past reply otherwise than the model wrote it: it drops the thought, and spells
the calls in its own way. So the conversation is rendered with a stand-in for the reply, and only
what follows the stand-in is tokenised. That begins with the end of the reply's turn, most of which
the model has written already. To tell how much, the stand-in is also rendered as a last turn.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from gateway.text.codec import Codec
from gateway.text.template_samples import QUESTION, Message, tool_call

# The text of a stand-in, or the argument of each of its calls. No filter changes digits.
REPLY_MARK = f"{secrets.randbelow(10**15) + 10**15}"
_ANSWER: Message = {"role": "assistant", "content": REPLY_MARK}
_ARGUMENTS = f'{{"text": "{REPLY_MARK}"}}'
_CALL: Message = {"role": "assistant", "tool_calls": [tool_call("a1b2c3d4e", "a", _ARGUMENTS)]}


class EncodeAfterMark(Protocol):
    def __call__(self, turns: list[Message], *, is_whole: bool) -> list[int]:
        """The ids after the first `REPLY_MARK`. Unless `is_whole`, the turns are only a sample."""


@dataclass(frozen=True, slots=True)
class TurnJoiner:
    """Its methods raise TextError."""

    codec: Codec
    end_tokens: Collection[int]  # the model's
    encode: EncodeAfterMark

    def tokens_after(
        self, before: list[Message], calls: list[Message], after: list[Message], last_token: int
    ) -> list[int] | None:
        """`calls` and `last_token` are the reply's. None where there is no sure way to go on."""
        stand_in = _stand_in(calls)
        rest = self.encode([*before, stand_in, *after], is_whole=True)
        if not self._shows_instructions(rest, after):
            return None
        if last_token not in self.end_tokens:  # it was cut short, so the template ends its turn
            if calls:
                return None
            return rest[1:] if rest[:1] == [last_token] and self._is_tag(last_token) else rest

        closing = self._closing(stand_in)
        end = self._place_of_end(closing)
        if len(rest) <= end or rest[:end] != closing[:end]:
            return None
        if REPLY_MARK in self._text(closing[end:]):  # the template has a turn for each call
            return None
        if last_token == rest[end] or self._may_replace(last_token, rest[end], closing[end:]):
            return rest[end + 1 :]
        return None

    def _closing(self, stand_in: Message) -> list[int]:
        return self.encode([QUESTION, stand_in], is_whole=False)

    def _place_of_end(self, closing: list[int]) -> int:
        """GLM has no token for it, and stops at the one that opens the next turn."""
        ends = self.end_tokens
        if not any(token in ends for token in closing):  # a base model lacks its template's
            ends = [token for token in self._closing(_ANSWER) if self._is_tag(token)][-1:]
        return next((place for place, token in enumerate(closing) if token in ends), len(closing))

    def _end_of(self, stand_in: Message) -> list[int]:
        closing = self._closing(stand_in)
        return closing[self._place_of_end(closing) :][:1]

    def _may_replace(self, sampled: int, usual: int, end_of_last_turn: list[int]) -> bool:
        """Whether both only end a turn. Some end tokens also say what comes next."""
        if end_of_last_turn[:1] == [sampled]:  # gpt-oss ends a past answer with another token
            thoughts = self.codec.formats.thoughts
            framing = thoughts.framing if thoughts else None
            return framing is not None and self._text([usual]) in framing.ends
        is_plain_end = end_of_last_turn[:1] == [usual] == self._end_of(_ANSWER)
        return is_plain_end and [sampled] != self._end_of(_CALL)

    def _shows_instructions(self, rest: list[int], after: list[Message]) -> bool:
        """Some templates move every system message to the top, which has been written already."""
        texts = [turn["content"] for turn in after if turn["role"] in ("system", "developer")]
        shown = self._text(rest) if texts else ""
        return all(text.strip() in shown for text in texts)

    def _is_tag(self, token: int) -> bool:
        return token in self.codec.control_tokens.values()

    def _text(self, tokens: list[int]) -> str:
        return self.codec.decode(tokens, skip_special_tokens=False)


def _stand_in(calls: list[Message]) -> Message:
    """A template may need a call's id and name to render its result."""
    marked = [tool_call(call["id"], call["function"]["name"], _ARGUMENTS) for call in calls]
    return {"role": "assistant", "tool_calls": marked} if calls else _ANSWER
