"""Parsing slots go round the callers by weight, however long one caller's queue is."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from gateway.api import fair_slots
from gateway.api.fair_slots import FairSlots, FairThreads
from tidegate.protocol.commands import Caller


@pytest.fixture
def order_of(monkeypatch):
    """Queues jobs of (caller, seconds) for one slot, and gives their callers' names as they ran."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(fair_slots, "time", SimpleNamespace(monotonic=lambda: clock.now))
    slots = FairSlots(1)

    async def run(jobs):
        order = []

        async def work(caller, seconds):
            async with slots.taken_by(caller):
                await asyncio.sleep(0)
                clock.now += seconds
                order.append(caller.name)

        await asyncio.gather(*(work(*job) for job in jobs))
        return "".join(order)

    return lambda jobs: asyncio.run(run(jobs))


def test_quick_jobs_pass_a_queue_of_slow_ones(order_of):
    assert order_of([(Caller("a"), 30)] * 3 + [(Caller("b"), 1)] * 4) == "abbbbaa"


def test_time_is_shared_by_weight(order_of):
    order = order_of([(Caller("a"), 3)] * 20 + [(Caller("b", weight=3), 3)] * 20)
    assert order[:16].count("b") == 12


def test_an_idle_caller_saves_up_no_credit(order_of):
    order_of([(Caller("a"), 1)] * 50)
    assert "a" in order_of([(Caller("b"), 1)] * 10 + [(Caller("a"), 1)])[:4]


@pytest.mark.parametrize("has_its_turn", [False, True])
def test_a_job_that_is_cancelled_in_the_queue_keeps_no_slot(has_its_turn):
    slots = FairSlots(1)
    ran = []

    async def work(name):
        async with slots.taken_by(Caller(name)):
            ran.append(name)

    async def run():
        async with slots.taken_by(Caller("first")):
            leaving = asyncio.create_task(work("leaving"))
            await asyncio.sleep(0)
            if not has_its_turn:
                leaving.cancel()
                await asyncio.wait([leaving])
        leaving.cancel()
        await asyncio.wait_for(work("last"), 10)

    asyncio.run(run())
    assert ran == ["last"]


async def test_a_thread_serves_a_newcomer_before_a_backlog_and_skips_who_has_left():
    threads = FairThreads(1, "test")
    begun = threading.Event()
    go_on = threading.Event()
    done = []

    def first():
        begun.set()
        go_on.wait()

    def start(caller, name):
        return asyncio.create_task(threads.run(Caller(caller), lambda: done.append(name)))

    jobs = [asyncio.create_task(threads.run(Caller("busy"), first))]
    await asyncio.to_thread(begun.wait)
    jobs += [start("busy", "backlog"), start("new", "newcomer")]
    left = start("new", "left")
    await asyncio.sleep(0)
    left.cancel()
    await asyncio.wait([left])
    go_on.set()
    await asyncio.gather(*jobs)
    assert done == ["newcomer", "backlog"]
