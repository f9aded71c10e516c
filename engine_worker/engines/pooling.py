"""What the worker needs of an engine that gives each input one vector."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_worker.engines.interface import EngineStatus, Sleeper, WeightHolder
from engine_worker.scheduling.pooling import BatchLimits
from tidegate.protocol.pooling import PooledInput

NO_ADAPTERS = "a model that embeds or classifies takes no adapters; merge this one into it"

Vectors = NDArray[np.float32]  # [inputs, dimensions]


class Input(NamedTuple):
    tokens: list[int]
    pooled: PooledInput = PooledInput()


class PoolingEngine(WeightHolder, Sleeper, Protocol):
    """The worker stages and commits its first weights, and then calls `start`."""

    dtype: str

    def start(self) -> BatchLimits:
        """Check the model and warm up, on the steps' thread. Raises StartupError."""

    def status(self) -> EngineStatus: ...

    def compute(self, inputs: list[Input], between_layers: Callable[[], None]) -> Vectors:
        """One forward pass, on the steps' thread. `between_layers` may raise to end it."""
