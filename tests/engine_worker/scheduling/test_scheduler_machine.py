"""Random interleavings of submits, aborts, steps, pauses and commits (invariants 2 and 4 to 8)."""

from collections import Counter, deque
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from engine_worker.membership.member import Member
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.step import BLOCK_SIZE
from readiness.changes import Snapshot, pauses
from readiness.records import Intent, Model, WeightsId
from tests.support.machines import machine_settings
from tests.support.toy_engine import ToyEngine, token_after
from tidegate.protocol.commands import SOLE_CALLER, Caller, ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

MODEL = Model("m", "d")
BLOCKS, MAX_SEQS, BUDGET = 7, 3, 24
CALLERS = [SOLE_CALLER, Caller("light"), Caller("heavy", weight=3)]
# The most tokens that a batch can go on to compute, once its sequences have started.
BATCH_TOKENS = MAX_SEQS * (48 + 40)
# Few stems, so that prompts share prefixes.
prompts = st.builds(
    lambda stem, size, last: [stem] * size + [last],
    st.integers(0, 1),
    st.sampled_from([0, 14, 15, 31, 47]),
    st.integers(0, 2),
)
# A stop token ends a sequence with its next step in flight, and a penalty needs each token first.
SAMPLING_EXTRAS = [{}, {"stop_token_ids": [3]}, {"presence_penalty": 1.0}]


class WorkerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(BLOCKS, 1000, MAX_SEQS, BUDGET)
        self.member = Member(self.scheduler, MODEL, "", 12, self.on_end)
        self.member.adopt(Intent(epoch=1, model=MODEL))
        self.member.settle()
        self.engine = ToyEngine()
        self.open = {}  # the tokens of each accepted choice that has had no terminal result
        self.oldest_kv = {}  # the oldest generation whose KV each choice may read
        self.asked_to_keep_kv = False
        self.keys = 0
        self.in_flight = deque()
        self.most_in_flight = 1
        self.pause_returned = False
        self.served = Counter()  # each caller's tokens, divided by its weight
        self.least_leads = {}  # of each other caller over one that waits, since it began to
        self.started = set()  # requests, by their first key

    @initialize(overlaps=st.sampled_from([True, True, False]))
    def choose_the_loop(self, overlaps):
        self.most_in_flight = 2 if overlaps else 1

    def on_end(self, sequence, reason, stage=None):
        assert reason != "requeued" or sequence.request.ids[0] not in self.started
        del self.open[sequence.id]  # fails for a second terminal result

    def record(self, change):
        self.member.adopt(change(Snapshot(self.member.intent, {}, 0)))

    @rule(
        prompt=prompts,
        n=st.integers(1, 3),
        max_tokens=st.sampled_from([0, 1, 3, 40]),
        priority=st.integers(0, 1),
        moved=st.booleans(),
        caller=st.sampled_from(CALLERS),
        extras=st.sampled_from(SAMPLING_EXTRAS),
    )
    def submit(self, prompt, n, max_tokens, priority, moved, caller, extras):
        starts = [ChoiceStart(self.keys + choice, 0, choice, []) for choice in range(n)]
        self.keys += n
        sampling = Sampling(max_tokens, **extras)
        submit = Submit(0, [prompt], starts, sampling, priority, continuation=moved, caller=caller)
        if not self.member.refusal(submit):
            sequences = self.member.hold("link", submit, 0)
            self.member.admit(sequences)
            for sequence in sequences:
                self.open[sequence.id], self.oldest_kv[sequence.id] = (
                    list(prompt),
                    self.member.weights.generation,
                )

    @rule(caller=st.sampled_from(CALLERS), priority=st.sampled_from([0, -999]), prompt=prompts)
    def flood(self, caller, priority, prompt):
        if self.scheduler.queued < 40:
            for _ in range(20):
                self.submit(prompt, 1, 40, 0 if caller.may_jump else priority, True, caller, {})

    @precondition(lambda self: not self.keys)  # at most once, since it is slow
    @rule(callers=st.permutations(CALLERS))
    def flood_after_another_has_been_served(self, callers):
        """Long enough for credit to show, if the second could save any up."""
        first, second, _ = callers
        for caller in (first, first, second):
            self.flood(caller, 0, [0])
            self.run(500)

    @rule(choices=st.integers(1, 5))
    def give_back(self, choices):
        self.member.give_back("link", choices)

    @rule(age=st.integers(0, 8))
    def abort(self, age):
        id = ("link", self.keys - age)  # perhaps one that has ended, or was never there
        self.member.end([id], "abort")
        assert id not in self.open and id not in self.scheduler.sequences

    @rule(mode=st.sampled_from(["abort", "wait", "keep"]), clear_cache=st.booleans())
    def pause(self, mode, clear_cache):
        self.record(lambda fleet: pauses.pause(fleet, mode, clear_cache))
        self.asked_to_keep_kv = mode == "keep" and not clear_cache
        assert mode != "abort" or not self.open

    @precondition(lambda self: self.member.intent.pause)
    @rule()
    def resume(self):
        self.record(pauses.resume)
        self.pause_returned = False

    @rule()
    def commit(self):
        self.record(lambda fleet: fleet.changed(weights=WeightsId(fleet.next_epoch)))

    @precondition(lambda self: self.in_flight)
    @rule()
    def steps_fail(self):
        for _, _, chunks in self.in_flight:
            self.engine.spoil(chunks)
        self.in_flight.clear()
        self.scheduler.abandon_steps()

    @rule(half_steps=st.sampled_from([1, 2, 5, 30, 400]))
    def run(self, half_steps):
        for _ in range(half_steps):
            if half_steps > 30 and not (self.scheduler.sequences or self.in_flight):
                return
            may_begin = not self.in_flight or self.member.is_steady
            may_launch = len(self.in_flight) < self.most_in_flight
            if not (may_begin and may_launch and self.begin_step()) and self.in_flight:
                self.end_step()

    def begin_step(self):
        """Returns whether there was one to launch."""
        member = self.member
        chunks = []
        if not member.current:
            if not (self.pause_returned and self.asked_to_keep_kv):
                self.oldest_kv = dict.fromkeys(self.oldest_kv, member.intent.weights.generation)
            member.committed(replace(member.intent.weights))
        member.settle()
        if member.may_sample:
            assert not self.pause_returned
            self.no_waiting_caller_falls_far_behind()
            chunks = self.scheduler.schedule()
            self.drop_lost_state()
            assert sum(chunk.end - chunk.start for chunk in chunks) <= BUDGET
            has_work = self.scheduler.waiting or self.scheduler.running
            assert chunks or self.in_flight or not has_work
            if chunks:
                self.launch(chunks)
            if chunks or not self.in_flight:
                self.no_slot_is_idle_for_fairness(chunks)
        self.pause_returned |= member.frozen
        assert not (member.frozen and self.in_flight)
        return bool(chunks)

    def drop_lost_state(self):
        self.engine.drop_state(self.scheduler.lost_state)
        self.scheduler.lost_state = []

    @invariant()
    def the_engine_hears_of_each_sequence_that_stops_running(self):
        running = {sequence.id for sequence in self.scheduler.running}
        assert self.engine.states.keys() - set(self.scheduler.lost_state) <= running

    def launch(self, chunks):
        weights = self.member.weights
        results, generations = self.engine.step(chunks, weights.generation)
        self.in_flight.append((weights, results, chunks))
        for chunk, read in zip(chunks, generations, strict=True):
            sequence = self.scheduler.sequences[chunk.sequence]
            assert chunk.tokens is sequence.tokens
            assert min(read) >= self.oldest_kv[sequence.id]
            assert chunk.end <= sequence.prompt_len + max(sequence.sampling.max_tokens - 1, 0)
            caller = sequence.caller
            self.served[caller.name] += (chunk.end - chunk.start) / caller.weight
            self.started.add(sequence.request.ids[0])

    def no_slot_is_idle_for_fairness(self, chunks):
        has_budget = sum(chunk.end - chunk.start for chunk in chunks) < BUDGET
        if self.scheduler.can_start and has_budget:
            assert self.scheduler.pool.used and self.scheduler.room < 0  # it is short of blocks

    @invariant()
    def no_waiting_caller_falls_far_behind(self):
        """Over any stretch of its wait, so an early lead of its own excuses nothing."""
        waiting = self.scheduler.waiting
        # A priority that may jump the queue goes before shares, so it suspends the bound.
        names = {each.caller.name for each in waiting}
        if any(each.priority for each in waiting):
            names = set()
        before = self.least_leads
        self.least_leads = {}
        for caller, other in permutations(CALLERS, 2):
            if caller.name in names:
                pair = caller.name, other.name
                lead = self.served[other.name] - self.served[caller.name]
                least = self.least_leads[pair] = min(lead, before.get(pair, lead))
                assert lead - least <= BATCH_TOKENS / caller.weight + BATCH_TOKENS / other.weight

    @invariant()
    def each_caller_has_its_own_count_of_the_queue(self):
        queued = [s for s in self.scheduler.sequences.values() if s.state in ("held", "waiting")]
        shares = self.scheduler.shares.by_caller
        counted = Counter({name: share.queued for name, share in shares.items()})
        assert counted == Counter(sequence.caller.name for sequence in queued)

    def end_step(self):
        weights, results, _ = self.in_flight.popleft()
        assert weights == self.member.weights
        for sequence, token, extra in self.scheduler.complete(results):
            tokens = self.open[sequence.id]  # fails for output after the terminal result
            if token is not None:
                assert token == token_after(tokens)
                tokens.append(token)
            if extra and "finish" in extra:
                is_full = len(tokens) - sequence.prompt_len == sequence.sampling.max_tokens
                assert is_full or token in sequence.sampling.stop_token_ids
                self.on_end(sequence, extra["finish"])

    @invariant()
    def blocks_are_conserved(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        assert scheduler.sequences.keys() == self.open.keys()
        assert len(scheduler.running) <= MAX_SEQS
        assert (
            Counter(block for s in scheduler.sequences.values() for block in s.blocks)
            == pool._holders
        )
        assert sorted([*pool._holders, *pool._idle, *pool._blank]) == list(range(pool._never_used))

    @invariant()
    def cache_holds_only_the_live_weights_kv(self):
        if not self.in_flight:
            slots = [
                (block, slot)
                for block in self.scheduler.pool._hash_of
                for slot in range(BLOCK_SIZE)
            ]
            assert {self.engine.slots[slot][1] for slot in slots} <= {
                self.member.weights.generation
            }

    def teardown(self):
        self.resume()
        self.run(12_000)
        self.drop_lost_state()
        assert not (
            self.open
            or self.scheduler.sequences
            or self.scheduler.pool.used
            or self.engine.states
            or self.member._awaiting_resume
        )


@pytest.mark.parametrize("examples", [30, pytest.param(150, marks=pytest.mark.slow)])
def test_a_worker_keeps_its_invariants(examples):
    run_state_machine_as_test(WorkerMachine, settings=machine_settings(examples, steps=40))
