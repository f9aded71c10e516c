"""Random interleavings of a whole fleet's reads and writes (invariants 1 to 3, 7 and 8).

The rules, the changes and each worker's Member are the real ones. Redis is a model of the store's two
scripts, which test_store.py checks against the real server.
"""

import contextlib
from dataclasses import replace

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine_worker.membership.member import Member
from engine_worker.scheduling.scheduler import Scheduler
from readiness import changes, rules
from readiness.records import Intent, Model, Part, Report, UpdateProgress, WeightsId
from tests.support.model_store import ModelStore
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

LEASE, TIMEOUT = 1000, 3000
MODEL = Model("m", "d")
CHANGES = {
    "abort": lambda fleet: changes.pause(fleet, "abort", True),
    "wait": lambda fleet: changes.pause(fleet, "wait", True),
    "keep": lambda fleet: changes.pause(fleet, "keep", False),
    "resume": changes.resume,
    "update": lambda fleet: changes.update_from_disk(fleet, TIMEOUT, "path", None),
    "start": lambda fleet: changes.start_update(fleet, TIMEOUT),
    "part": lambda fleet: changes.add_part(fleet, None, Part("path")),
    "finish": lambda fleet: changes.finish_update(fleet, None, None, False),
    "cancel": lambda fleet: changes.cancel_update(fleet, None),
}
some = st.integers(0, 4)


class Process:
    def __init__(self, trust_at):
        self.known, self.trust_at = Intent(), trust_at
        self.pending = None  # planned from a read, and not yet written
        self.cut_off = False

    def offer(self, intent):
        if intent.epoch > self.known.epoch:
            self.known = intent

    def report(self):
        return None


class Worker(Process):
    def __init__(self, id, trust_at):
        super().__init__(trust_at)
        self.id, self.staging, self.keys = id, None, 0
        # An ex-member that comes back to an emptied Redis is one until the step in which it hears the news.
        self.rejoining = False
        self.member = Member(Scheduler(8, 100, 4, 8), MODEL, "boot", 4, lambda *_: None)

    def offer(self, intent):
        if intent.epoch > self.known.epoch:
            self.known = intent
            self.member.adopt(intent)

    def report(self):
        return replace(self.member.report(Report(self.id, "")), staging=self.staging)

    def between_steps(self, truth):
        weights = self.known.weights
        if self.staging and (self.staging.update, self.staging.fingerprint) == (
            weights.generation,
            weights.fingerprint,
        ):
            self.member.committed(weights)
        if self.staging and not (self.known.update and self.known.update.id == self.staging.update):
            self.staging = None
        self.member.settle()
        self.rejoining &= self.known != truth


