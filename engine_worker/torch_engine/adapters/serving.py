"""An engine's adapters: which it can take, and how its device applies them."""

from collections.abc import Mapping

import torch

from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Target
from engine_worker.torch_engine.adapters.slots import Slots
from engine_worker.torch_engine.adapters.step import OneByOne, StepAdapters, number_rows
from engine_worker.torch_engine.adapters.trial import check_slots
from engine_worker.torch_engine.device import GIB


class Adapters:
    def __init__(self, targets: Mapping[str, Target]) -> None:
        """`targets` are by the checkpoint's name for a projection."""
        self._targets = targets
        self.slots: Slots | None = None

    def use_slots(
        self, options: EngineOptions, dtype: torch.dtype, device: torch.device, fallbacks: Fallbacks
    ) -> None:
        """Takes their memory, so it comes before the pool's budget. Raises StartupError."""
        targets = self._targets.values()
        slots = Slots(targets, options.max_loras, options.max_lora_rank, dtype, device)
        try:
            slots.allocate()
            check_slots(slots)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"no memory for {slots.size / GIB:.1f} GiB of adapters; "
                "lower --max-loras or --max-lora-rank"
            ) from error
        except RuntimeError as error:
            fallbacks.take("adapters", "applying adapters one by one from the host", repr(error))
        else:
            self.slots = slots

    def load(self, lora: Lora) -> LoadedAdapter:
        """Raises WeightsError."""
        if others := lora.pairs.keys() - self._targets.keys():
            raise WeightsError(
                f"{min(others)} can't be adapted, since a step doesn't run it as a plain "
                "projection of its rows; leave it out of target_modules, or merge the adapter"
            )
        adapter = LoadedAdapter.of(lora.pairs, self._targets)
        if self.slots:
            self.slots.prepare(adapter)
        return adapter

    def for_step(self, chunks: list[Chunk]) -> StepAdapters | None:
        if not any(chunk.adapter for chunk in chunks):
            return None
        adapters, numbers = number_rows(chunks)
        return self.slots.for_step(adapters, numbers) if self.slots else OneByOne(adapters, numbers)

    def bytes_on_gpu(self) -> int:
        return self.slots.size if self.slots and self.slots.stacks else 0

    def release(self) -> None:
        if self.slots:
            self.slots.release()

    def restore(self) -> None:
        if self.slots:
            self.slots.allocate()
