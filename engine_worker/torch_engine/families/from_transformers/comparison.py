"""The start-up check that a model gives the same answers on our attention as on its own."""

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
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# Each step computes some positions of the two sequences, given as (sequence, start, end). Few rows
# begin a step or follow their own predecessor, so a model that ignores the positions that it is
# given, or that mixes a row with its neighbours, gets most of them wrong.
_STEPS = [
    [(0, 0, 2), (1, 0, 3)],
    [(1, 3, 4), (0, 2, 5)],
    [(0, 5, 6), (1, 4, 7)],
    [(1, 7, 8), (0, 6, 7)],
    [(0, 7, 8)],
]
_LENGTH = 8


def compare_with_eager(model: TransformersModel, make_executor: Callable[[Pool], Executor]) -> None:
    """`make_executor` takes a pool. Raises StartupError."""
    with as_refusal("the model's code in transformers fails on paged attention"):
        expected, found = _probabilities(model, make_executor)
    if not expected.isfinite().all():
        dtype = dtype_name(model.dtype)
        raise StartupError(f"the model's logits are not finite in {dtype}; try another --dtype")
    moved = float((found - expected).abs().sum(-1).median()) / 2
    if not moved <= _TOLERANCES[model.dtype]:
        raise needs_sidecar(
            f"on paged attention, its probabilities differ from transformers' by {moved:.2g}"
        )


def _probabilities(
    model: TransformersModel, make_executor: Callable[[Pool], Executor]
) -> tuple[Tensor, Tensor]:
    """By transformers' attention and by ours, each [sequences, positions, vocab_size]."""
    generator = torch.Generator().manual_seed(0)
    # Vocabularies begin with their common tokens, and end with ones that were never trained.
    sequences = torch.randint(model.vocab_size // 4, (2, _LENGTH), generator=generator)
    expected = torch.stack([model.eager_logits(tokens) for tokens in sequences.to(model.device)])

    executor = make_executor(small_pool(model, blocks=len(sequences)))
    found = torch.empty_like(expected)
    for step in _STEPS:
        batch = Batch.of([_chunk(sequences, *span) for span in step])
        logits = model.logits(executor.run(batch))
        for (sequence, start, end), (_, rows) in zip(step, batch.chunk_rows(), strict=True):
            found[sequence, start:end] = logits[rows]
    return expected.softmax(-1), found.softmax(-1)


def _chunk(sequences: Tensor, sequence: int, start: int, end: int) -> Chunk:
    """Every row is an output, since each scores the next token of a longer prompt."""
    return Chunk(
        tokens=[*sequences[sequence].tolist(), 0],
        prompt_len=_LENGTH + 1,
        start=start,
        end=end,
        blocks=[sequence],
        sampling=Sampling(max_tokens=1),
        choice=0,
        samples=False,
        scores_prompt=True,
    )
