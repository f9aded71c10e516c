"""How `tidegate serve` shares out the machine's cores, memory and GPUs among its workers."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace

from gateway.cli.models import Model
from gateway.cli.supervisor import Child, Supervisor, python_module
from tidegate.runtime.cores import usable_cores
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.needs import Needs
from tidegate.runtime.settings import as_environment
from tidegate.runtime.worker_settings import WorkerSettings

_GIB = 1 << 30
_GPU_DEVICE = re.compile(r"auto|cuda(:(?P<index>\d+))?")
# What a worker takes on a GPU beside its weights and its KV: CUDA's context, graphs and one step.
_GENERATOR_OVERHEAD = 2 * _GIB
_ENCODER_OVERHEAD = 3 * _GIB // 2
# A worker on the CPU takes at most this for KV, and at most a quarter of the host's memory.
_LARGEST_HOST_POOL = 4 * _GIB


@dataclass(eq=False, slots=True)
class Share:
    """One worker's."""

    model: Model
    settings: WorkerSettings
    gpu: str | None = None

    def environment(self) -> dict[str, str]:
        only_its_gpu = {"CUDA_VISIBLE_DEVICES": self.gpu} if self.gpu else {}
        return as_environment(self.settings) | only_its_gpu


def share_out(supervisor: Supervisor, models: list[Model], gpu_utilization: float) -> list[Share]:
    if len(models) == 1:
        return shares_of_one(models[0])
    gpus = _visible_gpus()
    return shares_of_several(models, _measure(supervisor, models, gpus), gpus, gpu_utilization)


def shares_of_one(model: Model) -> list[Share]:
    shares = _with_cores(model)
    # Left alone, each worker would take most of the first GPU.
    gpus = _visible_gpus() if len(shares) > 1 and model.worker.device in ("auto", "cuda") else []
    for index, share in enumerate(shares if gpus else ()):
        memory_each = model.worker.gpu_memory_utilization / math.ceil(len(shares) / len(gpus))
        share.settings = replace(share.settings, gpu_memory_utilization=memory_each)
        share.gpu = gpus[index % len(gpus)]
    return shares


def shares_of_several(
    models: list[Model], needs: dict[str, Needs], gpus: list[str], gpu_utilization: float
) -> list[Share]:
    """`needs` are by fleet. Together, the workers on a GPU fill `gpu_utilization` of it."""
    encoders = {fleet for fleet, each in needs.items() if not each.generates}
    models = [model.as_encoder() if model.fleet in encoders else model for model in models]
    shares = [share for model in models for share in _with_cores(model)]
    computing = [
        _Tenant(share, needs[share.model.fleet])
        for share in shares
        if share.settings.engine == "torch"
    ]
    _share_host_memory([tenant for tenant in computing if not tenant.needs.gpu_sizes])
    if on_gpus := [tenant for tenant in computing if tenant.needs.gpu_sizes]:
        sizes = on_gpus[0].needs.gpu_sizes
        usable = [
            _Gpu(id, size, gpu_utilization, []) for id, size in zip(gpus, sizes, strict=False)
        ]
        _place(on_gpus, usable)
        for gpu in usable:
            gpu.share_memory()
    return shares


