"""Shares one machine's cores and GPUs among the workers that `tidegate serve` starts."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import replace

from tidegate.runtime.cores import usable_cores
from tidegate.runtime.settings import as_environment
from tidegate.runtime.worker_settings import WorkerSettings


def worker_environments(settings: WorkerSettings, roles: list[str]) -> list[dict[str, str]]:
    """For each role, the variables that give a worker its settings and its share of the machine."""
    workers = len(roles)
    gpus = []
    if workers > 1:
        # Left alone, each worker would take every core and most of the first GPU.
        cores_each = max(1, usable_cores() // workers)
        settings = replace(settings, threads=settings.threads or cores_each)
        if settings.device in ("auto", "cuda"):
            gpus = _visible_gpus()
    if gpus:
        workers_per_gpu = math.ceil(workers / len(gpus))
        memory_each = settings.gpu_memory_utilization / workers_per_gpu
        settings = replace(settings, gpu_memory_utilization=memory_each)

    environments = []
    for index, role in enumerate(roles):
        environment = as_environment(replace(settings, role=role))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        environments.append(environment)
    return environments


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[^)]+)", listing)
