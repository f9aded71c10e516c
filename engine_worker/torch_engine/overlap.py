"""The start-up check that steps give the same results when they overlap."""

import math
from collections.abc import Callable
from dataclasses import replace

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import LaunchedStep
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.pools import Pools, Spare
from engine_worker.scheduling.step import Chunk, Result
from tidegate.protocol.sampling import Sampling

Launch = Callable[[list[Chunk]], LaunchedStep]

_IN_TURN = "running steps in turn, with no overlap"
_SEQUENCES = 3
_STEPS = 4
_SAMPLING = Sampling(max_tokens=_STEPS, temperature=0, logprobs=0)
# The first sequence has this, and repeats itself only if the device counts a token in time.
_REPEATING = replace(_SAMPLING, presence_penalty=-1000)
# Both runs have the same batches, but a sparse model may sum its experts in any order.
_TOLERANCE = 0.05


def overlap_works(launch: Launch, plan: MemoryPlan, fallbacks: Fallbacks) -> bool:
    """Overwrites some of the pool's blocks and slots."""
    pools = Pools(plan)
    spares = [spare for _ in range(_SEQUENCES) if (spare := pools.take_spare())]
    try:
        overlapped = _run_overlapped(launch, spares)
        in_turn = _run_in_turn(launch, spares, overlapped)
    except RuntimeError as error:
        fallbacks.take("overlap", _IN_TURN, f"a trial failed: {error!r}")
        return False
    for found, expected in zip(overlapped, in_turn, strict=True):
        if not all(map(_agree, found, expected)):
            fallbacks.take("overlap", _IN_TURN, "a trial gave other results")
            return False
    return True


def _run_overlapped(launch: Launch, spares: list[Spare]) -> list[list[Result]]:
    launched = []
    for position in range(_STEPS):
        chunks = [
            _chunk([index], spare, position, follows=index if position else None)
            for index, spare in enumerate(spares)
        ]
        launched.append(launch(chunks))
    return [step.collect() for step in launched]


def _run_in_turn(
    launch: Launch, spares: list[Spare], overlapped: list[list[Result]]
) -> list[list[Result]]:
    """Feed the same tokens through the host."""
    sequences = [[index] for index in range(len(overlapped[0]))]
    steps = []
    for position, sampled in enumerate(overlapped):
        chunks = [_chunk(tokens, spares[index], position) for index, tokens in enumerate(sequences)]
        steps.append(launch(chunks).collect())
        for tokens, result in zip(sequences, sampled, strict=True):
            tokens.append(result.token or 0)
    return steps


def _chunk(tokens: list[int], spare: Spare, position: int, follows: int | None = None) -> Chunk:
    sampling = _REPEATING if tokens[0] == 0 else _SAMPLING
    chunk = spare.chunk(tokens, 1, range(position, position + 1), sampling)
    return replace(chunk, follows=follows)


def _agree(found: Result, expected: Result) -> bool:
    if not (found.score and expected.score):
        return found == expected
    is_close = math.isclose(found.score[0], expected.score[0], abs_tol=_TOLERANCE)
    return is_close and found.token == expected.token
