"""Groups in other servers' protocols, where the end-to-end tests can't set up the case."""

from dataclasses import replace

import pytest

from readiness.changes import Snapshot, groups, outcomes, updates
from readiness.records import (
    Announced,
    ForeignPart,
    Group,
    Intent,
    Joined,
    Model,
    Report,
    TransferProtocol,
    UpdateProgress,
)
from readiness.refusals import Conflict, Impossible

BUCKET = ForeignPart(tensors=(Announced("w", "float32", (1,)),), layout="apart", group_name="stage")


def request(name):
    return Group(
        master_address="host",
        master_port=1,
        rank_offset=1,
        world_size=3,
        backend="gloo",
        protocol=TransferProtocol("sglang", name),
    )


def with_reports(fleet, ids="ab", **fields):
    changed = {id: replace(fleet.reports[id], **fields) for id in ids}
    return replace(fleet, reports={**fleet.reports, **changed})


@pytest.fixture
def paused():
    reports = {id: Report(id, "", "both", "serving") for id in "ab"}
    return Snapshot(Intent(epoch=1, model=Model("m", "d"), pause="keep"), reports, now=10)


@pytest.fixture
def receiving(paused):
    fleet = replace(paused, intent=groups.set_group(paused, request("stage")))
    fleet = with_reports(fleet, named_groups=(Joined(fleet.intent.epoch),))
    return replace(fleet, intent=updates.add_to_training_step(fleet, 100, BUCKET, None))


def test_a_refused_part_is_rolled_back_only_once_every_worker_has_received_it(receiving):
    update = receiving.intent.update.id
    refused = UpdateProgress(update, parts=1, error="NaN", rejected=True, keeps_receiving=True)
    assert outcomes.end_update(with_reports(receiving, "a", staging=refused)) is None
    assert (
        outcomes.end_update(with_reports(receiving, staging=refused)).outcome.result == "rejected"
    )
    broken = UpdateProgress(update, error="the trainer has gone")
    assert (
        outcomes.end_update(with_reports(receiving, "a", staging=broken)).outcome.result == "failed"
    )


def test_missing_tensors_are_rolled_back_only_once_every_worker_has_received_the_others(receiving):
    update = receiving.intent.update.id
    incomplete = UpdateProgress(update, parts=1, error="tensors are missing", rejected=True)
    assert outcomes.end_update(with_reports(receiving, "a", staging=incomplete)) is None
    ended = outcomes.end_update(with_reports(receiving, staging=incomplete))
    assert ended.outcome.result == "rejected"
    assert not ended.named_groups[0].broken


def test_losing_a_member_of_a_named_group_ends_its_broadcast(receiving):
    ended = outcomes.end_update(replace(receiving, reports={"a": receiving.reports["a"]}))
    assert ended.outcome.message == "worker b left in the middle of a broadcast"


@pytest.mark.parametrize("received", [0, 1])
def test_a_rollback_breaks_a_group_only_if_a_broadcast_may_be_left_in_it(receiving, received):
    staging = UpdateProgress(receiving.intent.update.id, parts=received)
    (group,) = updates.cancel_update(with_reports(receiving, staging=staging), None).named_groups
    assert bool(group.broken) == (not received)


def test_a_bucket_never_joins_another_trainers_update(paused):
    fleet = replace(paused, intent=updates.start_update(paused, 100))
    with pytest.raises(Conflict, match="is in progress"):
        updates.add_to_training_step(fleet, 100, BUCKET, None)


def test_only_groups_that_still_work_count_against_the_limit(paused):
    fleet = paused
    for number in range(64):
        fleet = replace(fleet, intent=groups.set_group(fleet, request(str(number))))
    with pytest.raises(Impossible, match="limit"):
        groups.set_group(fleet, request("more"))
    left = Joined(fleet.intent.named_groups[0].id, "the trainer has left the group")
    intent = groups.set_group(with_reports(fleet, "a", named_groups=(left,)), request("more"))
    assert [group.name for group in intent.named_groups] == [*map(str, range(1, 64)), "more"]