def _with_cores(model: Model) -> list[Share]:
    """One model's workers are busy together, so they divide the cores.

    Two models often aren't. So each may use every core, and the kernel shares those when both do.
    """
    settings = model.worker
    if len(model.roles) > 1:
        cores_each = max(1, usable_cores() // len(model.roles))
        settings = replace(settings, threads=settings.threads or cores_each)
    return [Share(model, replace(settings, role=role)) for role in model.roles]


@dataclass(frozen=True, slots=True)
class _Tenant:
    share: Share
    needs: Needs

    @property
    def has_open_pool(self) -> bool:
        """Whether its KV takes whatever it is given."""
        return self.needs.generates and not self.share.settings.kv_cache_memory

    @property
    def has_own_share(self) -> bool:
        return "gpu_memory_utilization" in self.share.model.own_flags

    @property
    def least_gpu_bytes(self) -> int:
        settings = self.share.settings
        weights = self.needs.parameters * (4 if settings.dtype in ("float32", "float") else 2)
        if self.needs.generates:
            return weights + _GENERATOR_OVERHEAD + (settings.kv_cache_memory or 0)
        return 2 * weights + _ENCODER_OVERHEAD  # an update is staged beside the weights


@dataclass(frozen=True, slots=True)
class _Gpu:
    id: str
    size: int
    utilization: float
    tenants: list[_Tenant]

    @property
    def spare(self) -> float:
        return self.size * self.utilization - sum(map(self._reserved, self.tenants))

    def share_memory(self) -> None:
        """What is spare goes to the KV pools. A larger model has larger blocks, and gets more."""
        if self.spare < 0 and len(self.tenants) > 1:
            raise Fatal(self._why_full())
        growing = [each for each in self.tenants if each.has_open_pool and not each.has_own_share]
        reserved_by_growing = sum(map(self._reserved, growing))
        for tenant in self.tenants:
            size = self._reserved(tenant)
            if tenant in growing:
                size += self.spare * size / reserved_by_growing
            share = tenant.share
            share.gpu = self.id
            share.settings = replace(share.settings, device="cuda")
            if len(self.tenants) > 1:
                portion = max(0.01, size / self.size)
                share.settings = replace(share.settings, gpu_memory_utilization=portion)

    def _reserved(self, tenant: _Tenant) -> float:
        if not tenant.has_own_share:
            return tenant.least_gpu_bytes
        model = tenant.share.model
        copies = sum(each.share.model is model for each in self.tenants)
        return self.size * model.worker.gpu_memory_utilization / copies

    def _why_full(self) -> str:
        needs = ", ".join(
            f"{each.share.model.name} needs {self._reserved(each) / _GIB:.1f} GiB"
            for each in self.tenants
        )
        return (
            f"GPU {self.id} has {self.size * self.utilization / _GIB:.1f} GiB within "
            f"--gpu-memory-utilization, but {needs}; move one with --for MODEL --device cpu"
        )


def _place(tenants: list[_Tenant], gpus: list[_Gpu]) -> None:
    """Each goes to the least crowded GPU that has room for it. The large ones choose first."""

    def turn(tenant: _Tenant) -> tuple[bool, int]:
        return _asked_index(tenant) is None, -tenant.least_gpu_bytes

    for tenant in sorted(tenants, key=turn):
        index = _asked_index(tenant)
        roomy = [gpu for gpu in gpus if gpu.spare >= tenant.least_gpu_bytes]
        if index is not None and index >= len(gpus):
            name = tenant.share.model.name
            raise Fatal(f"{name}: --device cuda:{index}, but there are {len(gpus)} GPUs")
        if index is not None:
            chosen = gpus[index]
        elif roomy:
            chosen = min(roomy, key=lambda gpu: (len(gpu.tenants), -gpu.spare))
        else:
            chosen = max(gpus, key=lambda gpu: gpu.spare)
        chosen.tenants.append(tenant)


def _asked_index(tenant: _Tenant) -> int | None:
    device = _GPU_DEVICE.fullmatch(tenant.share.settings.device)
    return int(device["index"]) if device and device["index"] else None


def _share_host_memory(tenants: list[_Tenant]) -> None:
    """Together, the pools take at most half of it."""
    growing = [tenant for tenant in tenants if tenant.has_open_pool]
    for tenant in growing:
        host = tenant.needs.host_size
        each = host // 2 // len(growing)
        if each < min(_LARGEST_HOST_POOL, host // 4):
            tenant.share.settings = replace(tenant.share.settings, kv_cache_memory=each)


def _measure(supervisor: Supervisor, models: list[Model], gpus: list[str]) -> dict[str, Needs]:
    """By fleet, for the models that our own engines run."""
    files = {}
    children = []
    for index, model in enumerate(models):
        if model.worker.engine == "vllm":
            continue
        files[model.fleet] = file = supervisor.folder / f"needs-{index}.json"
        its_gpus = gpus if _may_use_a_gpu(model.worker) else []
        child = Child(
            name=f"{model.fleet}-needs",
            command=python_module("engine_worker.backends.needs", model.source, str(file)),
            environment=as_environment(model.worker) | {"CUDA_VISIBLE_DEVICES": ",".join(its_gpus)},
            model=model.name,
        )
        children.append(child)
    supervisor.run_to_the_end(children)
    return {fleet: Needs.read(file) for fleet, file in files.items()}


def _may_use_a_gpu(settings: WorkerSettings) -> bool:
    return settings.engine == "torch" and bool(_GPU_DEVICE.fullmatch(settings.device))


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[^)]+)", listing)
