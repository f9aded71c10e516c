"""The simulated engine, for a model that embeds or classifies.

A vector is a pure function of the input and of one tensor, `model.norm.weight`, whatever the
model's family. So a test can check each one by calling `simulated_vector`.
"""

import time
from collections.abc import Callable

import numpy as np
import xxhash

from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.interface import EngineOptions, EngineStatus
from engine_worker.engines.pooling import NO_ADAPTERS, Input, Vectors
from engine_worker.engines.simulated import SimulatedWeights, salt_of
from engine_worker.scheduling.pooling import BatchLimits
from tidegate.protocol.pooling import Pooling

_LAYERS = 4


def simulated_vector(salt: int, input: Input, card: Pooling) -> Vectors:
    seed = xxhash.xxh3_64_intdigest(repr((salt, input.tokens, *input.pooled)).encode())
    vector = np.random.default_rng(seed).standard_normal(card.dimensions, np.float32)
    return vector / np.linalg.norm(vector) if card.normalizes else vector


class SimulatedPoolingEngine(SimulatedWeights):
    def __init__(
        self, norm: RawTensor, card: Pooling, options: EngineOptions, step_ms: float
    ) -> None:
        super().__init__(norm)
        self._card = card
        self._step_tokens = options.max_num_batched_tokens or 2048
        self._step_seconds = step_ms / 1000

    def start(self) -> BatchLimits:
        return BatchLimits(self._step_tokens, free_padding=self._step_tokens)

    def status(self) -> EngineStatus:
        return EngineStatus(path="simulated", overlap=False, staging="host")

    def load_adapter(self, lora: Lora) -> object:
        raise WeightsError(NO_ADAPTERS)

    def compute(self, inputs: list[Input], between_layers: Callable[[], None]) -> Vectors:
        self.check_awake()
        for _ in range(_LAYERS):
            between_layers()
            time.sleep(self._step_seconds / _LAYERS)
        salt = salt_of(self.norm.data.tobytes())
        return np.stack([simulated_vector(salt, each, self._card) for each in inputs])
