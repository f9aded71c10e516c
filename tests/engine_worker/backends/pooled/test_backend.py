"""The loop, over an engine whose layers run only when a test lets them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from engine_worker.backends.pooled import holds
from engine_worker.backends.pooled.backend import PooledBackend
from engine_worker.engines.pooling import Input
from engine_worker.scheduling.pooling import BatchLimits, PoolingQueue
from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.pooling import OUTRUN_BY_UPDATES, PooledInput, decode_vector
from tidegate.protocol.sampling import Sampling

RAISES, GIVES_NAN = 13, 14
LAYERS = 4
STEP_TOKENS = 16


class Engine:
    def __init__(self):
        self.gate = threading.Semaphore(1000)
        self.layers_begun = 0
        self.is_broken = False

    def compute(self, inputs, between_layers):
        for _ in range(LAYERS):
            between_layers()
            self.layers_begun += 1
            assert self.gate.acquire(timeout=10)
        firsts = [each.tokens[0] for each in inputs]
        if self.is_broken or RAISES in firsts:
            raise IndexError("out of range")
        return np.array([[np.nan if each == GIVES_NAN else each] for each in firsts], np.float32)


class Worker:
    """Stands in for the backend's `Membership`."""

    paused = False
    current = True

    def __init__(self, step_timeout=60):
        self.weights = SimpleNamespace(generation=0)
        self.may_sample = True
        self.results = {}
        self.engine = Engine()
        self.queue = PoolingQueue(BatchLimits(STEP_TOKENS, 0), 100, 8, lambda: 1.0)
        self.backend = PooledBackend(
            self,
            engine=self.engine,
            thread=ThreadPoolExecutor(1),
            queue=self.queue,
            trial=Input([0]),
            step_timeout=step_timeout,
        )
        self.loop = asyncio.create_task(self.backend.run())

    @property
    def is_steady(self):
        return not self.paused

    def settle(self):
        self.may_sample = not self.paused

    def take_due_commit(self):
        return None

    take_due_memory = take_due_commit

    def emit(self, weights, outputs):
        for sequence, _, extra in outputs:
            assert sequence.id[1] not in self.results
            self.results[sequence.id[1]] = extra.get("error") or decode_vector(extra["vector"])[0]

    def submit(self, *firsts, length=1):
        for first in firsts:
            sequence = Sequence(("link", first), [first] * length, length, Sampling(0))
            self.queue.add(sequence)
            self.queue.enqueue(sequence)
        self.backend.wake()

    async def stop_in_first_layer(self, *firsts, length=1):
        self.engine.gate = threading.Semaphore(0)
        self.submit(*firsts, length=length)
        await until(lambda: self.engine.layers_begun)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
async def worker():
    worker = Worker()
    yield worker
    worker.loop.cancel()


async def test_an_input_that_raises_or_gives_nan_fails_alone(worker):
    worker.submit(1, RAISES, 2, GIVES_NAN, 3)
    await until(lambda: not worker.queue.sequences)
    assert "failed on this input" in worker.results.pop(RAISES)
    assert "NaN" in worker.results.pop(GIVES_NAN)
    assert worker.results == {1: 1, 2: 2, 3: 3}


async def test_an_engine_that_fails_every_input_ends_the_worker_and_blames_nobody(worker):
    worker.engine.is_broken = True
    worker.submit(1, 2)
    with pytest.raises(RuntimeError, match="even a trivial step"):
        await worker.loop
    assert not worker.results


@pytest.mark.parametrize(("leaving", "results", "layers"), [([1, 2], {}, 1), ([1], {2: 2}, LAYERS)])
async def test_a_step_ends_at_its_next_layer_if_all_have_left(worker, leaving, results, layers):
    await worker.stop_in_first_layer(1, 2)
    for key in leaving:
        worker.queue.finish(("link", key))
    worker.engine.gate.release(100)
    worker.submit(3)
    await until(lambda: not worker.queue.sequences)
    assert worker.results == results | {3: 3}
    assert worker.engine.layers_begun == layers + LAYERS


async def test_a_pause_does_not_wait_for_a_long_input(worker):
    await worker.stop_in_first_layer(1, length=STEP_TOKENS + 1)
    worker.paused = True
    worker.backend.wake()
    worker.engine.gate.release(100)
    await until(lambda: not worker.may_sample)
    assert (worker.engine.layers_begun, worker.results) == (1, {})
    worker.paused = False
    worker.backend.wake()
    await until(lambda: worker.results == {1: 1})


@pytest.mark.parametrize(("seconds", "result"), [(30, 1), (0, OUTRUN_BY_UPDATES)])
async def test_a_long_input_and_a_fast_trainer_cannot_starve_each_other(
    worker, monkeypatch, seconds, result
):
    monkeypatch.setattr(holds, "LONGEST_HOLD_SECONDS", seconds)
    engine = worker.engine
    await worker.stop_in_first_layer(1, length=STEP_TOKENS + 1)
    released = 0

    def is_in_a_layer():
        return engine.layers_begun > released

    for _ in range(5):
        worker.paused = True
        worker.backend.wake()
        while worker.may_sample:
            if is_in_a_layer():
                released += 1
                engine.gate.release()
            await until(lambda: is_in_a_layer() or not worker.may_sample)
        worker.weights.generation += 1
        worker.paused = False
        worker.backend.wake()
        await until(lambda: worker.may_sample and (is_in_a_layer() or worker.results))
    assert worker.results == {1: result}


async def test_a_layer_that_never_ends_is_stuck_and_then_ends_the_worker():
    worker = Worker(step_timeout=0.05)
    await worker.stop_in_first_layer(1)
    await until(lambda: worker.backend.stuck)
    with pytest.raises(RuntimeError, match="in one step"):
        await worker.loop
    worker.engine.gate.release(100)


async def test_it_refuses_to_generate(worker):
    def refusal(max_tokens, pooled):
        choices = [ChoiceStart(1, 0, 0, [])]
        return worker.backend.refusal(
            Submit(1, [[5]], choices, Sampling(max_tokens), pooled=pooled)
        )

    assert refusal(0, [PooledInput()]) is None
    assert refusal(1, [PooledInput()]).code == refusal(0, ()).code == "invalid"
