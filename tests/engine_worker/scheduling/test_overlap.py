"""Scheduling a step while the one before it is in flight."""

from unittest import mock

import pytest

from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, Result
from tidegate.protocol.sampling import Sampling

STOP = 9


def submit(scheduler, prompt, max_tokens=50, **fields):
    sampling = Sampling(max_tokens, stop_token_ids=[STOP], **fields)
    sequence = Sequence(("link", len(scheduler.sequences)), list(prompt), len(prompt), sampling)
    scheduler.add(sequence)
    scheduler.enqueue(sequence)
    return sequence


@pytest.fixture
def scheduler():
    return Scheduler(MemoryPlan(8), 1000, 4, 1000)


def test_a_token_that_was_sampled_after_a_stop_token_is_neither_sent_nor_counted(scheduler):
    submit(scheduler, [1, 2])
    scheduler.schedule()
    assert [chunk.follows for chunk in scheduler.schedule()] == [0]
    assert [token for _, token, _ in scheduler.complete([Result(STOP)])] == [STOP]
    assert scheduler.complete([Result(5)]) == []
    assert scheduler.totals.generated_tokens == 1
    assert scheduler.kv_blocks_used == 0


def test_nothing_is_launched_past_max_tokens(scheduler):
    submit(scheduler, [1, 2], max_tokens=1)
    assert scheduler.schedule()
    assert not scheduler.schedule()


def test_a_block_is_cached_once_its_last_token_is_known(scheduler):
    prompt = [1] * (BLOCK_SIZE - 1)
    submit(scheduler, prompt, max_tokens=2)
    scheduler.schedule()
    scheduler.schedule()
    scheduler.complete([Result(5)])
    scheduler.complete([Result(6)])
    same = submit(scheduler, [*prompt, 5, 7])
    other = submit(scheduler, [*prompt, 4, 7])
    scheduler.schedule()
    assert (same.cached_tokens, other.cached_tokens) == (BLOCK_SIZE, 0)


def test_a_penalty_keeps_the_overlap(scheduler):
    submit(scheduler, [1, 2], presence_penalty=1.0, repetition_penalty=1.1)
    scheduler.schedule()
    assert [chunk.follows for chunk in scheduler.schedule()] == [0]


def test_a_grammar_waits_for_its_last_token(scheduler):
    scheduler.constrain(submit(scheduler, [1, 2]), mock.Mock())
    scheduler.schedule()
    assert not scheduler.schedule()
    scheduler.complete([Result(5)])
    (chunk,) = scheduler.schedule()
    assert (chunk.tokens, chunk.follows) == ([1, 2, 5], None)


def test_a_preemption_waits_for_the_step_in_flight(scheduler):
    submit(scheduler, [1] * (4 * BLOCK_SIZE))
    submit(scheduler, [2] * (4 * BLOCK_SIZE - 1))
    assert len(scheduler.schedule()) == 2
    assert not scheduler.schedule()
    assert scheduler.totals.preemptions == 0
    scheduler.complete([Result(5), Result(5)])
    assert len(scheduler.schedule()) == 1
    assert scheduler.totals.preemptions == 1
