"""Which way a model runs on the CPU. Only the functions here import the compiled kernels."""

import torch

from engine_worker.checkpoints.library import one_line
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.torch_engine.adapters.loaded import LoadedAdapter
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import Pool


def can_compile(dtype: torch.dtype, options: EngineOptions, fallbacks: Fallbacks) -> bool:
    """Raises StartupError where the options allow no fallback."""
    if dtype != torch.float32:
        return False
    try:
        from engine_worker.torch_engine.compiled.compiling import check_processor

        check_processor()
        # This import compiles the kernels, unless a cache has them.
        from engine_worker.torch_engine.compiled.check import check_kernels

        check_kernels()
    except Exception as error:  # Numba and LLVM have many ways to fail
        if options.deterministic:
            cause = f"--deterministic needs the compiled kernels on the CPU: {one_line(error)}"
            raise StartupError(cause) from error
        fallbacks.take("compiling", "using torch's operators and float32 matrices", one_line(error))
        return False
    return True


def cpu_executor(model: Model, is_compiled: bool, pool: Pool) -> tuple[str, Executor]:
    """With its path."""
    # All heads read the same latents, so there a copy and a matrix product beat sums in the pool.
    if not is_compiled or any(layer.is_latent for layer in model.attention):
        return "plain", PlainExecutor(model, pool)
    from engine_worker.torch_engine.kernels.cpu.attention import CompiledAttentionExecutor
    from engine_worker.torch_engine.kernels.cpu.step import CompiledStepExecutor

    if isinstance(model, Llama):
        return "compiled", CompiledStepExecutor(model, pool)
    return "compiled", CompiledAttentionExecutor(model, pool)


def adapter_for(model: Model, loaded: LoadedAdapter) -> object:
    """In the form that the model's compiled executor reads."""
    if not isinstance(model, Llama):
        return loaded
    from engine_worker.torch_engine.kernels.cpu.adapters import PanelAdapter

    return PanelAdapter(loaded, model.config.num_hidden_layers)
