"""The start-up check that the slots give what the plain way does, on this device."""

import numpy as np
import torch

from engine_worker.checkpoints.lora import Pair
from engine_worker.torch_engine.adapters.loaded import LoadedAdapter, Target
from engine_worker.torch_engine.adapters.slots import Slots
from engine_worker.torch_engine.adapters.step import BASE, OneByOne

# The error allowed in a row, as a share of its norm. A wrong slot gives about 1.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def check_slots(slots: Slots) -> None:
    """Raises RuntimeError."""
    for rank in slots.ranks:
        adapters = [trial_adapter(slots, rank, seed) for seed in range(min(slots.count, 2))]
        numbers = np.array([0, BASE, len(adapters) - 1, 0, 0], np.int64)
        in_slots = slots.for_step(adapters, numbers)
        for projection in adapters[0].terms:
            stack = slots.stacks[projection]
            rows = _random_rows(slots, len(numbers), stack.a.shape[-1])
            rows[-1] = torch.inf  # which must stay in that row
            found = _random_rows(slots, len(numbers), stack.b.shape[-1])
            expected = found.clone()
            in_slots.add(projection, rows, found)
            OneByOne(adapters, numbers).add(projection, rows, expected)

            errors = (found - expected).float().norm(dim=1) / expected.float().norm(dim=1)
            error = float(errors[:-1].max())
            if not error <= _TOLERANCES[slots.dtype]:
                raise RuntimeError(f"an adapted {projection} is off by {error:.2g} of its size")


def trial_adapter(slots: Slots, rank: int, seed: int = 0) -> LoadedAdapter:
    """Prepared for `slots`. It changes the first projection of each shape, and by much."""
    by_shape: dict[tuple[int, ...], list[Target]] = {}
    for parts in slots.parts.values():
        by_shape.setdefault((parts[0].inputs, *(part.columns.stop for part in parts)), parts)
    targets = {str(part): part for parts in by_shape.values() for part in parts}

    random = np.random.default_rng(seed)
    pairs = {}
    for name, (_, inputs, columns) in targets.items():
        a = random.standard_normal((rank, inputs), np.float32)
        b = random.standard_normal((columns.stop - columns.start, rank), np.float32)
        a /= inputs**0.5
        pairs[name] = Pair(a, b, scale=rank**-0.5)
    adapter = LoadedAdapter.of(pairs, targets)
    slots.prepare(adapter)
    return adapter


def _random_rows(slots: Slots, count: int, width: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(width)
    return torch.randn(count, width, generator=generator).to(slots.device, slots.dtype)
