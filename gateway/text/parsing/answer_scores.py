"""The scores of the tokens that wrote a choice's answer, without those of its thoughts and calls.

Positions count the characters of the choice's whole text.
"""

from collections import deque
from dataclasses import dataclass

from gateway.text.events import pack_score
from tidegate.protocol.sampling import Score


@dataclass(slots=True)
class _Token:
    id: int
    packed_score: bytes
    start: int
    end: int


class AnswerScores:
    def __init__(self) -> None:
        self._undecided: deque[_Token] = deque()
        self._length = 0
        self._next_start = 0  # of the answer's next piece
        self._answer_end: int | None = None
        self._tokens: list[int] = []
        self._packed_scores = bytearray()

    def add_token(self, token: int, score: Score) -> None:
        self._undecided.append(_Token(token, pack_score(score), self._length, self._length))

    def add_text(self, text: str) -> None:
        """Of the last token."""
        self._length += len(text)
        if self._undecided:
            self._undecided[-1].end = self._length

    def answer_resumes(self, characters_back: int) -> None:
        self._next_start = self._length - characters_back

    def add_answer(self, text: str) -> None:
        """A token with no text of its own, such as half of a character, goes with what follows."""
        if not text:
            return
        start = self._next_start
        self._answer_end = self._next_start = start + len(text)
        while self._undecided and self._undecided[0].start < self._answer_end:
            token = self._undecided.popleft()
            if token.end > start or token.start == start:
                self._keep(token)

    def end(self) -> None:
        """An end token that follows the answer is listed, as it is where nothing is parsed."""
        for token in self._undecided:
            if token.start == token.end == self._answer_end:
                self._keep(token)
        self._undecided.clear()

    def take(self) -> tuple[list[int], bytearray]:
        taken = self._tokens, self._packed_scores
        self._tokens = []
        self._packed_scores = bytearray()
        return taken

    def _keep(self, token: _Token) -> None:
        self._tokens.append(token.id)
        self._packed_scores += token.packed_score
