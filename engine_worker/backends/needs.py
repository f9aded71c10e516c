"""Tells `tidegate serve` what a model needs, so that several can share a machine.

It runs as a process of its own, with a worker's variables. Takes MODEL, and the file to write.
"""

import math
import os
import sys
from pathlib import Path

from engine_worker.checkpoints.files import CONFIG_FILES, TENSOR_FILES, locate, stored_tensors
from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.pipeline import TASK_FILES, is_pooling_model
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.torch_engine.host_memory import host_memory
from tidegate.runtime.lifetime import fail
from tidegate.runtime.needs import Needs
from tidegate.runtime.settings import variable


def measure(source: str, revision: str | None, *, on_gpus: bool) -> Needs:
    generates = not is_pooling_model(locate(source, CONFIG_FILES + TASK_FILES, revision))
    gpu_sizes = _gpu_sizes() if on_gpus else []
    parameters = 0
    if gpu_sizes:
        tensors = stored_tensors(locate(source, TENSOR_FILES, revision))
        parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return Needs(generates, parameters, host_memory(), gpu_sizes)


def _gpu_sizes() -> list[int]:
    import torch  # which takes seconds

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]


if __name__ == "__main__":
    source, file = sys.argv[1:]
    revision = os.environ.get(variable("revision")) or None
    try:
        needs = measure(source, revision, on_gpus=bool(os.environ.get("CUDA_VISIBLE_DEVICES")))
    except (ConfigError, WeightsError, OSError) as error:
        fail("tidegate", error)
    needs.write(Path(file))
