"""One choice of one request, as the worker knows it."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Literal

from engine_worker.scheduling.step import BLOCK_SIZE, Adapter, Grammar, Image, SequenceId
from tidegate.protocol.commands import SOLE_CALLER, Caller
from tidegate.protocol.experts import Rows
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.prompts import UnreadPrompt
from tidegate.protocol.sampling import Sampling, Score

# held:     owned, so that an abort finds it, but not yet in the queue
# waiting:  in the queue
# running:  in the batch
# retained: its prompt is computed, and it keeps the blocks for a decode worker to pull
State = Literal["held", "waiting", "running", "retained", "finished"]


@dataclass(slots=True, eq=False)
class Request:
    """The choices of one request, which change queues together or not at all."""

    ids: list[SequenceId] = field(default_factory=list)
    no_requeue: bool = False  # unless the worker drains
    started: bool = False  # any of them has
    holds_updates: bool = False  # as in its submit
    interrupted_under: set[int] = field(default_factory=set)  # generations of the weights
    # By prompt: the KV whose routed experts were last sent for its choices to share.
    sources_of_experts: dict[int, object] = field(default_factory=dict)


@dataclass(slots=True)
class StateSlots:
    """Where a sequence's recurrent state is, and the copies of it that it has in hand."""

    own: int
    held: list[int]  # each slot, as often as it holds it
    due: list[int]  # the reuse points at which a copy is yet to be kept
    restore: int | None = None  # the copy that its first chunk is to start from
    to_hand_off: int | None = None  # the copy at its last reusable block
    answer_copy: bytes = b""  # the hash of its answer's last copy


