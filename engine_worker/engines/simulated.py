"""An engine with no model arithmetic, for load and failure tests.

Its tokens are a pure function of the weights, the adapter, the request and the position, so a test
can check each token, and the version that it is labelled with, by calling `next_token`.

Its device is a timetable, which runs without the host as a GPU does. A step begins when it has been
launched and the one before it has ended.
"""

import math
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import xxhash
from tokenizers import Tokenizer

from engine_worker.checkpoints.config import FINAL_NORM, ModelConfig
from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import FLOAT_TYPES, RawTensor, TensorInfo
from engine_worker.engines.buffers import Buffer, Discard, FileBuffer
from engine_worker.engines.images import ImageEncoder
from engine_worker.engines.interface import EngineOptions, EngineStatus
from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result
from tidegate.protocol.experts import ExpertShape, Rows
from tidegate.protocol.masks import encode_mask
from tidegate.protocol.sampling import Score
from tidegate.transfer.handles import MemoryFile

_DEFAULT_BLOCKS = 1 << 20
_CANDIDATE_TOKENS = 2048
_EXPERTS = 64
_TOP_K = 8
_MOST_BYTES_OF_EXPERTS = 1 << 28  # which are real, unlike its KV


def plain_tokens(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the engine draws from: each is a word or a letter, and ends no request."""
    candidates = range(min(tokenizer.get_vocab_size(), _CANDIDATE_TOKENS))
    texts = tokenizer.decode_batch([[token] for token in candidates])
    return [token for token, text in enumerate(texts) if _is_word(text)]


def _is_word(text: str) -> bool:
    return text.isascii() and text.strip(" ").isalpha()


def salt_of(final_norm: bytes) -> int:
    """The one number through which the weights decide the engine's tokens."""
    return xxhash.xxh32_intdigest(final_norm)


def salt_of_adapter(matrices: Iterable[bytes]) -> int:
    """Likewise for an adapter, from its A and B matrices in float32, in any order."""
    return sum(map(salt_of, matrices))


def with_adapter(salt: int, adapter_salt: object) -> int:
    return salt_of(f"{salt} {adapter_salt}".encode())


def next_token(
    tokens: list[int], salt: int, seed: int, choice: int, position: int, previous: int
) -> int:
    """One of `tokens`. `seed` and `choice` are 0 for greedy sampling."""
    digest = hash((salt, seed, choice, position, previous))
    return tokens[digest % len(tokens)]


def routed_experts(salt: int, layers: int, tokens: list[int], start: int = 0) -> Rows:
    """Of these tokens, the first of which is at `start`. Any model's first layer is dense."""
    positions = enumerate(tokens, start)
    firsts = np.array([hash((salt, *each)) % _EXPERTS for each in positions], np.uint8)
    offsets = (np.arange(layers * _TOP_K) % _EXPERTS).astype(np.uint8).reshape(layers, _TOP_K)
    rows = (firsts[:, None, None] + offsets) % np.uint8(_EXPERTS)
    rows[:, 0] = 0
    return rows


def boot_tensor(hidden_size: int) -> RawTensor:
    """Stands in for a checkpoint's tensors at boot, so that none has to be downloaded."""
    ones = np.ones(hidden_size, "<f4")
    return RawTensor(name=FINAL_NORM, dtype="float32", shape=ones.shape, data=ones.view(np.uint8))


def _real_block_bytes(config: ModelConfig) -> int:
    """What a block of this model would take in a real engine: keys and values in float32."""
    heads_per_token = config.num_hidden_layers * 2 * config.num_key_value_heads
    return BLOCK_SIZE * heads_per_token * config.head_dim * FLOAT_TYPES["float32"].width


class SimulatedWeights:
    """The side of the engine that updates and sleeps see."""

    device = "cpu"
    dtype = "float32"
    exported: Collection[str] = (FINAL_NORM,)

    def __init__(self, norm: RawTensor) -> None:
        self.norm = norm
        self.steps_in_flight = 0
        self._has_pool = True

    def stage(self) -> "_Staged":
        return _Staged(self)

    def check_awake(self) -> None:
        if not self._has_pool or not self.norm.data.size:
            raise RuntimeError("a step was asked of an engine that sleeps")

    def check_idle(self) -> None:
        """On a real device, what the caller is about to do would spoil a step in flight."""
        if self.steps_in_flight:
            raise RuntimeError("the engine's memory was changed with a step in flight")

    def export(self, name: str) -> RawTensor:
        return self.norm

    def release_pool(self) -> None:
        self.check_idle()
        self._has_pool = False

    def release_weights(self, *, keep_on_host: bool) -> None:
        if not keep_on_host:
            self.norm = RawTensor(FINAL_NORM, "float32", (0,), np.empty(0, np.uint8))

    def restore_weights(self) -> None:
        """Each update brings its own buffer."""

    def restore_pool(self) -> None:
        self._has_pool = True


class SimulatedEngine(SimulatedWeights):
    images: ImageEncoder | None = None
    no_images: str | None = None
    block_layout = "simulated"
    needs = MemoryNeeds(block_bytes=1024)  # it has no KV, but a hand-off still moves bytes

    def __init__(
        self, config: ModelConfig, options: EngineOptions, tokenizer: Tokenizer, step_ms: float
    ) -> None:
        super().__init__(boot_tensor(config.hidden_size))
        self.max_num_batched_tokens = options.max_num_batched_tokens or 2048
        self.overlaps = options.overlap != "off"
        self._last_step = _Step(self, results=[], ends_at=0)
        self._tokens = plain_tokens(tokenizer)
        self._vocab_size = config.vocab_size
        self._step_seconds = step_ms / 1000
        if options.kv_cache_memory:
            self._block_count = options.kv_cache_memory // _real_block_bytes(config)
        else:
            self._block_count = _DEFAULT_BLOCKS
        self.routed_experts: ExpertShape | None = None
        if options.enable_return_routed_experts:
            self.routed_experts = ExpertShape(config.num_hidden_layers, _TOP_K, _EXPERTS)
            block_bytes = BLOCK_SIZE * self.routed_experts.row_bytes
            self._block_count = min(self._block_count, _MOST_BYTES_OF_EXPERTS // block_bytes)

    def start(self) -> MemoryPlan:
        return MemoryPlan(self._block_count)

    def status(self) -> EngineStatus:
        return EngineStatus(path="simulated", overlap=self.overlaps, staging="host")

    def launch(self, chunks: list[Chunk]) -> "_Step":
        self.check_awake()
        salt = salt_of(self.norm.data.tobytes())
        results = [self._compute(chunk, salt) for chunk in chunks]
        if self.routed_experts:
            for chunk, result in zip(chunks, results, strict=True):
                result.experts = self._route(chunk, salt, self.routed_experts.layers)
        begins_at = max(time.monotonic(), self._last_step.ends_at)
        self._last_step = _Step(self, results, ends_at=begins_at + self._step_seconds)
        self.steps_in_flight += 1
        return self._last_step

    def load_adapter(self, lora: Lora) -> int:
        pairs = lora.pairs.values()
        return salt_of_adapter(half.tobytes() for pair in pairs for half in (pair.a, pair.b))

    def read_blocks(self, blocks: list[int], window: int | None = None) -> bytes:
        return bytes(len(blocks) * self.needs.block_bytes)

    def write_blocks(self, blocks: list[int], data: memoryview, window: int | None = None) -> None:
        if len(data) != len(blocks) * self.needs.block_bytes:
            raise ValueError(f"{len(data)} bytes are not {len(blocks)} blocks")

    def read_state(self, slot: int) -> bytes:
        return b""

    def write_state(self, slot: int, data: memoryview) -> None:
        """It has no recurrent layer."""

    def _compute(self, chunk: Chunk, salt: int) -> Result:
        result = Result()
        sampling = chunk.sampling
        if chunk.scores_prompt:
            scored = chunk.scored_tokens()
            alternatives = sampling.prompt_logprobs
            result.prompt_scores = [self._score(token, alternatives) for token in scored]
        if not chunk.samples:
            return result

        try:
            candidates = self._candidates(chunk)
        except ValueError as error:
            return Result(error=str(error))
        if chunk.adapter:
            salt = with_adapter(salt, chunk.adapter.weights)
        greedy = not sampling.temperature
        result.token = next_token(
            candidates,
            salt,
            seed=0 if greedy else sampling.seed,
            choice=0 if greedy else chunk.choice,
            position=chunk.end,
            previous=self._last_token(chunk),
        )
        if sampling.masks:
            result.mask = encode_mask(candidates)
        if sampling.logprobs is not None:
            logprob, rank, likeliest = self._score(result.token, sampling.logprobs)
            named = [(token, logprob) for token in sampling.logprob_token_ids]
            result.score = logprob, rank, named or likeliest
        return result

    def _route(self, chunk: Chunk, salt: int, layers: int) -> Rows:
        if chunk.adapter:
            salt = with_adapter(salt, chunk.adapter.weights)
        tokens = chunk.tokens[chunk.start : chunk.end]
        if chunk.follows is not None:
            tokens = [self._last_token(chunk)]
        return routed_experts(salt, layers, tokens, chunk.start)

    def _last_token(self, chunk: Chunk) -> int:
        if chunk.follows is None:
            return chunk.tokens[-1]
        return self._last_step.results[chunk.follows].token or 0  # None after an error

    def _candidates(self, chunk: Chunk) -> list[int]:
        """The tokens that may come next. Raises ValueError if the chunk's grammar can't go on."""
        if not chunk.grammar:
            return self._tokens
        output = chunk.tokens[chunk.prompt_len :]
        mask = np.frombuffer(chunk.grammar.allowed(output), np.uint8)
        is_allowed = np.unpackbits(mask, bitorder="little")[: self._vocab_size]
        return np.flatnonzero(is_allowed).tolist()

    def _score(self, token: int, alternatives: int | None) -> Score:
        """Every token is equally likely, so `token` has rank 1 and leads the alternatives."""
        logprob = -math.log(len(self._tokens))
        others = [other for other in self._tokens[:alternatives] if other != token]
        top_tokens = [token, *others][:alternatives]
        return logprob, 1, [(top_token, logprob) for top_token in top_tokens]


@dataclass(slots=True)
class _Step:
    engine: SimulatedEngine
    results: list[Result]
    ends_at: float

    def collect(self) -> list[Result]:
        time.sleep(max(0, self.ends_at - time.monotonic()))
        self.engine.steps_in_flight -= 1
        return self.results


class _Staged:
    """Keeps the final norm, the only tensor that the engine uses, and drops the others."""

    def __init__(self, engine: SimulatedWeights) -> None:
        self._engine = engine
        self._norm = engine.norm
        self._lent: tuple[TensorInfo, MemoryFile] | None = None

    def lend(self, tensor: TensorInfo) -> Buffer:
        if tensor.name != FINAL_NORM:
            return Discard(tensor)
        file = MemoryFile(tensor.size)
        self._lent = (tensor, file)
        return FileBuffer(tensor, file.handle, offset=0)

    def prepare(self) -> None:
        if self._lent:
            tensor, file = self._lent
            data = np.frombuffer(bytearray(os.pread(file.descriptor, tensor.size, 0)), np.uint8)
            self._norm = RawTensor(tensor.name, tensor.dtype, tensor.shape, data)

    def commit(self) -> None:
        self._engine.check_idle()
        self._engine.norm = self._norm
