"""What the scheduler asks of an engine in one step, and what it gets back."""

from dataclasses import dataclass
from typing import Protocol

from tidegate.protocol.sampling import Sampling, Score

BLOCK_SIZE = 16

# The link's id, and the gateway's key for the choice.
SequenceId = tuple[str, int]


def has_penalty(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


class Grammar(Protocol):
    """One choice's place in a structured output."""

    def allowed(self, output: list[int]) -> bytes:
        """The tokens that may follow `output`: token t is bit t % 8 of byte t // 8.

        Raises ValueError when the grammar can't go on, which fails that choice alone.
        """

    def release(self) -> None:
        """Its choice is back in the queue, so give up what `allowed` can make again."""


@dataclass(slots=True)
class Chunk:
    """Compute the KV of `tokens[start:end]`, given that of `tokens[:start]`.

    Position p lives in slot p % BLOCK_SIZE of `blocks[p // BLOCK_SIZE]`; there may be more blocks
    than `end` needs. A chunk may read blocks that an earlier chunk of the same step writes, so each
    layer stores all of the step's KV before it attends. The lists are the scheduler's own, and must
    not be changed.
    """

    tokens: list[int]  # the prompt, then the output so far
    prompt_len: int
    start: int
    end: int
    blocks: list[int]
    sampling: Sampling
    choice: int
    # Whether to sample the token at position `end`.
    samples: bool
    scores_prompt: bool = False  # whether to score `scored_tokens`
    grammar: Grammar | None = None
    # Set if the step before is still sampling this chunk's one token, which `tokens` therefore
    # lacks. It is the index of the chunk that samples it. Never set with a grammar or a penalty.
    follows: int | None = None
    # An engine may keep state under this id. Until `Engine.drop_state` names it, each of its chunks
    # starts where the last one ended. The first may start past 0, after KV that is already there.
    # None in a chunk that only checks or warms up an engine.
    sequence: SequenceId | None = None

    def scored_tokens(self) -> list[int]:
        """The prompt tokens that its positions predict."""
        return self.tokens[self.start + 1 : min(self.end + 1, self.prompt_len)]


@dataclass(slots=True)
class Result:
    token: int | None = None
    score: Score | None = None
    mask: str | None = None  # encoded
    prompt_scores: list[Score] | None = None
    # Why this chunk's choice can't go on, such as NaN logits. Its neighbours are unaffected.
    error: str | None = None
