"""The start-up check that a model gives the same answers on our pool as by itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine_worker.engines.interface import StartupError, needs_sidecar
from engine_worker.scheduling.step import Chunk
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.from_transformers.empty_model import as_refusal
from engine_worker.torch_engine.families.from_transformers.model import TransformersModel
from engine_worker.torch_engine.families.model import Executor
from engine_worker.torch_engine.pool import Pool, small_pool
from tidegate.protocol.sampling import Sampling
from tidegate.transfer.group import dtype_name

# The share of a row's probability that may lie on other tokens, in the median row. It is a median
# because rounding can send a single row to another expert.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# Each step computes some positions of the two sequences, given as (sequence, start, end). Few rows
# begin a step or follow their own predecessor, so a model that ignores the positions that it is
# given, or that mixes a row with its neighbours, gets most of them wrong. Two decodes come early,
# so that most rows depend on the states that those leave.
_STEPS = [
    [(0, 0, 2), (1, 0, 1)],
    [(1, 1, 2), (0, 2, 3)],
    [(1, 2, 3), (0, 3, 6)],
    [(0, 6, 7), (1, 3, 6)],
    [(1, 6, 7), (0, 7, 8)],
    [(1, 7, 8)],
]
_LENGTH = 8
# Of the two sequences. As in a busy worker, they aren't consecutive.
_SLOTS = (0, 2)


def compare_with_eager(model: TransformersModel, make_executor: Callable[[Pool], Executor]) -> None:
    """Raises StartupError."""
    generator = torch.Generator().manual_seed(0)
    # Vocabularies begin with their common tokens, and end with ones that were never trained.
    sequences = torch.randint(model.vocab_size // 4, (2, _LENGTH), generator=generator)
    with as_refusal("the model's code in transformers fails on paged attention"):
        expected = torch.stack([model.eager_logits(each) for each in sequences.to(model.device)])
        if not expected.isfinite().all():
            dtype = dtype_name(model.dtype)
            raise StartupError(f"the model's logits are not finite in {dtype}; try another --dtype")
        if model.states and _states_leak(model, make_executor, sequences):
            raise needs_sidecar("its recurrent layers leak state from one sequence into another")
        found = _logits(model, make_executor, sequences)
    moved = float((found.softmax(-1) - expected.softmax(-1)).abs().sum(-1).median()) / 2
    if not moved <= TOLERANCES[model.dtype]:
        raise needs_sidecar(
            f"on paged attention, its probabilities differ from transformers' by {moved:.2g}"
        )


def _states_leak(
    model: TransformersModel, make_executor: Callable[[Pool], Executor], sequences: Tensor
) -> bool:
    """A leak may move less than rounding does, but a NaN shows however little it counts."""
    return any(
        _logits(model, make_executor, sequences, spoiled)[1 - spoiled].isnan().any()
        for spoiled in range(2)
    )


def _logits(
    model: TransformersModel,
    make_executor: Callable[[Pool], Executor],
    sequences: Tensor,
    spoiled: int | None = None,
) -> Tensor:
    """[sequences, positions, vocab_size]. After each step, a `spoiled` sequence's state is NaN."""
    pool = small_pool(model, blocks=len(sequences), slots=max(_SLOTS) + 1)
    for states in pool.states:
        states.fill_(torch.nan)  # what a slot's last sequence has left must not count either
    executor = make_executor(pool)
    found = torch.empty(*sequences.shape, model.vocab_size, device=model.device)
    for step in _STEPS:
        batch = Batch.of([_chunk(sequences, *span) for span in step])
        logits = model.logits(executor.run(batch))
        for (sequence, start, end), (_, rows) in zip(step, batch.chunk_rows(), strict=True):
            found[sequence, start:end] = logits[rows]
        if spoiled is not None:
            for states in pool.states:
                states[_SLOTS[spoiled]] = torch.nan
    return found


def _chunk(sequences: Tensor, sequence: int, start: int, end: int) -> Chunk:
    """Every row is an output, since each scores the next token of a longer prompt."""
    return Chunk(
        tokens=[*sequences[sequence].tolist(), 0],
        prompt_len=_LENGTH + 1,
        start=start,
        end=end,
        blocks=[sequence],
        slot=_SLOTS[sequence],
        sampling=Sampling(max_tokens=1),
        choice=0,
        samples=False,
        scores_prompt=True,
    )
