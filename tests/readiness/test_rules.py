"""Cases of the pure rules that the state machine doesn't reach."""

from dataclasses import replace

import pytest

from readiness import rules
from readiness.changes import Snapshot, outcomes
from readiness.records import (
    Announced,
    CheckpointPart,
    Group,
    Intent,
    ListedPart,
    Model,
    Report,
    Update,
    UpdateProgress,
)

GROUP = Group(master_address="host", master_port=1, rank_offset=1, world_size=3, backend="gloo")
BROADCAST = ListedPart((Announced("w", "float32", (1,)),))


def outcome(part, stagings, *, commit=False, state="serving", now=10):
    update = Update(5, ("a", "b"), timeout=100, deadline=100, parts=(part,), commit=commit)
    intent = Intent(epoch=5, update=update, group=replace(GROUP, id=4, members=("a", "b")))
    reports = {
        id: Report(id, "", state=state, epoch=5, staging=staging)
        for id, staging in stagings.items()
    }
    ended = outcomes.end_update(Snapshot(intent, reports, now))
    return ended and ended.outcome.result


@pytest.mark.parametrize(
    ("part", "staged", "result"),
    [(BROADCAST, 0, "failed"), (BROADCAST, 1, None), (CheckpointPart("path"), 0, None)],
)
def test_losing_a_worker_ends_only_a_broadcast_in_progress(part, staged, result):
    assert outcome(part, {"a": UpdateProgress(5, parts=staged)}) == result


def test_workers_that_read_different_bytes_roll_back():
    assert (
        outcome(
            CheckpointPart("path"),
            {id: UpdateProgress(5, 1, fingerprint=id) for id in "ab"},
            commit=True,
        )
        == "rejected"
    )


def test_stale_workers_take_only_a_complete_update():
    for tensors, result in ((1, "rejected"), (2, "committed")):
        stagings = {id: UpdateProgress(5, 1, tensors, 2, fingerprint="f") for id in "ab"}
        assert outcome(CheckpointPart("path"), stagings, commit=True, state="stale") == result


def test_progress_within_a_part_moves_the_deadline():
    stagings = {"a": UpdateProgress(5), "b": UpdateProgress(5, progressed_at=90)}
    assert [outcome(CheckpointPart("path"), stagings, now=now) for now in (150, 191)] == [
        None,
        "timed_out",
    ]


def test_only_a_process_that_trusts_redis_sets_the_ready_key():
    report = Report("a", "", state="serving", epoch=5)
    fleet = Snapshot(
        Intent(epoch=5, model=Model("m", "d")), {"a": report}, now=10, leases={"a": 50}
    )
    assert [
        rules.next_write(fleet, fleet.intent, report, 100, trusted).ready_until
        for trusted in (True, False)
    ] == [110, None]


def test_fleet_is_not_ready_while_vllm_joins_a_group():
    group = replace(GROUP, id=5, members=("a",), raw="{}")
    intent = Intent(epoch=5, model=Model("m", "d"), group=group)
    reports = [Report("a", "", state="serving", epoch=5, group=joined) for joined in (None, 5)]
    assert [rules.why_unready(intent, [report]) for report in reports] == ["updating", None]
