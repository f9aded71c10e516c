"""One choice of one request, as the worker knows it."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Literal

from engine_worker.scheduling.step import BLOCK_SIZE, Grammar
from tidegate.protocol.sampling import Sampling, Score

# The link's id, and the gateway's key for the choice.
SequenceId = tuple[str, int]
# A held sequence is owned and can be aborted, but is not scheduled until it is released.
# A retained one has had its prompt computed, and keeps its blocks for a decode worker.
Place = Literal["held", "waiting", "running", "retained", "finished"]


@dataclass(slots=True, eq=False)
class Sequence:
    id: SequenceId
    tokens: list[int]  # the prompt, then the output
    prompt_len: int
    sampling: Sampling
    choice: int = 0
    priority: int = 0
    cache_salt: str = ""
    grammar: Grammar | None = None
    arrived_at: float = 0.0
    last_token_at: float = 0.0
    retains: bool = False
    handed_over: bool = False  # a prefill worker has computed and scored its prompt
    source: str | None = None  # where to pull its prompt's KV, until that has been tried
    followers: list["Sequence"] = field(
        default_factory=list
    )  # held until then, to share those blocks

    place: Place = "held"
    order: tuple[int, int] = (0, 0)  # priority, then arrival
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # tokens with KV, counting those of the step in flight
    cache_epoch: int = 0
    published: int = 0  # blocks offered to the prefix cache
    cached_tokens: int | None = None  # found in the cache when it first ran
    prompt_scores: list[Score] = field(default_factory=list)
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def output_len(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def scores_prompt(self) -> bool:
        return (
            self.sampling.prompt_logprobs is not None
            and not self.output_len
            and not self.handed_over
        )

    @property
    def stage(self) -> str:
        """Where an abort would find it."""
        if self.place == "retained":
            return "retained"
        if self.place == "running" and self.source:
            return "transfer"
        if self.place == "running":
            return (
                "decode" if self.output_len and self.computed >= len(self.tokens) - 1 else "prefill"
            )
        return "queued" if self.cached_tokens is None else "preempted"

    def hashes(self, start: int, end: int) -> list[bytes]:
        """For each of these full blocks, a hash of the salt and of every token up to the block's end."""
        known = self._hashes
        for index in range(len(known), end):
            parent = (
                known[-1] if known else hashlib.sha256(b"salt" + self.cache_salt.encode()).digest()
            )
            tokens = array("i", self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
            known.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return known[start:end]
