"""Random LoRA adapters, as PEFT saves them. Nothing here imports torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from engine_worker.checkpoints.config import parse_config, read_raw_config
from loadtest.harness.checkpoints import Tensors
from tidegate.transfer.adapter_files import LoraFiles

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapter_tensors(
    model: Path | str,
    seed: int = 0,
    rank: int = 4,
    targets: Sequence[str] = PROJECTIONS,
    size: float = 0.1,
) -> Tensors:
    """For the Llama-like model in the folder `model`. `size` is the values' deviation."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in parse_config(read_raw_config(Path(model))).tensor_shapes().items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            outputs, inputs = shape
            for half, half_shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = size * random.standard_normal(half_shape, np.float32)
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    return tensors


def adapter_files(
    model: Path | str,
    seed: int = 0,
    rank: int = 4,
    targets: Sequence[str] = PROJECTIONS,
    *,
    tensors: Tensors | None = None,
    **fields: Any,
) -> LoraFiles:
    """`fields` go into the config, and `tensors` replace the random ones."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(targets),
    }
    if tensors is None:
        tensors = adapter_tensors(model, seed, rank, targets)
    return LoraFiles(json.dumps(config | fields).encode(), safetensors.numpy.save(tensors))


def write_adapter(
    folder: Path | str,
    model: Path | str,
    seed: int = 0,
    rank: int = 4,
    targets: Sequence[str] = PROJECTIONS,
    **fields: Any,
) -> Path:
    """Saves `adapter_files` in `folder`, over any that are there, and returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = adapter_files(model, seed, rank, targets, **fields)
    (folder / "adapter_config.json").write_bytes(files.config)
    (folder / "adapter_model.safetensors").write_bytes(files.tensors)
    return folder
