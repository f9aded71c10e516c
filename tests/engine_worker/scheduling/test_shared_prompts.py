"""The choices of a prompt share the work that is done for it on the event loop."""

from engine_worker.membership.member import Member
from engine_worker.scheduling import sequence
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.step import BLOCK_SIZE, Result
from readiness.records import Model
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

BLOCKS = 2000
CHOICES = 128


def admitted():
    scheduler = Scheduler(MemoryPlan(1 << 20), 1 << 20, CHOICES, 1 << 20)
    member = Member(scheduler, Model("m", "d"), "", CHOICES, on_end=None)
    starts = [ChoiceStart(key, 0, key, []) for key in range(CHOICES)]
    submit = Submit(0, [[5] * (BLOCKS * BLOCK_SIZE + 1)], starts, Sampling(max_tokens=2))
    member.admit(member.hold("link", submit, 0))
    return scheduler


def test_queued_choices_hold_one_copy_of_their_prompt():
    assert len({id(each.tokens) for each in admitted().waiting}) == 1


def test_a_prompt_is_hashed_once(monkeypatch):
    hashed = []
    real_hash = sequence._hash
    monkeypatch.setattr(sequence, "_hash", lambda data: hashed.append(data) or real_hash(data))
    scheduler = admitted()
    while chunks := scheduler.schedule():
        scheduler.complete([Result(7) for _ in chunks])
    assert not scheduler.sequences
    assert len(hashed) == 1 + BLOCKS  # the salt, and each block


def test_one_step_starts_only_some_choices_of_a_long_prompt():
    assert 1 < len(admitted().schedule()) < CHOICES / 4
