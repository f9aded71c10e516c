"""Triton compiles for any GPU without one."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def compile_for(capability, monkeypatch):
    """Makes each launch only compile its kernel, and returns the list that those are added to."""
    launch = triton.JITFunction.run
    kernels = []

    def only_compile(*arguments, warmup, **options):
        kernels.append(launch(*arguments, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    return kernels
