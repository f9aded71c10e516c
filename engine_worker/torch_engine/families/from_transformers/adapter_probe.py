"""Learning which of a model's projections can be adapted, by running some steps.

Families read some matrices without calling their modules, as latent attention does `kv_b_proj` and
Mamba `dt_proj`. An adapter of one would load and do nothing. Others get rows that aren't the
step's, as an expert does.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine_worker.engines.interface import StartupError
from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.adapters.loaded import Target
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.from_transformers.adapted import adapt
from engine_worker.torch_engine.families.from_transformers.model import TransformersModel
from engine_worker.torch_engine.families.model import Executor
from engine_worker.torch_engine.pool import Pool, small_pool
from tidegate.protocol.sampling import Sampling

# As (sequence, start, end): new prompts, continued ones, and decodes against their slots' order.
_STEPS = [[(0, 0, 2), (1, 0, 3)], [(1, 3, 5), (0, 2, 5)], [(1, 5, 6), (0, 5, 6)]]
_MARKED = 0  # the sequence that has an adapter
_EXPERT = re.compile(r"\bexperts\.\w*\d+\.")


def adapt_projections(
    model: TransformersModel, make_executor: Callable[[Pool], Executor]
) -> dict[str, Target]:
    """Has those that can be adapted take a step's adapters from now on. Raises StartupError."""
    projections = {
        name: module
        for name, module in model.decoder_modules.items()
        if type(module) in (nn.Linear, Conv1D) and not _EXPERT.search(name)
    }
    hooks = {name: adapt(name, module) for name, module in projections.items()}
    executor = make_executor(small_pool(model, blocks=2, slots=2))
    usable = set(projections)
    for step in _STEPS:
        usable &= _run(executor, step, model.device)

    for name in projections.keys() - usable:
        hooks[name].remove()
    return {name: _target(name, module) for name, module in projections.items() if name in usable}


def _run(executor: Executor, step: list[tuple[int, int, int]], device: torch.device) -> set[str]:
    """The projections that got all the rows of the step, and no others."""
    is_marked = [sequence == _MARKED for sequence, start, end in step for _ in range(start, end)]
    marker = _Marker(torch.tensor(is_marked, device=device), Counter(), set())
    hidden = executor.run(Batch.of([_chunk(*span) for span in step], adapters=marker))
    unmarked = [at for at, (sequence, _, _) in enumerate(step) if sequence != _MARKED]
    if hidden[unmarked].isnan().any():
        raise StartupError(
            "--enable-lora can't be kept with this model's code in transformers: "
            "one sequence's adapter reaches another's rows"
        )
    with_all_rows = {name for name, rows in marker.rows_seen.items() if not rows % len(is_marked)}
    return with_all_rows - marker.with_other_rows


@dataclass(frozen=True, slots=True)
class _Marker:
    """Stands for a step's adapters. It adds NaN, which shows however little of it is passed on."""

    is_marked: Tensor
    rows_seen: Counter[str]
    with_other_rows: set[str]

    def add(self, projection: str, rows: Tensor, product: Tensor) -> None:
        if len(rows) == len(self.is_marked):
            self.rows_seen[projection] += len(rows)
            product[self.is_marked] = torch.nan
        else:
            self.with_other_rows.add(projection)

    def of_rows(self, index: slice | Tensor) -> "_Marker":
        return _Marker(self.is_marked[index], self.rows_seen, self.with_other_rows)


def _chunk(sequence: int, start: int, end: int) -> Chunk:
    return Chunk(
        tokens=list(range(1, end + 1)),
        prompt_len=end,
        start=start,
        end=end,
        blocks=[sequence],
        slot=sequence,
        sampling=Sampling(max_tokens=1),
        choice=0,
        samples=True,
    )


def _target(name: str, module: nn.Module) -> Target:
    if isinstance(module, Conv1D):
        return Target(name, module.nx, slice(0, module.nf))
    assert isinstance(module, nn.Linear)
    return Target(name, module.in_features, slice(0, module.out_features))
