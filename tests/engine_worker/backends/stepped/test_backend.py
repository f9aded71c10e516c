"""The real loop tells its engine when a sequence's state is void, and in time."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine_worker.backends.stepped.backend import SteppedBackend
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from readiness.records import WeightsId
from tests.support.toy_engine import ToyEngine
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.worker_settings import WorkerSettings


class LaunchingEngine(ToyEngine):
    def __init__(self, overlaps):
        super().__init__()
        self.overlaps = overlaps

    def launch(self, chunks):
        results, _ = self.step(chunks)
        return SimpleNamespace(collect=lambda: results)


def always_sampling():
    return SimpleNamespace(
        weights=WeightsId(),
        may_sample=True,
        is_steady=True,
        paused=False,
        settle=lambda: None,
        take_due_commit=lambda: None,
        take_due_memory=lambda: None,
        emit=lambda weights, outputs: None,
        end=lambda ids, reason: None,
    )


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_engine_keeps_no_state_past_a_preemption_or_an_end(overlaps, caplog):
    engine = LaunchingEngine(overlaps)
    scheduler = Scheduler(blocks=4, max_model_len=100, max_num_seqs=3, max_batched_tokens=100)
    for key in range(3):
        sequence = Sequence(("link", key), [key] * 10, 10, Sampling(max_tokens=40))
        scheduler.add(sequence)
        scheduler.enqueue(sequence)

    async def run_until_idle(thread):
        backend = SteppedBackend(
            always_sampling(),
            engine=engine,
            thread=thread,
            scheduler=scheduler,
            settings=WorkerSettings(),
        )
        loop = asyncio.create_task(backend.run())
        while (scheduler.sequences or engine.states) and not loop.done():
            await asyncio.sleep(0.001)
        assert not loop.done(), loop.exception()

    with ThreadPoolExecutor(1) as thread:
        asyncio.run(asyncio.wait_for(run_until_idle(thread), 20))
    assert scheduler.totals.preemptions and scheduler.totals.generated_tokens == 3 * 40
    assert "a step failed" not in caplog.text  # as one does if the engine meets outdated state
