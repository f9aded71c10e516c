"""An engine with no model arithmetic, for load and failure tests.

Its tokens are a pure function of the weights, the request and the position, so a test can check each
token, and its label, with `next_token`.
"""

import math
import time
from collections.abc import Collection

import numpy as np
import xxhash
from tokenizers import Tokenizer

from engine_worker.checkpoints.config import FINAL_NORM, ModelConfig
from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.interface import EngineOptions
from engine_worker.scheduling.step import BLOCK_SIZE, Chunk, Result
from tidegate.protocol.sampling import Score

_DEFAULT_BLOCKS = 1 << 20


def plain_tokens(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the engine draws from: each is a word or a letter, and ends no request."""
    texts = tokenizer.decode_batch(
        [[token] for token in range(min(tokenizer.get_vocab_size(), 2048))]
    )
    return [
        token for token, text in enumerate(texts) if text.isascii() and text.strip(" ").isalpha()
    ]


def salt_of(final_norm: bytes) -> int:
    """All that the engine makes of its weights."""
    return xxhash.xxh32_intdigest(final_norm)


def next_token(
    tokens: list[int], salt: int, seed: int, choice: int, position: int, previous: int
) -> int:
    """`seed` and `choice` are 0 for greedy sampling."""
    return tokens[hash((salt, seed, choice, position, previous)) % len(tokens)]


def boot_tensor(config: ModelConfig) -> RawTensor:
    """The engine boots without a checkpoint's tensors, so no download is needed."""
    return RawTensor(
        FINAL_NORM,
        "float32",
        (config.hidden_size,),
        np.ones(config.hidden_size, "<f4").view(np.uint8),
    )


class SimulatedEngine:
    device = "cpu"
    dtype = "float32"
    exported: Collection[str] = (FINAL_NORM,)
    block_layout = "simulated"
    block_bytes = 1024  # it has no KV, but a hand-off still moves bytes

    def __init__(
        self, config: ModelConfig, options: EngineOptions, tokenizer: Tokenizer, step_ms: float
    ) -> None:
        self.max_num_batched_tokens = options.max_num_batched_tokens or 2048
        self.norm = boot_tensor(config)
        self._tokens = plain_tokens(tokenizer)
        self._vocab_size = config.vocab_size
        self._step_seconds = step_ms / 1000
        block_bytes = (
            BLOCK_SIZE
            * 2
            * config.num_hidden_layers
            * config.num_key_value_heads
            * config.head_dim
            * 4
        )
        self._blocks = (
            options.kv_cache_memory // block_bytes if options.kv_cache_memory else _DEFAULT_BLOCKS
        )

    def stage(self) -> "_Staged":
        return _Staged(self)

    def start(self) -> int:
        return self._blocks

    def step(self, chunks: list[Chunk]) -> list[Result]:
        ends_at = time.monotonic() + self._step_seconds
        salt = salt_of(self.norm.data.tobytes())
        results = [self._compute(chunk, salt) for chunk in chunks]
        time.sleep(max(0, ends_at - time.monotonic()))
        return results

    def export(self, name: str) -> RawTensor:
        return self.norm

    def read_blocks(self, blocks: list[int]) -> bytes:
        return bytes(len(blocks) * self.block_bytes)

    def write_blocks(self, blocks: list[int], data: bytearray) -> None:
        if len(data) != len(blocks) * self.block_bytes:
            raise ValueError(f"{len(data)} bytes are not {len(blocks)} blocks")

    def _compute(self, chunk: Chunk, salt: int) -> Result:
        result, sampling = Result(), chunk.sampling
        if chunk.scores_prompt:
            scored = chunk.tokens[chunk.start + 1 : min(chunk.end + 1, chunk.prompt_len)]
            result.prompt_scores = [
                self._score(token, sampling.prompt_logprobs) for token in scored
            ]
        if not chunk.samples:
            return result
        tokens = self._tokens
        if chunk.grammar:
            try:
                mask = np.frombuffer(
                    chunk.grammar.allowed(chunk.tokens[chunk.prompt_len :]), np.uint8
                )
            except ValueError as error:
                return Result(error=str(error))
            tokens = np.flatnonzero(
                np.unpackbits(mask, bitorder="little")[: self._vocab_size]
            ).tolist()
        seed, choice = (sampling.seed, chunk.choice) if sampling.temperature else (0, 0)
        result.token = next_token(tokens, salt, seed, choice, chunk.end, chunk.tokens[-1])
        if sampling.logprobs is not None:
            result.score = self._score(result.token, sampling.logprobs)
        return result

    def _score(self, token: int, alternatives: int | None) -> Score:
        logprob = -math.log(len(self._tokens))
        top = list(dict.fromkeys([token, *self._tokens[:alternatives]]))[:alternatives]
        return logprob, 1, [(other, logprob) for other in top]


class _Staged:
    def __init__(self, engine: SimulatedEngine) -> None:
        self._engine = engine
        self._norm: RawTensor | None = None

    def add(self, tensor: RawTensor) -> None:
        if tensor.name == FINAL_NORM:
            self._norm = tensor

    def prepare(self) -> None:
        self._norm = self._norm or self._engine.norm

    def commit(self) -> None:
        assert self._norm
        self._engine.norm = self._norm
