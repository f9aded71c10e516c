"""Turns the operator's options into a device, a type and a thread count."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError, needs_sidecar
from engine_worker.torch_engine.host_memory import host_memory
from tidegate.runtime.cores import usable_cores

GIB = 1 << 30
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_AMPERE = (8, 0)  # the first compute capability with bfloat16
_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")

    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise StartupError(f"--device {name!r} is not one of auto, cpu, cuda and cuda:N")
    index = int(number or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        found = f"--device {name}: torch {torch.__version__} finds {count} CUDA devices"
        raise StartupError("; ".join(filter(None, [found, _driver_problem()])))
    return torch.device("cuda", index)


def note_unusable_gpu(name: str, fallbacks: Fallbacks) -> None:
    """`--device auto` takes the CPU on a machine whose GPU torch can't use."""
    if name == "auto" and not torch.cuda.is_available() and (problem := _driver_problem()):
        fallbacks.take("device", "running on the CPU", problem)


def _driver_problem() -> str | None:
    """Under a driver that is too old for its CUDA, torch just finds no device."""
    if not torch.version.cuda or not _DRIVER_FILE.exists():
        return None
    major = torch.version.cuda.partition(".")[0]
    driver = re.search(r"\b(\d{3,})\.\d+(\.\d+)?\b", _DRIVER_FILE.read_text())
    if not driver or int(driver[1]) >= _OLDEST_DRIVERS.get(major, 0):
        return None
    return (
        f"NVIDIA's driver is {driver[0]}, but this torch is built for CUDA {major}, which needs "
        f"{_OLDEST_DRIVERS[major]} or newer. Upgrade the driver, or install a torch for CUDA 12: "
        "docs/kubernetes.md says how to build such an image"
    )


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto" and name not in _DTYPES:
        raise StartupError(f"--dtype {name!r} is not one of auto, float32, bfloat16 and float16")
    if device.type == "cpu":
        return torch.float32 if name == "auto" else _DTYPES[name]

    has_bfloat16 = torch.cuda.get_device_capability(device) >= _AMPERE
    if name == "auto":
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if name == "bfloat16" and not has_bfloat16:
        gpu = torch.cuda.get_device_name(device)
        raise StartupError(f"--dtype bfloat16 is not supported by the {gpu}")
    return _DTYPES[name]


def check_weights_fit(shapes: Mapping[str, tuple[int, ...]], options: EngineOptions) -> None:
    """Raises StartupError for weights that even an empty device couldn't hold."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    # On the CPU, "auto" keeps a 16-bit matrix as it is.
    bytes_per_value = 2 if options.dtype == "auto" else dtype.itemsize
    needed = sum(map(math.prod, shapes.values())) * bytes_per_value
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = host_memory()
    if needed > total:
        raise needs_sidecar(
            f"its {needed / GIB:.1f} GiB of weights are too large for one device "
            f"({device} has {total / GIB:.1f} GiB)"
        )


def default_threads() -> int:
    """Torch's own choice within the container's CPU quota, which torch doesn't see."""
    return min(torch.get_num_threads(), usable_cores())
