"""The real loop, on an engine that notices each wrong block and each state stepped twice."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine_worker.backends.stepped.backend import SteppedBackend
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Request, Sequence
from readiness.records import WeightsId
from tests.support.toy_engine import ToyEngine, shared_plan
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.worker_settings import WorkerSettings

SEQUENCES, PROMPT, ANSWER = 4, 40, 30
pytestmark = [
    pytest.mark.parametrize("overlaps", [False, True]),
    pytest.mark.parametrize(
        "plan",
        [
            MemoryPlan(14),
            MemoryPlan(30, {20: 9}),
            MemoryPlan(14, slots=8),
            shared_plan(10, (1, 1), (1, 2), window=20),
        ],
        ids=["attention", "windows", "states", "slabs"],
    ),
]


class LaunchingEngine(ToyEngine):
    """A step for which `fails` is true raises, after it has spoiled all that it writes."""

    def __init__(self, plan, overlaps, fails):
        super().__init__(plan)
        self.overlaps = overlaps
        self.wrong_reads = []
        self._fails = fails

    def launch(self, chunks):
        if self._fails(chunks):
            self.spoil(chunks)
            raise MemoryError
        try:
            results, _ = self.step(chunks)
        except Exception as error:  # which the loop would take for one more failed step
            self.wrong_reads.append(error)
            raise
        return SimpleNamespace(collect=lambda: results)


def run(plan, overlaps, fails):
    """Gives the scheduler, and the length of each answer. A sequence's seed is its key."""
    engine = LaunchingEngine(plan, overlaps, fails)
    scheduler = Scheduler(plan, 100, SEQUENCES, max_batched_tokens=25)
    sequences = []
    for key in range(SEQUENCES):
        id = ("link", key)
        sampling = Sampling(max_tokens=ANSWER, seed=key)
        sequences.append(Sequence(id, [key] * PROMPT, PROMPT, sampling, request=Request([id])))
        scheduler.add(sequences[-1])
        scheduler.enqueue(sequences[-1])
    membership = SimpleNamespace(
        weights=WeightsId(),
        may_sample=True,
        is_steady=True,
        paused=False,
        settle=lambda: None,
        take_due_commit=lambda: None,
        take_due_memory=lambda: None,
        emit=lambda weights, outputs: None,
        end=lambda ids, reason: [scheduler.finish(id) for id in ids],
    )

    async def run_until_idle(thread):
        backend = SteppedBackend(
            membership, engine=engine, thread=thread, scheduler=scheduler, settings=WorkerSettings()
        )
        loop = asyncio.create_task(backend.run())
        while scheduler.sequences and not loop.done():
            await asyncio.sleep(0.001)
        assert not loop.done(), loop.exception()

    with ThreadPoolExecutor(1) as thread:
        asyncio.run(asyncio.wait_for(run_until_idle(thread), 20))
    assert not engine.wrong_reads
    return scheduler, [sequence.output_len for sequence in sequences]


def test_preempted_sequences_go_on(plan, overlaps):
    scheduler, answers = run(plan, overlaps, fails=lambda chunks: False)
    assert scheduler.totals.preemptions and answers == [ANSWER] * SEQUENCES
    assert not any(pool.used for pool in scheduler.pools.all)


@pytest.mark.parametrize("position", [PROMPT - 5, PROMPT + 20])
def test_a_request_that_fails_far_from_its_start_is_found(plan, overlaps, position):
    def fails(chunks):
        return any(chunk.sampling.seed == 1 and chunk.end > position for chunk in chunks)

    _, answers = run(plan, overlaps, fails)
    assert [length == ANSWER for length in answers] == [True, False, True, True]


def test_a_request_that_fails_only_its_decodes_is_found_at_once(plan, overlaps):
    failures = []

    def fails(chunks):
        failures.append(any(each.sampling.seed == 1 and each.start >= PROMPT for each in chunks))
        return failures[-1]

    _, answers = run(plan, overlaps, fails)
    assert [length == ANSWER for length in answers] == [True, False, True, True]
    assert sum(failures) <= 3  # in the batch, in a half, and alone


def test_nobody_is_blamed_if_only_a_batch_fails(plan, overlaps):
    _, answers = run(plan, overlaps, fails=lambda chunks: len(chunks) > 2)
    assert answers == [ANSWER] * SEQUENCES
