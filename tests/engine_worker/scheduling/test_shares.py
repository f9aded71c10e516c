"""Credit, room and limits, in cases that random interleavings seldom reach."""

from collections import Counter

import pytest

from engine_worker.membership.member import Member
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from readiness.records import Intent, Model
from tests.support.toy_engine import ToyEngine
from tidegate.protocol.commands import Caller, ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

MODEL = Model("m", "d")
EARLY = Caller("early")
LATE = Caller("late", may_jump=True)


class Worker:
    def __init__(self, blocks, slots):
        self.scheduler = Scheduler(MemoryPlan(blocks), 1000, slots, 1000)
        self.member = Member(self.scheduler, MODEL, "", 1000, lambda *_: None)
        self.member.adopt(Intent(epoch=1, model=MODEL))
        self.member.settle()
        self.engine = ToyEngine(MemoryPlan(blocks))
        self.keys = 0

    def submit(self, caller, count=1, priority=0, prompt_len=1):
        """Gives the code of the first refusal."""
        for _ in range(count):
            self.keys += 1
            starts = [ChoiceStart(self.keys, 0, 0, [])]
            prompt = [self.keys] * prompt_len
            submit = Submit(0, [prompt], starts, Sampling(4), priority, caller=caller)
            if refusal := self.member.refusal(submit):
                return refusal.code
            self.member.admit(self.member.hold("link", submit, 0))
        return None

    def run(self, steps):
        """Gives each caller's tokens."""
        tokens = Counter()
        for _ in range(steps):
            chunks = self.scheduler.schedule()
            results, _ = self.engine.step(chunks, 0)
            tokens.update(each.caller.name for each, _, _ in self.scheduler.complete(results))
        return tokens


@pytest.mark.parametrize("latecomer", [LATE, Caller("third")])
@pytest.mark.parametrize("in_the_background", [0, 1])
def test_nobody_saves_up_credit_while_another_is_served(latecomer, in_the_background):
    worker = Worker(blocks=8, slots=1)
    worker.submit(LATE, in_the_background, priority=1)
    worker.submit(EARLY, 100)
    assert worker.run(200) == {"early": 200}
    worker.submit(latecomer, 50)
    assert worker.run(80) == {"early": 40, latecomer.name: 40}


def test_slots_without_blocks_are_no_room():
    worker = Worker(blocks=10, slots=100)
    assert worker.scheduler.room == 100
    rooms = []
    for _ in range(3):
        worker.submit(EARLY, prompt_len=60)
        worker.run(1)
        rooms.append(worker.scheduler.room)
    assert rooms == [1, 0, -1]


def test_a_callers_limit_holds_on_a_worker_that_is_short_of_blocks():
    worker = Worker(blocks=10, slots=100)
    limited = Caller("limited", max_waiting=2)
    worker.submit(limited, 3, prompt_len=60)
    worker.run(1)
    assert [worker.submit(limited) for _ in range(2)] == [None, "caller_limit"]


def test_a_caller_at_its_max_running_leaves_the_other_slots_free():
    worker = Worker(blocks=100, slots=8)
    assert worker.submit(Caller("batch", max_running=3), 30) is None
    assert worker.run(2) == {"batch": 6}
    assert (worker.scheduler.room, worker.scheduler.can_start) == (5, False)
    worker.submit(EARLY, 5)
    assert worker.run(1) == {"batch": 3, "early": 5}
    assert [worker.run(1)["batch"] for _ in range(37)] == [3] * 37
    assert not worker.scheduler.sequences


def test_a_changed_max_running_holds_from_the_callers_next_request():
    worker = Worker(blocks=100, slots=8)
    worker.submit(Caller("batch", max_running=4), 20)
    worker.run(1)
    worker.submit(Caller("batch", max_running=1))
    assert [worker.run(1)["batch"] for _ in range(5)] == [4, 4, 4, 1, 1]


def test_a_caller_at_its_max_running_gives_a_latecomer_no_credit():
    worker = Worker(blocks=100, slots=5)
    worker.submit(Caller("batch", max_running=1), 200)
    worker.submit(EARLY, 400)
    worker.run(200)
    worker.submit(LATE, 100)
    served = worker.run(40)
    assert served["batch"] == 40
    assert abs(served["early"] - served["late"]) <= 16


def test_choices_that_max_running_holds_back_count_as_waiting():
    worker = Worker(blocks=100, slots=8)
    limited = Caller("limited", max_waiting=2, max_running=1)
    assert [worker.submit(limited) for _ in range(4)] == [None, None, None, "caller_limit"]


def test_choices_that_max_running_holds_back_are_not_given_back_for_anothers_backlog():
    worker = Worker(blocks=100, slots=2)
    worker.submit(Caller("batch", max_running=1), 5)
    worker.submit(EARLY, 3)
    worker.run(1)
    worker.member.give_back("link", 100)
    assert [each.caller.name for each in worker.scheduler.waiting] == ["batch"] * 4
