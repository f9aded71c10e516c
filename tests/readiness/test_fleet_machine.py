"""Random interleavings of a whole fleet's reads and writes (invariants 1 to 3 and 7 to 11).

Each process's FleetView, each worker's Member, the rules and the conditions that control calls wait
for are the real ones. Redis is a model of the store's scripts, which test_store.py checks against
the real server.
"""

import contextlib
import copy
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.api.control import conditions
from readiness import rules
from readiness.changes import adapters, outcomes, pauses, preparations, recovery, sleep, updates
from readiness.records import (
    AdapterLoad,
    CheckpointPart,
    Intent,
    MemoryState,
    UpdateProgress,
    WeightsId,
)
from readiness.refusals import ControlError, Unavailable
from tests.readiness.stepped_processes import LEASE, MODEL, Gateway, Worker
from tests.support.machines import machine_settings
from tests.support.model_store import ModelStore
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

pytestmark = pytest.mark.slow

TIMEOUT = 3000
CHANGES = {
    "abort": lambda fleet: pauses.pause(fleet, "abort", True),
    "wait": lambda fleet: pauses.pause(fleet, "wait", True),
    "keep": lambda fleet: pauses.pause(fleet, "keep", False),
    "resume": pauses.resume,
    "update": lambda fleet: updates.update_from_disk(fleet, TIMEOUT, "path", None),
    "start": lambda fleet: updates.start_update(fleet, TIMEOUT),
    "part": lambda fleet: updates.add_part(fleet, None, CheckpointPart("path")),
    "finish": lambda fleet: updates.finish_update(fleet, None, None, False),
    "cancel": lambda fleet: updates.cancel_update(fleet, None),
    "release": lambda fleet: sleep.fall_asleep(fleet, None, True, 0),
    "sleep 1": lambda fleet: sleep.fall_asleep(fleet, "wait", True, 1),
    "sleep 2": lambda fleet: sleep.fall_asleep(fleet, "keep", True, 2),
    "wake weights": partial(sleep.wake_up, kv_cache=False, weights=True, resumes=False),
    "wake": partial(sleep.wake_up, kv_cache=True, weights=True, resumes=True),
}
some = st.integers(0, 4)
adapter_names = st.sampled_from(["a", "b"])


def changes_what_is_served(before, after):
    """Anything does but a change of adapters in which no name in use gets another one."""
    of_adapters = ["adapters", "adapter_loads", "unloaded_adapters", "adapters_epoch"]
    unchanged = {name: getattr(before, name) for name in [*of_adapters, "epoch", "awaited_epoch"]}
    if after.adapters_epoch == before.adapters_epoch or replace(after, **unchanged) != before:
        return True
    return any(before.adapter_named(new.name) not in (None, new) for new in after.adapters)


