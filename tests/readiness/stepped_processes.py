"""Gateways and workers without I/O, which the fleet's state machine moves one write at a time."""

import contextlib
import types
from dataclasses import replace

from engine_worker.membership.member import Member
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.updates.held_adapters import HeldAdapters, PreparedAdapter
from engine_worker.updates.preparing import due_preparation
from readiness.records import AdapterAttempt, AdapterLoad, MemoryState, Model, Report, WeightsId
from readiness.view import Bystander, FleetView, Trust

LEASE = 1000
MODEL = Model("m", "d")


@types.coroutine
def let_others_run():
    yield


def run_to_its_end(coroutine):
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        return end.value


class Connection:
    """One process's way to Redis. Each write waits for its turn, so that others can come first."""

    def __init__(self, machine, process):
        self._machine = machine
        self._process = process

    async def read(self):
        fleet = self._machine.redis.read()
        self._process.note_read(fleet, self._machine.truth)
        return fleet

    async def write(self, write):
        await let_others_run()
        return self._machine.write(write)


class Process(Bystander):
    def __init__(self, machine, fresh_redis):
        trust = Trust(LEASE / 1000, fresh_redis=fresh_redis, clock=lambda: machine.redis.now / 1000)
        self.view = FleetView(Connection(machine, self), trust, listener=self)
        self.cut_off = False
        self._cycle = None

    @property
    def in_a_cycle(self):
        return self._cycle is not None

    def note_read(self, fleet, truth):
        pass

    def go_on(self):
        """Run the view's cycle up to its next write, or to its end."""
        if self.cut_off:
            return
        self._cycle = self._cycle or self.view.cycle()
        try:
            self._cycle.send(None)
        except StopIteration:
            self._cycle = None

    def lose_redis(self):
        """The write that is on its way fails."""
        error = ConnectionError("Redis has restarted")
        if self._cycle:
            with contextlib.suppress(StopIteration):
                self._cycle.throw(error)
        self._cycle = None
        self.view.lose_redis(error)

    def record(self, change):
        return run_to_its_end(self.view.record(change))

    def record_preparation(self, change):
        return run_to_its_end(self.view.record_preparation(change))


class Gateway(Process):
    def __init__(self, machine):
        super().__init__(machine, fresh_redis=True)
        self.links = {}  # the last report that each live link has brought

    def linked_reports(self):
        return list(self.links.values())


class Worker(Process):
    def __init__(self, machine, id):
        super().__init__(machine, fresh_redis=False)
        self.id = id
        self.staging = None
        self.preparing = None
        self.keys = 0
        self.last_report = Report(id, "")
        # An ex-member that comes back to an emptied Redis is a member again, until the step in
        # which it hears of the intent.
        self.rejoining = False
        # What its engine really has.
        self.memory = MemoryState.AWAKE
        self.holds_weights = True
        self.gpu_is_full = False
        self.adapters = HeldAdapters(max_loras=2, max_rank=8)
        queue = Scheduler(MemoryPlan(8), 100, 4, 8)
        self.member = Member(queue, MODEL, "boot", 4, lambda *_: None, adapters=self.adapters)

    def own_report(self):
        report = self.member.report(Report(self.id, "", cut_off=self.cut_off))
        report = replace(
            report, staging=self.staging, preparing=self.preparing, serial=self.last_report.serial
        )
        if report != self.last_report:
            self.last_report = replace(report, serial=report.serial + 1)
        return self.last_report

    def on_intent(self, intent):
        before = self.member.intent
        assert intent.weights.generation >= before.weights.generation
        assert intent.pause_epoch >= before.pause_epoch
        for adapter in intent.adapters:
            assert adapter.generation >= (before.adapter_named(adapter.name) or adapter).generation
        self.member.adopt(intent)

    def on_read(self):
        self.member.note_snapshot(self.own_report(), self.view.snapshot, self.view.trusted)

    def note_read(self, fleet, truth):
        if self.id not in fleet.reports:
            self.rejoining |= fleet.intent != truth and self.view.intent != truth

    def due_preparation(self):
        return due_preparation(self, self.view)  # as a target, it needs only its `member`

    def get_adapters(self, peers, folder_holds="the adapter"):
        """With None, the folder is gone. It always is by the time that a late worker looks."""
        for wanted in self.adapters.still_wanted(self.view.intent):
            if isinstance(wanted, AdapterLoad):
                generation = wanted.id
                fingerprint = folder_holds and f"{folder_holds} of {generation}"
                prepared = fingerprint and PreparedAdapter(fingerprint, None, fingerprint, None)
            else:
                generation = wanted.generation
                copies = (peer.adapters.with_fingerprint(wanted.fingerprint) for peer in peers)
                prepared = next(filter(None, copies), None)
            if prepared:
                self.adapters.add(generation, prepared)
            else:
                self.adapters.add_failure(wanted, AdapterAttempt(generation, error="gone"))

    def adapters_in_use(self):
        queue = self.member.queue
        of_sequences = [each.adapter for each in queue.sequences.values() if each.adapter]
        return [*queue.adapters.values(), *of_sequences]

    def between_steps(self, truth):
        intent = self.view.intent
        due = self.due_preparation()
        if self.preparing and (not due or due.id != self.preparing.update):
            self.preparing = None
        if self.staging:
            staged = WeightsId(self.staging.update, fingerprint=self.staging.fingerprint)
            if staged.same_tensors(intent.weights):
                self.commit(intent.weights)
            if not intent.update or intent.update.id != self.staging.update:
                self.staging = None
        self.member.settle(can_report=not self.cut_off)
        self.rejoining &= intent != truth
        memory = self.member.take_due_memory(staging_in_use=bool(self.staging or self.preparing))
        if memory is not None:
            self.change_memory(memory)

    def commit(self, weights):
        assert self.memory <= MemoryState.NO_KV_CACHE
        self.holds_weights = True
        self.member.committed(weights)

    def change_memory(self, memory):
        assert not self.member.queue.kv_blocks_used
        if memory < self.memory and self.gpu_is_full:
            self.member.memory.end_change("out of memory")
            return
        self.memory = memory
        self.holds_weights &= memory != MemoryState.NO_WEIGHTS
        self.member.memory.end_change(None)
