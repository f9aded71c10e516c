"""What every engine on torch has: a device, and weights that can be replaced or given back."""

import math
from collections.abc import Callable, Collection

import torch

from engine_worker.checkpoints.tensor import RawTensor
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StagedWeights, StartupError
from engine_worker.torch_engine.device import (
    GIB,
    choose_device,
    choose_dtype,
    default_threads,
    note_unusable_gpu,
)
from engine_worker.torch_engine.kernels.cpu.choice import can_compile
from engine_worker.torch_engine.parameters.base import Parameters, ParameterSpec
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.parameters.swapped import SwappedParameters
from engine_worker.torch_engine.releasing import Release
from tidegate.transfer.group import dtype_name


class TorchWeights:
    def __init__(
        self, spec_in: Callable[[torch.dtype], ParameterSpec], options: EngineOptions
    ) -> None:
        self._fallbacks = Fallbacks(are_fatal=options.require_fast_paths)
        note_unusable_gpu(options.device, self._fallbacks)
        device = choose_device(options.device)
        dtype = choose_dtype(options.dtype, device)
        spec = spec_in(dtype)
        self.device = device.type
        self.dtype = dtype_name(dtype)
        self.exported: Collection[str] = tuple(spec.shapes)
        self._device = device
        self._options = options
        self._pool_release = Release(device)
        self._weights_release = Release(device)
        self._is_compiled = self.device == "cpu" and can_compile(dtype, options, self._fallbacks)
        self._parameters = _empty_parameters(spec, device, options, in_panels=self._is_compiled)

    def stage(self) -> StagedWeights:
        return self._parameters.stage()

    def export(self, name: str) -> RawTensor:
        return self._parameters.export(name)

    def release_weights(self, *, keep_on_host: bool) -> None:
        with self._weights_release.giving_back(self._parameters.bytes_on_gpu()):
            self._parameters.release(keep_on_host=keep_on_host)

    def restore_weights(self) -> None:
        self._weights_release.forget()
        self._parameters.restore()

    def _take_thread(self) -> None:
        """torch keeps these per thread, so it is called on the steps'."""
        torch.set_num_threads(self._options.threads or default_threads())
        if self.device == "cuda":
            torch.cuda.set_device(self._device)


def _empty_parameters(
    spec: ParameterSpec, device: torch.device, options: EngineOptions, *, in_panels: bool
) -> Parameters:
    if device.type == "cpu" and options.staging != "device":
        return SwappedParameters(spec, in_panels=in_panels, keeps_types=options.dtype == "auto")
    try:
        return FixedParameters(spec, device, in_panels=in_panels)
    except RuntimeError as error:
        values = sum(math.prod(shape) for shape in spec.shapes.values())
        size = values * spec.dtype.itemsize / GIB
        first_sentence = str(error).partition(". ")[0]
        reason = first_sentence.partition("\n")[0]
        raise StartupError(f"can't put {size:.1f} GiB of weights on {device}: {reason}") from error
