"""When a view believes Redis, and what it does when another process writes first."""

import pytest

from readiness.changes import pauses
from readiness.records import Intent
from readiness.refusals import ControlError
from readiness.rules import Write
from readiness.view import Bystander, FleetView, Trust
from tests.support.model_store import ModelStore


class Redis(ModelStore):
    """`before_write` runs once, between a view's read and its write."""

    before_write = None

    async def read(self):
        return super().read()

    async def write(self, write):
        if self.before_write:
            interfere, self.before_write = self.before_write, None
            await interfere()
        return super().write(write)


def view_of(redis):
    trust = Trust(1, fresh_redis=True, clock=lambda: redis.now / 1000)
    return FleetView(redis, trust, Bystander())


async def test_two_changes_at_once_are_both_kept():
    redis = Redis(now=1000)
    redis.before_write = lambda: view_of(redis).record(pauses.reset_prefix_cache)
    recorded = await view_of(redis).record(lambda fleet: pauses.pause(fleet, "keep", False))
    assert recorded == redis.intent and recorded.pause and recorded.reset_epoch


async def test_after_an_outage_redis_is_believed_only_after_a_lease():
    redis = Redis(now=1000)
    view = view_of(redis)
    view.lose_redis(ConnectionError())
    await view.cycle()
    redis.now += 999
    await view.cycle()
    assert not view.meets(lambda fleet: True)
    with pytest.raises(ControlError, match="one lease"):
        await view.record(pauses.reset_prefix_cache)
    redis.now += 1
    await view.cycle()
    assert view.meets(lambda fleet: True)


async def test_a_snapshot_older_than_the_intent_meets_no_condition():
    redis = Redis(now=1000)
    await redis.write(Write("", Intent(epoch=1)))
    view = view_of(redis)
    await view.cycle()
    assert view.meets(lambda fleet: True)
    view.learn(Intent(epoch=2))
    assert not view.meets(lambda fleet: True)
