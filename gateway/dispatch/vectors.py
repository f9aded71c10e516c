"""A request's embeddings or scores, which one set of weights must have computed, all of them.

An update may come between two of its inputs. Those from before it are then computed again. A
trainer could outrun that for ever, so the second time the whole request goes to one worker, which
finishes it before it takes up other weights.
"""

from collections.abc import Callable

from gateway.text.choice import Choice
from tidegate.protocol.messages import Step
from tidegate.protocol.pooling import Pooling, decode_vector
from tidegate.runtime.errors import ApiError

# How often a request is computed again in the usual way, which holds up no update.
_PLAIN_ROUNDS = 1


class Vectors:
    def __init__(self, pooling: Pooling, compute: Callable[[list[Choice]], None]) -> None:
        self.compute: Callable[[list[Choice]], None] | None = compute  # until the request's end
        self.recomputed = 0  # inputs
        self._rounds = 0  # in which some were
        self._dimensions = pooling.dimensions
        self._generation = 0  # the newest that has given an output
        self._version = ""  # its newest label

    @property
    def holds_updates(self) -> bool:
        return self._rounds > _PLAIN_ROUNDS

    def add(self, choice: Choice, step: Step, encoded: str) -> None:
        choice.vector = decode_vector(encoded)
        if step.generation >= self._generation:
            self._generation = step.generation
            self._version = step.version

    def check_whole(self, choice: Choice) -> None:
        """Once it has finished. Raises ApiError."""
        if choice.vector is None or len(choice.vector) != self._dimensions:
            raise ApiError(500, f"the worker gave no whole vector for input {choice.index}")

    def compute_outdated_again(self, choices: list[Choice]) -> int:
        """Once all have finished. Returns how many are open again, or raises ApiError."""
        outdated = [choice for choice in choices if choice.generation != self._generation]
        if not outdated:
            for choice in choices:  # the same weights may have been given another label
                choice.label = self._version
            return 0
        if self.holds_updates:
            message = (
                "the weights were updated more often than this request could be computed, and a "
                "reply never holds two versions; send fewer inputs at a time"
            )
            raise ApiError(409, message, code="weights_changing")
        self._rounds += 1
        if self.holds_updates:
            outdated = choices  # the weights may change again before it starts
        for choice in outdated:
            choice.vector = None
            choice.finish_reason = None
            choice.generation = self._generation  # so that no worker with older weights takes it
        self.recomputed += len(outdated)
        assert self.compute
        self.compute(outdated)
        return len(outdated)