class FleetMachine(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.redis = ModelStore(now=10_000)
        self.gateways = [Gateway(self) for _ in range(2)]
        self.workers = []
        self.workers_started = 0
        # The newest intent that was ever recorded.
        self.truth = Intent(epoch=1, model=MODEL, weights=WeightsId(fingerprint="boot"))
        self.redis.write(rules.Write("", self.truth))
        self.withdrawn_at = 1  # the last epoch that had to withdraw readiness
        self.loaders = {}  # the loads whose callers wait, with the intent that has ended each
        self.load_returned = {}  # the generation of the last one to return, by name
        self.saved = None
        self.rollout = None  # the preparation that a caller means to commit
        self.callers = []  # the intents whose callers still wait
        self.pause_returned = False
        self.commit_returned = 0
        self.gave_back = {}  # the state that the last sleep to return promised, by worker
        self.worker_joins()
        self.worker_joins()
        self.time_passes(7, engines_run=True)
        self.engine_runs(0, busy=True)

    def pick(self, index, among=None):
        among = among or self.workers + self.gateways
        return among[index % len(among)]

    def write(self, write):
        before = (self.redis.intent, self.redis.ready_until)
        written = self.redis.write(write)
        if write.preparation:
            assert (self.redis.intent, self.redis.ready_until) == before
        if written and write.intent and not write.recovering_until:
            assert write.intent.epoch > self.truth.epoch
            self.check_new_adapters(write.intent)
            if changes_what_is_served(self.truth, write.intent):
                self.withdrawn_at = write.intent.epoch
            else:
                assert self.redis.ready_until == before[1]
            self.truth = write.intent
        elif written and write.intent and write.intent.epoch > self.truth.epoch:
            self.truth = write.intent
            self.withdrawn_at = write.intent.epoch
        self.pause_returned &= self.truth.pause is not None
        self.gave_back = {
            id: min(memory, self.truth.memory) for id, memory in self.gave_back.items()
        }
        self.ready_key_is_never_a_lie()  # also between the writes of one rule
        return written

    def check_new_adapters(self, intent):
        """Every member has prepared the very adapter that is committed."""
        members = self.redis.read().reports
        for adapter in set(intent.adapters) - set(self.truth.adapters):
            assert members
            for worker in self.workers:
                if worker.id in members:
                    assert worker.adapters.with_fingerprint(adapter.fingerprint)

    def go_on(self, process):
        process.go_on()
        if process is self.gateways[0] and not process.in_a_cycle:
            self.callers = [intent for intent in self.callers if not self.is_answered(intent)]
            for load in list(self.loaders):
                self.answer_loader(load)

    def answer_loader(self, load):
        view = self.gateways[0].view
        if not self.loaders[load] and view.meets(partial(conditions.load_has_ended, load)):
            self.loaders[load] = view.snapshot.intent
        ended = self.loaders[load]
        if ended and view.meets(partial(conditions.is_applied, ended)):
            del self.loaders[load]
            adapter = ended.adapter_named(load.name)
            if adapter and adapter.generation == load.id:
                self.load_returned[load.name] = load.id

    def is_answered(self, recorded):
        meets = self.gateways[0].view.meets
        with contextlib.suppress(ControlError):
            if recorded.pause and meets(partial(conditions.pause_or_resume_holds, recorded)):
                return self.close_pause() and self.has_fallen_asleep(recorded)
        with contextlib.suppress(ControlError):
            update = recorded.update
            if update and meets(partial(conditions.update_has_committed, update.id)):
                self.commit_returned = update.id
                return True
        return False

    def close_pause(self):
        """As the control service does, once every member is frozen."""
        if self.gateways[0].view.snapshot.intent.finishing:
            self.gateways[0].record(pauses.close_wait_pause)
            return False
        self.pause_returned = self.truth.pause is not None
        return True

    def has_fallen_asleep(self, recorded):
        view = self.gateways[0].view
        if not recorded.memory:
            return True
        if not view.meets(partial(conditions.sleep_or_wake_holds, recorded)):
            return False
        if view.snapshot.intent == self.truth:
            self.gave_back = dict.fromkeys(view.snapshot.reports, recorded.memory)
        return True

    @rule(index=some)
    def process_reads_or_writes(self, index):
        self.go_on(self.pick(index))

    @rule(
        name=st.sampled_from(sorted(CHANGES)),
        gateway=st.integers(0, 1),
        caller_leaves=st.booleans(),
        heartbeats=st.integers(0, 3),
    )
    def control_call(self, name, gateway, caller_leaves, heartbeats=0):
        self.redis.now += 1
        before = self.truth
        with contextlib.suppress(ControlError):
            recorded = self.gateways[gateway].record(CHANGES[name])
            if recorded != before and not caller_leaves:
                self.callers.append(recorded)
        self.time_passes(heartbeats, engines_run=True)

    @precondition(lambda self: self.workers)
    @rule(index=some, fails=st.sampled_from([False] * 5 + [True]))
    def worker_stages_or_catches_up(self, index, fails):
        worker = self.pick(index, self.workers)
        intent = worker.view.intent
        update = intent.update
        takes_part = update and worker.id in update.members
        member = worker.member
        if takes_part and not worker.staging and not member.has_staging:
            if member.why_no_staging:
                worker.staging = UpdateProgress(update.id, error=member.why_no_staging)
        elif takes_part and worker.staging and worker.staging.error:
            pass
        elif takes_part and (not worker.staging or worker.staging.update == update.id):
            worker.staging = UpdateProgress(
                update.id,
                parts=len(update.parts),
                tensors=1,
                total=1,
                fingerprint="new" if update.commit and not fails else None,
                error="bad" if fails else None,
            )
        elif member.needs_weights and not fails:
            worker.commit(intent.weights)
        elif due := worker.due_preparation():
            # Each worker would find the hub's branch at a commit of its own.
            worker.preparing = UpdateProgress(
                due.id,
                revision=due.revision if due.pinned else worker.id,
                fingerprint=f"at {due.revision}" if due.pinned and not fails else None,
                error="bad" if fails else None,
            )

    @rule(name=adapter_names, gateway=st.integers(0, 1), heartbeats=st.integers(0, 3))
    def an_adapter_is_loaded(self, name, gateway, heartbeats):
        self.redis.now += 1
        load = AdapterLoad(name=name, source="folder")
        begin = partial(adapters.begin_load, load=load, timeout=TIMEOUT, may_replace=True)
        with contextlib.suppress(ControlError):
            self.loaders[self.gateways[gateway].record(begin).adapter_loads[-1]] = None
        self.time_passes(heartbeats, engines_run=True)

    @precondition(lambda self: self.truth.adapters or self.truth.adapter_loads)
    @rule(name=adapter_names, heartbeats=st.integers(0, 1))
    def an_adapter_is_unloaded(self, name, heartbeats):
        with contextlib.suppress(ControlError):
            self.gateways[1].record(partial(adapters.unload, name=name))
        self.time_passes(heartbeats, engines_run=True)

    @precondition(lambda self: self.workers and self.truth.adapter_loads)
    @rule(index=some, folder_holds=st.sampled_from(["the adapter", "another", None]))
    def worker_reads_an_adapters_folder(self, index, folder_holds):
        worker = self.pick(index, self.workers)
        worker.view.learn(self.truth)
        worker.get_adapters(self.workers, folder_holds)

    @rule(path=st.sampled_from(["path", "other"]), heartbeats=st.integers(0, 3))
    def a_rollout_begins(self, path, heartbeats=0):
        with contextlib.suppress(ControlError):
            begin = partial(preparations.begin, paths=(path,))
            self.rollout = self.gateways[0].record_preparation(begin)
        self.time_passes(heartbeats, engines_run=True)

    @precondition(lambda self: self.rollout)
    @rule()
    def the_rollout_goes_on(self):
        self.try_to_commit_the_rollout()

    def try_to_commit_the_rollout(self):
        """As the gateway does. Returns why it was refused, if it was."""
        gateway = self.gateways[0]
        fleet = self.redis.read()
        rollout = self.rollout
        try:
            if preparations.is_lost(fleet, rollout):
                gateway.record_preparation(lambda _: rollout)
                return None
            commit = partial(
                preparations.commit, timeout=TIMEOUT, preparation=rollout, version=None
            )
            recorded = gateway.record(commit)
        except ControlError as refusal:
            self.rollout = rollout if isinstance(refusal, Unavailable) else None
            return refusal.code
        if recorded.update:
            # The update waits for no worker that could have prepared and hasn't.
            for id in recorded.update.members:
                report = fleet.reports[id]
                assert report.cut_off or report.preparing.update == rollout.id
                assert report.cut_off or report.preparing.fingerprint
            self.callers.append(recorded)
            self.rollout = None
        return None

    @precondition(lambda self: self.redis.preparation)
    @rule()
    def the_preparation_is_cancelled(self):
        with contextlib.suppress(ControlError):
            self.gateways[1].record_preparation(preparations.cancel)

    @precondition(lambda self: self.workers)
    @rule(index=some)
    def a_trainer_fills_or_frees_a_gpu(self, index):
        worker = self.pick(index, self.workers)
        worker.gpu_is_full = not worker.gpu_is_full

    @precondition(lambda self: self.workers)
    @rule(index=some, busy=st.booleans(), moved=st.booleans(), adapter=adapter_names)
    def engine_runs(self, index, busy, moved=False, adapter=None):
        worker = self.pick(index, self.workers)
        member = worker.member
        worker.keys += 1
        starts = [ChoiceStart(worker.keys, 0, 0, [])]
        submit = Submit(0, [[1]], starts, Sampling(5), continuation=moved)
        if adapter in member.queue.adapters:
            submit.adapter = adapter
        if not busy:
            member.end(list(member.queue.sequences), "stop")
        elif not member.refusal(submit):
            member.admit(member.hold("link", submit, 0), moved=moved)
        worker.between_steps(self.truth)

    @precondition(lambda self: len(self.workers) < 3)
    @rule()
    def worker_joins(self):
        self.workers_started += 1
        self.workers.append(Worker(self, f"w{self.workers_started}"))

    @precondition(lambda self: self.workers)
    @rule(index=some)
    def worker_dies(self, index):
        worker = self.pick(index, self.workers)
        self.workers.remove(worker)
        for gateway in self.gateways:
            gateway.links.pop(worker.id, None)

    @precondition(lambda self: self.workers)
    @rule(index=some, gateway=st.integers(0, 1), alive=st.sampled_from([True, True, False]))
    def link_brings_a_report_or_dies(self, index, gateway, alive):
        worker = self.pick(index, self.workers)
        links = self.gateways[gateway].links
        links.pop(worker.id, None)
        # A worker that hears nothing from a gateway closes the link, so the two share an intent.
        if alive and worker.view.intent == self.truth:
            self.gateways[gateway].view.learn(worker.view.intent)
            links[worker.id] = worker.own_report()

    @precondition(lambda self: self.workers)
    @rule(index=some)
    def worker_is_cut_off_or_returns(self, index):
        worker = self.pick(index, self.workers)
        worker.cut_off = not worker.cut_off

    @rule(a=some, b=some)
    def link_carries_the_intent(self, a, b):
        self.pick(a).view.learn(self.pick(b).view.intent)

    @rule()
    def redis_loses_its_data(self):
        # This stays within the stated limit: a change survives if a reachable process holds it.
        self.gateways[1].view.learn(self.truth)
        self.redis = ModelStore(self.redis.now)
        self.everyone_loses_redis()

    def everyone_loses_redis(self):
        for process in self.workers + self.gateways:
            process.lose_redis()
        for gateway in self.gateways:
            gateway.links.clear()

    @rule()
    def redis_saves_a_snapshot(self):
        self.saved = copy.deepcopy(self.redis)

    @precondition(lambda self: self.saved)
    @rule(newcomer_reads_first=st.booleans(), change=st.sampled_from(["cancel", "reset"]))
    def redis_goes_back_in_time(self, newcomer_reads_first, change):
        for process in self.workers + self.gateways[1:]:
            process.view.learn(self.truth)
        now = self.redis.now
        self.redis = copy.deepcopy(self.saved)
        self.redis.now = now + LEASE  # it was down for so long, and its leases have run out
        self.everyone_loses_redis()
        if newcomer_reads_first:
            # It knows no better, and records a change on top of the past, with a new epoch.
            past = self.redis.read()
            ended = outcomes.end_update(past) if change == "cancel" else None
            fork = ended or pauses.reset_prefix_cache(past)
            self.redis.write(rules.Write(past.revision, fork))
            if not recovery.undoes(fork, self.truth):
                self.truth = fork
                self.withdrawn_at = fork.epoch
        weights = self.truth.weights.generation
        pause = (self.truth.pause, self.truth.sleep)
        loaded = self.truth.adapters
        self.time_passes(1, engines_run=False)
        restored = self.redis.intent
        assert restored.adapters == loaded
        assert (restored.weights.generation, (restored.pause, restored.sleep)) == (weights, pause)

    @rule(heartbeats=st.sampled_from([1, 2, 6]), engines_run=st.booleans())
    def time_passes(self, heartbeats, engines_run):
        for _ in range(heartbeats):
            self.redis.now += LEASE // 5
            for index, worker in enumerate(self.workers):
                if engines_run:
                    self.worker_stages_or_catches_up(index, fails=False)
                    worker.get_adapters(self.workers)
                    worker.between_steps(self.truth)
                for _ in range(4):
                    self.go_on(worker)
            for gateway in self.gateways:
                for _ in range(4):
                    self.go_on(gateway)

    @invariant()
    def ready_key_is_never_a_lie(self):
        fleet = self.redis.read()
        if fleet.ready_until:
            assert not self.truth.pause and not self.truth.update
            assert all(report.epoch >= self.withdrawn_at for report in fleet.reports.values())
            assert any(
                report.state == "serving" and report.generation == self.truth.weights.generation
                for report in fleet.reports.values()
            )

    @invariant()
    def members_keep_what_calls_promised(self):
        fleet = self.redis.read()
        # Until Redis has been written back, its list of members means nothing.
        redis_is_whole = fleet.intent == self.truth and fleet.now >= fleet.recovering_until
        for worker in self.workers:
            member = worker.member
            assert member.applied <= worker.view.intent.epoch == member.intent.epoch
            is_member = redis_is_whole and worker.id in fleet.reports and not worker.rejoining
            if is_member and member.may_sample:
                assert not self.pause_returned
                assert member.weights.generation >= self.commit_returned
                for adapter in worker.adapters_in_use():
                    is_loaded = self.truth.adapter_named(adapter.name)
                    returned = self.load_returned.get(adapter.name, 0) if is_loaded else 0
                    assert adapter.generation >= returned

    @invariant()
    def a_generation_is_the_same_adapter_on_every_worker(self):
        fingerprints = {each.generation: each.fingerprint for each in self.truth.adapters}
        for worker in self.workers:
            for adapter in worker.adapters_in_use():
                assert adapter.weights == fingerprints.get(adapter.generation, adapter.weights)

    @invariant()
    def sleep_gives_memory_back_and_nothing_runs_without_it(self):
        assert self.truth.pause or not self.truth.sleep
        for worker in self.workers:
            assert worker.memory >= self.gave_back.get(worker.id, MemoryState.AWAKE)
            if worker.member.may_sample:
                assert worker.memory == MemoryState.AWAKE
            if worker.own_report().state == "serving":
                assert worker.holds_weights

    def teardown(self):
        """Whatever has happened, the fleet can be made ready again."""
        if not hasattr(self, "redis"):
            return
        for worker in self.workers:
            worker.cut_off = False
            worker.gpu_is_full = False
        self.worker_joins()
        self.time_passes(12, engines_run=True)
        for name in ("cancel", "wake"):
            self.control_call(name, 0, caller_leaves=True)
        self.time_passes(7 if self.truth.sleep else 3, engines_run=True)
        assert self.redis.read().ready_until
        self.a_rollout_outlasts_a_death_a_newcomer_and_the_loss_of_redis()
        self.a_swap_outlasts_them_too()

    def a_rollout_outlasts_a_death_a_newcomer_and_the_loss_of_redis(self):
        generation = self.truth.weights.generation
        self.a_rollout_begins("last", heartbeats=1)
        assert self.redis.read().ready_until
        self.worker_dies(0)
        self.worker_joins()
        self.redis_loses_its_data()
        for _ in range(20):
            self.time_passes(1, engines_run=True)
            if self.rollout:
                assert self.try_to_commit_the_rollout() in (None, "starting")
        assert self.truth.weights.generation > generation
        assert self.truth.weights.sources == ("last",)
        assert self.redis.read().ready_until

    def a_swap_outlasts_them_too(self):
        self.an_adapter_is_loaded("a", 0, heartbeats=3)
        self.engine_runs(1, busy=True, adapter="a")
        self.an_adapter_is_loaded("a", 0, heartbeats=0)
        (swap,) = self.truth.adapter_loads
        self.worker_joins()
        self.worker_dies(0)
        self.redis_loses_its_data()
        self.time_passes(9, engines_run=True)
        assert self.load_returned["a"] == swap.id
        self.members_keep_what_calls_promised()
        for worker in self.workers:
            assert worker.member.queue.adapters["a"].generation == swap.id
        assert self.redis.read().ready_until


TestFleet = FleetMachine.TestCase
TestFleet.settings = machine_settings(examples=150, steps=50)