@dataclass(slots=True, eq=False)
class Sequence:
    """Anyone may read a sequence. Once it is made, only this package changes it."""

    id: SequenceId
    # The prompt, then the output. The choices of a prompt share one list until each first runs.
    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    choice: int = 0
    caller: Caller = SOLE_CALLER
    priority: int = 0  # among all callers' sequences
    own_priority: int = 0  # among its caller's
    request: Request = field(default_factory=Request)
    cache_salt: str = ""
    arrived_at: float = 0.0
    prefill_only: bool = False  # it is retained once its prompt is computed
    # Of the prompt's full blocks, as far as they are known. The choices of a prompt share the list.
    prompt_hashes: list[bytes] = field(default_factory=list)
    unread: UnreadPrompt | None = None  # its prompt, while `tokens` is still empty
    images: tuple[Image, ...] = ()  # in order; they are there before it enters the queue
    adapter: Adapter | None = None
    prompt_index: int = 0  # in its request
    experts_from: int | None = None  # the first position whose routed experts are yet to be sent
    pooled: PooledInput = field(default_factory=PooledInput)  # if its model pools

    state: State = "held"
    order: tuple[int, int, int] = (0, 0, 0)  # the two priorities, then arrival
    longest: int = 0  # the most tokens that it may reach, with its prompt
    started_at: float | None = None
    first_output_at: float | None = None
    grammar: Grammar | None = None
    blocks: list[int] = field(default_factory=list)
    # By window: a block for each 16 positions, and the first of those that it still holds.
    window_blocks: dict[int, list[int]] = field(default_factory=dict)
    window_starts: dict[int, int] = field(default_factory=dict)
    state_slots: StateSlots | None = None
    # After how many of its blocks a later prompt is likely to go on. Only with windows or states.
    reuse_points: list[int] = field(default_factory=list)
    computed: int = 0  # tokens with KV, counting those of the steps in flight
    last_chunk: int = 0  # the index of its chunk, in the last step that had one
    failed_at: int = 0  # how far its trial must go after a step that raised
    cache_epoch: int = 0  # the queue's, when it took its blocks
    published: int = 0  # blocks entered in the prefix cache
    cached_tokens: int | None = None  # found in the cache when it first ran
    prompt_scores: list[Score] = field(default_factory=list)
    prompt_experts: tuple[int, Rows] | None = None  # from a position, until its link takes them

    # For a hand-off from a prefill worker
    prefilled_elsewhere: bool = False  # that worker has also scored the prompt
    pull_url: str | None = None  # of its prompt's KV, until a pull has been tried
    followers: list["Sequence"] = field(default_factory=list)  # held until then, to share that KV

    _output_hashes: list[bytes] = field(default_factory=list)  # of the blocks after those

    @property
    def output_len(self) -> int:
        return 0 if self.unread else len(self.tokens) - self.prompt_len

    @property
    def reusable_blocks(self) -> int:
        """Its whole blocks before its last token, whose logits sampling needs."""
        return (len(self.tokens) - 1) // BLOCK_SIZE

    @property
    def scores_prompt(self) -> bool:
        asked = self.sampling.prompt_logprobs is not None
        return asked and not self.output_len and not self.prefilled_elsewhere

    @property
    def has_stopped(self) -> bool:
        return self.output_len > 0 and self.tokens[-1] in self.sampling.stop_set

    @property
    def stage(self) -> str:
        """Where an abort would find it, as `tidegate_aborts_total` names that."""
        if self.state == "retained":
            return "retained"
        if self.state != "running":
            return "queued" if self.cached_tokens is None else "preempted"
        if self.pull_url:
            return "transfer"
        caught_up = self.computed >= len(self.tokens) - 1
        return "decode" if self.output_len and caught_up else "prefill"

    def read_prompt(self) -> None:
        if self.unread:
            self.tokens = self.unread.read()
            self.unread = None

    def take_prompt_experts(self) -> tuple[int, Rows] | None:
        taken, self.prompt_experts = self.prompt_experts, None
        return taken

    def change_adapter(self, adapter: Adapter) -> None:
        """Its blocks get other hashes. The choices of a prompt must all change at once."""
        self.adapter = adapter
        self.prompt_hashes.clear()
        self._output_hashes.clear()

    def run_across(self, position: int) -> range | None:
        """The run of an image that a chunk would split if it ended at this position."""
        for image in self.images:
            for run in image.both_ways:
                if run.start < position < run.stop:
                    return run
        return None

    def reusable_hashes(self) -> list[bytes]:
        """What it could take from the cache. Scoring a prompt needs the logits of every token."""
        return [] if self.scores_prompt else self.hashes(0, self.reusable_blocks)

    def hash_of(self, blocks: int) -> bytes:
        """Of its first so many blocks."""
        return self.hashes(blocks - 1, blocks)[0]

    def hashes(self, start: int, end: int) -> list[bytes]:
        """For each of these full blocks, a hash of the salt, the adapter and all up to its end."""
        shared = self.prompt_hashes
        own = self._output_hashes
        prompt_blocks = self.prompt_len // BLOCK_SIZE
        for index in range(len(shared) + len(own), end):
            known = own or shared
            parent = known[-1] if known else self._first_hash()
            tokens = array("i", self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
            hashes = shared if index < prompt_blocks else own
            images = self._images_in(index) if self.images else b""
            hashes.append(_hash(parent + tokens.tobytes() + images))
        if end <= prompt_blocks:
            return shared[start:end]
        if start >= prompt_blocks:
            return own[start - prompt_blocks : end - prompt_blocks]
        return shared[start:] + own[: end - prompt_blocks]

    def _first_hash(self) -> bytes:
        salted = _hash(b"salt" + self.cache_salt.encode())
        if not self.adapter:
            return salted
        # Adapters that are loaded together may share a generation.
        adapter = f"adapter {self.adapter.generation} {self.adapter.name}"
        return _hash(adapter.encode() + salted)

    def _images_in(self, block: int) -> bytes:
        """Two images of one size have the same tokens."""
        start = block * BLOCK_SIZE
        return b"".join(
            image.hash + image.start.to_bytes(8, "little")
            for image in self.images
            if image.start < start + BLOCK_SIZE and start < image.end
        )


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
