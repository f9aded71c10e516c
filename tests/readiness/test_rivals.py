"""Broadcasts that carry no update's id never mix two trainers' tensors."""

from dataclasses import replace

import pytest

from readiness.changes import Snapshot, groups, outcomes, updates
from readiness.records import (
    Announced,
    CheckpointPart,
    ForeignPart,
    Group,
    Intent,
    Joined,
    ListedPart,
    Model,
    Report,
    TransferProtocol,
)
from readiness.refusals import Conflict

TIMEOUT = 1000
TENSORS = (Announced("w", "float32", (1,)),)


class Fleet:
    """Its one worker joins every group at once."""

    def __init__(self):
        worker = Report("w", "", state="serving")
        self.snapshot = Snapshot(Intent(epoch=1, model=Model("m", "d")), {"w": worker}, now=10)

    def record(self, change, *arguments):
        intent = change(self.snapshot, *arguments)
        worker = replace(
            self.snapshot.reports["w"],
            group=intent.group and intent.group.id,
            named_groups=tuple(Joined(group.id) for group in intent.named_groups),
        )
        self.snapshot = Snapshot(intent, {"w": worker}, self.snapshot.now + 1)
        return intent

    def form_group(self, name=None):
        protocol = name and TransferProtocol("sglang", name=name)
        return self.record(
            groups.set_group,
            Group(
                master_address="host",
                master_port=1,
                rank_offset=1,
                world_size=2,
                backend="gloo",
                protocol=protocol,
            ),
        )

    def start(self):
        return self.record(updates.start_update, TIMEOUT)

    def send(self, part):
        return self.record(updates.add_part, None, part)

    def broadcast(self, name=None):
        return self.send(ForeignPart("apart", TENSORS, name) if name else ListedPart(TENSORS))


@pytest.mark.parametrize("groups", [[None, None], ["stage 0", "stage 1"]])
@pytest.mark.parametrize("parts_before_dying", [0, 1])
def test_a_restarted_trainer_broadcasts_many_parts(groups, parts_before_dying):
    fleet = Fleet()
    for count in (parts_before_dying, 2):
        for name in groups:
            fleet.form_group(name)
        fleet.start()
        for name in groups[:count]:
            fleet.broadcast(name)
    update = fleet.record(updates.finish_update, None, None, False).update
    assert (update.commit, len(update.parts)) == (True, 2)


def test_a_trainer_whose_update_timed_out_may_still_send_its_half():
    fleet = Fleet()
    fleet.start()
    fleet.snapshot = replace(fleet.snapshot, now=fleet.snapshot.now + 2 * TIMEOUT)
    assert fleet.record(outcomes.end_update).outcome.result == "timed_out"
    fleet.start()
    fleet.send(CheckpointPart("/half-of-one"))
    with pytest.raises(Conflict, match="update_id"):
        fleet.send(CheckpointPart("/half-of-another"))


def test_a_second_trainers_group_ends_the_update_that_the_first_has_half_sent():
    fleet = Fleet()
    fleet.form_group()
    fleet.start()
    fleet.broadcast()
    assert fleet.form_group().outcome.result == "cancelled"
    with pytest.raises(Conflict, match="no update is open"):
        fleet.broadcast()


def test_two_trainers_groups_and_folders_share_no_update():
    fleet = Fleet()
    for name in "AB":
        fleet.form_group(name)
        fleet.start()
    fleet.broadcast("A")
    with pytest.raises(Conflict, match="update_id"):
        fleet.broadcast("B")
    with pytest.raises(Conflict, match="update_id"):
        fleet.send(CheckpointPart("folder"))


def test_a_rival_is_forgotten_when_its_own_update_would_have_timed_out():
    fleet = Fleet()
    fleet.start()
    fleet.start()
    fleet.snapshot = replace(fleet.snapshot, now=fleet.snapshot.now + TIMEOUT)
    fleet.record(updates.cancel_update, fleet.snapshot.intent.update.id)
    fleet.start()
    fleet.send(CheckpointPart("first"))
    assert len(fleet.send(CheckpointPart("second")).update.parts) == 2