class FleetMachine(RuleBasedStateMachine):
    @initialize()
    def found(self):
        self.redis = ModelStore(now=10_000)
        self.gateways, self.workers, self.ids = [Process(0), Process(0)], [], 0
        self.truth = Intent(
            epoch=1, model=MODEL, weights=WeightsId(fingerprint="boot")
        )  # the newest ever recorded
        self.redis.write(rules.Write("", self.truth))
        self.callers = []  # the intents whose callers still wait
        self.pause_returned, self.commit_returned = False, 0
        self.worker_joins()
        self.worker_joins()
        self.time_passes(6, engines_run=True)
        self.engine_runs(0, busy=True)

    def pick(self, index, among=None):
        among = among or self.workers + self.gateways
        return among[index % len(among)]

    def trusts(self, process, fleet):
        return (
            fleet.now >= max(process.trust_at, fleet.recovering_until)
            and fleet.intent.epoch >= process.known.epoch
        )

    def write(self, process, write):
        written = self.redis.write(write)
        if written and write.intent:
            if not write.recovering_until:
                assert write.intent.epoch > self.truth.epoch
                self.truth = write.intent
            process.offer(write.intent)
        self.ready_key_is_never_a_lie()  # also between the writes of one rule

    def half_cycle(self, process):
        if process.cut_off:
            return
        if write := process.pending:
            process.pending = None
            self.write(process, write)
            return
        known, fleet = process.known, self.redis.read()
        trusted = self.trusts(process, fleet)
        process.offer(fleet.intent)
        process.pending = rules.next_write(fleet, known, process.report(), LEASE, trusted)
        if isinstance(process, Worker) and process.id not in fleet.reports:
            process.member.absent_at = fleet.now
            process.rejoining |= fleet.intent != self.truth and process.known != self.truth
        if process is self.gateways[0] and trusted:
            self.callers = [intent for intent in self.callers if not self.answer(intent, fleet)]

    def answer(self, wanted, fleet):
        members = fleet.reports.values()
        if (
            wanted.pause
            and wanted.pause == fleet.intent.pause
            and rules.paused(fleet.intent, members)
        ):
            self.pause_returned = True
            return True
        if (
            wanted.update
            and wanted.update.id == fleet.intent.weights.generation
            and rules.applied(members, fleet.intent.epoch)
        ):
            self.commit_returned = wanted.update.id
            return True
        return False

    @rule(index=some)
    def process_reads_or_writes(self, index):
        self.half_cycle(self.pick(index))

    @rule(
        name=st.sampled_from(sorted(CHANGES)),
        gateway=st.integers(0, 1),
        caller_leaves=st.booleans(),
        beats=st.integers(0, 3),
    )
    def control_call(self, name, gateway, caller_leaves, beats=0):
        self.redis.now += 1
        process, fleet = self.gateways[gateway], self.redis.read()
        with contextlib.suppress(changes.Refused):
            if self.trusts(process, fleet) and (intent := CHANGES[name](fleet)) is not fleet.intent:
                self.write(process, rules.Write(fleet.revision, intent))
                self.pause_returned &= name != "resume"
                self.callers += [] if caller_leaves else [intent]
        self.time_passes(beats, engines_run=True)

    @precondition(lambda self: self.workers)
    @rule(index=some, fails=st.sampled_from([False] * 5 + [True]))
    def worker_stages_or_catches_up(self, index, fails):
        worker = self.pick(index, self.workers)
        update = worker.known.update
        if (
            update
            and worker.id in update.members
            and not (worker.staging and worker.staging.update != update.id)
        ):
            fingerprint = "new" if update.commit and not fails else None
            worker.staging = UpdateProgress(
                update.id, len(update.parts), 1, 1, 0, fingerprint, "bad" if fails else None
            )
        elif worker.known.model and not worker.member.current and not fails:
            worker.member.committed(worker.known.weights)

    @precondition(lambda self: self.workers)
    @rule(index=some, busy=st.booleans())
    def engine_runs(self, index, busy):
        worker = self.pick(index, self.workers)
        member, worker.keys = worker.member, worker.keys + 1
        submit = Submit(0, [[1]], [ChoiceStart(worker.keys, 0, 0, [])], Sampling(5))
        if not busy:
            member.end(list(member.scheduler.sequences), "stop")
        elif not member.refusal(submit):
            member.admit(member.hold("link", submit, 0))
        worker.between_steps(self.truth)

    @precondition(lambda self: len(self.workers) < 3)
    @rule()
    def worker_joins(self):
        self.ids += 1
        self.workers.append(Worker(f"w{self.ids}", self.redis.now + LEASE))

    @precondition(lambda self: self.workers)
    @rule(index=some)
    def worker_dies(self, index):
        self.workers.remove(self.pick(index, self.workers))

    @precondition(lambda self: self.workers)
    @rule(index=some)
    def worker_is_cut_off_or_returns(self, index):
        worker = self.pick(index, self.workers)
        worker.cut_off = not worker.cut_off

    @rule(a=some, b=some)
    def link_carries_the_intent(self, a, b):
        self.pick(a).offer(self.pick(b).known)

    @rule()
    def redis_loses_its_data(self):
        # Within the stated limit: a change survives if a reachable process holds it.
        self.gateways[1].offer(self.truth)
        self.redis = ModelStore(self.redis.now)
        for process in self.workers + self.gateways:
            process.trust_at, process.pending = self.redis.now + LEASE, None

    @rule(beats=st.sampled_from([1, 2, 6]), engines_run=st.booleans())
    def time_passes(self, beats, engines_run):
        for _ in range(beats):
            self.redis.now += LEASE // 5
            for process in self.workers + self.gateways:
                if engines_run and isinstance(process, Worker):
                    self.worker_stages_or_catches_up(self.workers.index(process), fails=False)
                    process.between_steps(self.truth)
                for _ in range(4):
                    self.half_cycle(process)

    @invariant()
    def ready_key_is_never_a_lie(self):
        fleet = self.redis.read()
        if fleet.ready_until:
            assert not self.truth.pause and not self.truth.update
            assert all(report.epoch == self.truth.epoch for report in fleet.reports.values())
            assert any(
                r.state == "serving" and r.generation == self.truth.weights.generation
                for r in fleet.reports.values()
            )

    @invariant()
    def members_keep_what_calls_promised(self):
        fleet = self.redis.read()
        for worker in self.workers:
            assert worker.member.applied <= worker.known.epoch == worker.member.intent.epoch
            # Until Redis has been written back, its list of members means nothing.
            if (
                worker.id in fleet.reports
                and fleet.intent == self.truth
                and fleet.now >= fleet.recovering_until
                and not worker.rejoining
                and worker.member.may_sample
            ):
                assert not self.pause_returned
                assert worker.member.weights.generation >= self.commit_returned

    def teardown(self):
        """Whatever has happened, the fleet can be made ready again."""
        if not hasattr(self, "redis"):
            return
        for worker in self.workers:
            worker.cut_off = False
        self.worker_joins()
        self.time_passes(12, engines_run=True)
        for name in ("cancel", "resume"):
            self.control_call(name, 0, caller_leaves=True)
        self.time_passes(3, engines_run=True)
        assert self.redis.read().ready_until


TestFleet = FleetMachine.TestCase
TestFleet.settings = settings(
    max_examples=150,
    phases=[Phase.generate],
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
)
