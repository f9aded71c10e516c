"""Two trainers call in any order, and lose replies. A commit holds one trainer's whole model.

The changes and the rules are the real ones. Each trainer sends its update's id, and its group's.
"""

import contextlib
from dataclasses import dataclass, replace

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from readiness.changes import Snapshot, groups, outcomes, updates
from readiness.records import (
    Announced,
    CheckpointPart,
    Group,
    Intent,
    ListedPart,
    Model,
    Report,
    UpdateProgress,
)
from readiness.refusals import Conflict
from tests.support.machines import machine_settings

TIMEOUT = 1000
HALVES = ("first", "second")
trainers = st.sampled_from("AB")


@dataclass
class Trainer:
    name: str
    update_id: int | None = None
    group_id: int | None = None
    halves_sent: int = 0


class TwoTrainers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        # For a worker that is cut off from Redis, the intent keeps each list of tensors.
        worker = Report("w", "", state="serving", cut_off=True)
        self.fleet = Snapshot(Intent(epoch=1, model=Model("m", "d")), {"w": worker}, now=10)
        self.trainers = {name: Trainer(name) for name in "AB"}
        self.staged = {}  # by update: whose tensors the worker got, and which half

    def record(self, change, *arguments):
        """The worker then does all that the new intent asks."""
        intent = change(self.fleet, *arguments)
        update = intent.update
        progress = None
        if update:
            staged = self.staged.setdefault(update.id, [])
            for part in update.parts[len(staged) :]:
                # A broadcast brings the tensors of whoever leads the group.
                if isinstance(part, CheckpointPart):
                    sent = part.path
                else:
                    sent = f"{intent.group.master_address}/{part.tensors[0].name}"
                staged.append(tuple(sent.split("/")))
            fingerprint = "f" if update.commit else None
            progress = UpdateProgress(update.id, len(staged), fingerprint=fingerprint)
        group = intent.group.id if intent.group else None
        report = replace(self.fleet.reports["w"], epoch=intent.epoch, staging=progress, group=group)
        self.fleet = Snapshot(intent, {"w": report}, self.fleet.now + 1)
        return intent

    @rule(
        name=trainers, broadcasts=st.booleans(), reply_lost=st.booleans(), calls=st.integers(1, 3)
    )
    def trainer_goes_on(self, name, broadcasts, reply_lost, calls):
        try:
            for _ in range(calls):
                self.next_call(self.trainers[name], broadcasts, reply_lost)
        except Conflict:
            self.trainer_gives_up(name)

    def next_call(self, trainer, broadcasts, reply_lost):
        if trainer.update_id is None:
            started = self.record(updates.start_update, TIMEOUT)
            trainer.update_id = None if reply_lost else started.update.id
        elif trainer.halves_sent == len(HALVES):
            self.record(updates.finish_update, trainer.update_id, trainer.name, False)
        elif broadcasts and trainer.group_id is None:
            self.form_group(trainer, trainer.update_id)
        else:
            half = HALVES[trainer.halves_sent]
            part = CheckpointPart(f"{trainer.name}/{half}")
            if broadcasts:
                part = ListedPart((Announced(half, "float32", (1,)),))
            self.record(updates.add_part, trainer.update_id, part, trainer.group_id)
            trainer.halves_sent += broadcasts or not reply_lost

    def form_group(self, trainer, update_id):
        request = Group(
            master_address=trainer.name, master_port=1, rank_offset=1, world_size=2, backend="gloo"
        )
        trainer.group_id = self.record(groups.set_group, request, update_id).group.id

    @rule(name=trainers)
    def trainer_forms_a_group_ahead_of_its_update(self, name):
        self.form_group(self.trainers[name], None)

    @rule(name=trainers)
    def trainer_gives_up(self, name):
        own_id = self.trainers[name].update_id
        self.trainers[name] = Trainer(name)
        before = self.fleet.intent.update
        if own_id:
            with contextlib.suppress(Conflict):
                self.record(updates.cancel_update, own_id)
        if before and before.id != own_id:
            assert self.fleet.intent.update == before

    @rule(waited=st.sampled_from([0, 0, 0, 2 * TIMEOUT]))
    def update_ends_if_due(self, waited):
        self.fleet = replace(self.fleet, now=self.fleet.now + waited)
        self.record(lambda fleet: outcomes.end_update(fleet) or fleet.intent)

    @invariant()
    def an_update_has_one_owner(self):
        first, second = self.trainers.values()
        assert first.update_id is None or first.update_id != second.update_id
        for staged in self.staged.values():
            assert len({sender for sender, _ in staged}) <= 1

    @invariant()
    def a_commit_is_the_whole_model_of_the_trainer_that_it_names(self):
        weights = self.fleet.intent.weights
        if weights.generation:
            whole = {(weights.version, half) for half in HALVES}
            assert set(self.staged[weights.generation]) == whole


TestTwoTrainers = TwoTrainers.TestCase
TestTwoTrainers.settings = machine_settings(examples=150, steps=30)
