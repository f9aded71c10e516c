"""The start-up check that steps give the same results when they overlap."""

import math
from collections.abc import Callable

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import LaunchedStep
from engine_worker.scheduling.step import Chunk, Result
from tidegate.protocol.sampling import Sampling

Launch = Callable[[list[Chunk]], LaunchedStep]

_IN_TURN = "running steps in turn, with no overlap"
_STEPS = 4
_SAMPLING = Sampling(max_tokens=_STEPS, temperature=0, logprobs=0)
# Both runs have the same batches, but a sparse model may sum its experts in any order.
_TOLERANCE = 0.05


def overlap_works(launch: Launch, block_count: int, fallbacks: Fallbacks) -> bool:
    """Overwrites the pool's first blocks and slots."""
    sequences = min(3, block_count)
    try:
        overlapped = _run_overlapped(launch, sequences)
        in_turn = _run_in_turn(launch, overlapped)
    except RuntimeError as error:
        fallbacks.take("overlap", _IN_TURN, f"a trial failed: {error!r}")
        return False
    for found, expected in zip(overlapped, in_turn, strict=True):
        if not all(map(_agree, found, expected)):
            fallbacks.take("overlap", _IN_TURN, "a trial gave other results")
            return False
    return True


def _run_overlapped(launch: Launch, sequences: int) -> list[list[Result]]:
    launched = [launch([_chunk([index], index, position=0) for index in range(sequences)])]
    for position in range(1, _STEPS):
        chunks = [_chunk([index], index, position, follows=index) for index in range(sequences)]
        launched.append(launch(chunks))
    return [step.collect() for step in launched]


def _run_in_turn(launch: Launch, overlapped: list[list[Result]]) -> list[list[Result]]:
    """Feed the same tokens through the host."""
    sequences = [[index] for index in range(len(overlapped[0]))]
    steps = []
    for position, sampled in enumerate(overlapped):
        chunks = [_chunk(tokens, index, position) for index, tokens in enumerate(sequences)]
        steps.append(launch(chunks).collect())
        for tokens, result in zip(sequences, sampled, strict=True):
            tokens.append(result.token or 0)
    return steps


def _chunk(tokens: list[int], block: int, position: int, follows: int | None = None) -> Chunk:
    return Chunk(
        tokens=tokens,
        prompt_len=1,
        start=position,
        end=position + 1,
        blocks=[block],
        sampling=_SAMPLING,
        choice=0,
        samples=True,
        follows=follows,
        slot=block,
    )


def _agree(found: Result, expected: Result) -> bool:
    if not (found.score and expected.score):
        return found == expected
    is_close = math.isclose(found.score[0], expected.score[0], abs_tol=_TOLERANCE)
    return is_close and found.token == expected.token
