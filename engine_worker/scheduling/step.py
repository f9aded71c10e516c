"""What the scheduler asks of an engine in one step, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tidegate.protocol.experts import Rows
from tidegate.protocol.sampling import GrammarSource, Sampling, Score

BLOCK_SIZE = 16

# The link's id, and the gateway's key for the choice.
SequenceId = tuple[str, int]


def blocks_for(tokens: int) -> int:
    """How many blocks it takes to hold this many tokens."""
    return (tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


class Grammar(Protocol):
    """One choice's place in a structured output."""

    @property
    def source(self) -> GrammarSource:
        """The request's grammar, less what can't be enforced of a schema that isn't strict."""

    def allowed(self, output: list[int]) -> bytes:
        """The tokens that may follow `output`: token t is bit t % 8 of byte t // 8.

        Raises ValueError when the grammar can't go on, which fails that choice alone.
        """

    def release(self) -> None:
        """Its choice is back in the queue, so give up what `allowed` can make again."""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    """One generation of a LoRA adapter. Its memory is free once no sequence or queue has it."""

    name: str
    generation: int  # grows with each load under this name
    version: str  # the user's label for it
    weights: object  # the engine's own: what its `load_adapter` has returned


@dataclass(slots=True, eq=False)
class Image:
    """One image of a prompt. The choices of the prompt share it."""

    hash: bytes  # of its file and the request's cache salt
    start: int  # the position of its first placeholder token
    end: int  # the position after its last
    file: bytes
    shift: int = 0  # by how much more RoPE's positions lag the tokens' after it
    # Runs of positions that attend to each other both ways. A chunk may start inside one, but never
    # ends inside one, even if that takes its step past the budget of tokens.
    both_ways: tuple[range, ...] = ()
    pixels: object = None  # the engine's own: what its processor has made of the file


class ImageDemand(Protocol):
    """Lets a step give up an image, and go on with any finite values in that image's rows."""

    given_up: dict[bytes, str]  # the cause, by the image's hash. The engine fills it in `launch`.

    def is_wanted(self, image: Image) -> bool:
        """Any thread may ask. Once it is false, it stays so."""


@dataclass(slots=True)
class Chunk:
    """Compute the KV of `tokens[start:end]`, given that of `tokens[:start]`.

    Position p lives in row p % BLOCK_SIZE of `blocks[p // BLOCK_SIZE]`; there may be more blocks
    than `end` needs. A chunk may read blocks that an earlier chunk of the same step writes, so each
    layer stores all of the step's KV before it attends. The lists are the scheduler's own, and must
    not be changed.
    """

    tokens: list[int]  # the prompt, then the output so far; a sequence's list only grows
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
    # lacks. It is the index of the chunk that samples it. Never set with a grammar.
    follows: int | None = None
    images: tuple[Image, ...] = ()  # all of its prompt's, in order
    window_blocks: Mapping[int, list[int]] | None = None  # by window; read through `blocks_of`
    adapter: Adapter | None = None  # a step has at most `--max-loras` different ones
    # The slot of its recurrent state, which holds nothing of use if `start` is 0.
    slot: int = 0
    # Within a step, a slot that is restored from is not written, and one saved to is not read.
    restore: int | None = None  # a slot to copy to `slot` before the forward pass
    save: int | None = None  # a slot to copy `slot` to after it
    image_demand: ImageDemand | None = None  # without one, no image may be given up

    def blocks_of(self, window: int | None) -> list[int]:
        """The blocks of a layer with this window. Those behind it may be another sequence's."""
        if window and self.window_blocks:
            return self.window_blocks.get(window, self.blocks)
        return self.blocks

    def scored_tokens(self) -> list[int]:
        """The prompt tokens that its positions predict."""
        return self.tokens[self.start + 1 : min(self.end + 1, self.prompt_len)]


@dataclass(slots=True)
class Result:
    token: int | None = None
    score: Score | None = None
    mask: str | None = None  # encoded
    prompt_scores: list[Score] | None = None
    # Of each of the chunk's positions, from an engine that records them, even beside an error.
    experts: Rows | None = field(default=None, compare=False)
    # Why this chunk's choice can't go on, such as NaN logits. Its neighbours are unaffected.
    error: str | None = None
