"""Random interleavings of submits, aborts, steps, hand-offs, pauses, commits and adapters.

They check invariants 2 and 4 to 8, for each kind of memory that a model may have.
"""

from collections import Counter, deque
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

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
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.step import BLOCK_SIZE, Image
from engine_worker.scheduling.turns import STEPS_PER_TURN
from engine_worker.updates.held_adapters import HeldAdapters, PreparedAdapter
from readiness.changes import Snapshot, pauses
from readiness.records import AdapterId, Intent, Model, WeightsId
from tests.engine_worker.scheduling.test_slabs import assert_slabs_are_conserved
from tests.support.machines import machine_settings
from tests.support.toy_engine import (
    ToyEngine,
    content_of,
    first_seen,
    maker_of,
    shared_plan,
    token_after,
)
from tidegate.protocol.commands import SOLE_CALLER, Caller, ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling

MODEL = Model("m", "d")
MAX_SEQS, BUDGET, MAX_LORAS = 3, 24, 1
ADAPTERS = ["ebb", "flood"]
adapters = st.sampled_from([None, *ADAPTERS])
PLANS = {
    "attention": MemoryPlan(7),
    "windows": MemoryPlan(12, {8: 5, 24: 7}),
    "states": MemoryPlan(12, slots=6),
    "windows and states": MemoryPlan(9, {20: 6}, slots=4),
    "windows on slabs": shared_plan(6, (3, 1), (2, 1), window=20),
    "states on slabs": shared_plan(8, (1, 1), (1, 3)),
}
IMAGE = range(10, 28)  # the positions of a prompt's image, if it has one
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
# A stop token ends a sequence with its next step in flight, and a grammar needs each token first.
SAMPLING_EXTRAS = [{}, {"stop_token_ids": [3]}, {"grammar": ("regex", ".*")}]


def parts_of(maker):
    return maker if isinstance(maker, tuple) else (maker, None)


def name_of(adapter):
    return adapter.name if adapter else None


class WorkerMachine(RuleBasedStateMachine):
    def __init__(self, plan):
        super().__init__()
        self.scheduler = Scheduler(plan, 1000, MAX_SEQS, BUDGET, max_loras=MAX_LORAS)
        self.member = Member(
            self.scheduler, MODEL, "", 12, self.on_end, adapters=HeldAdapters(1, 8)
        )
        self.member.adopt(Intent(epoch=1, model=MODEL))
        self.member.settle()
        self.engine = ToyEngine(plan)
        self.pulls = []  # each sequence that is pulling, with the blocks that it had then
        self.open = {}  # the tokens of each accepted choice that has had no terminal result
        self.oldest_kv = {}  # the oldest generation whose KV each choice may read
        self.adapter_of = {}  # the name that each choice asked for
        self.oldest_adapter = {}  # as `oldest_kv`
        self.newest = {}  # the last generation that the worker has applied, by the adapter's name
        self.passed_over = Counter()  # for how many steps in a row, by the adapter's name
        self.asked_to_keep_kv = False
        self.keys = 0
        self.in_flight = deque()
        self.most_in_flight = 1
        self.pause_returned = False
        self.served = Counter()  # each caller's tokens, divided by its weight
        self.least_leads = {}  # of each other caller over one that waits, since it began to
        self.started = set()  # requests, by their first key

    @initialize(
        overlaps=st.sampled_from([True, True, False]),
        has_adapters=st.sampled_from([True, True, False]),
    )
    def choose_the_loop(self, overlaps, has_adapters):
        self.most_in_flight = 2 if overlaps else 1
        for name in ADAPTERS if has_adapters else []:
            self.load_adapter(name, is_here=True)
        self.settle()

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
        image=st.sampled_from([None, None, b"cat", b"dog"]),
        handoff=st.sampled_from([None, None, None, "give", "arrives", "breaks off"]),
        adapter=adapters,
    )
    def submit(
        self, prompt, n, max_tokens, priority, moved, caller, extras, image, handoff, adapter
    ):
        starts = [ChoiceStart(self.keys + choice, 0, choice, []) for choice in range(n)]
        self.keys += n
        sampling = Sampling(max_tokens, **extras)
        submit = Submit(0, [prompt], starts, sampling, priority, continuation=moved, caller=caller)
        submit.adapter = adapter
        if handoff == "give":
            submit = replace(submit, choices=starts[:1], handoff="give")
        if not self.member.refusal(submit):
            sequences = self.member.hold("link", submit, 0)
            if sampling.grammar:
                for sequence in sequences:
                    self.scheduler.constrain(sequence, SimpleNamespace(release=lambda: None))
            if image and len(prompt) >= IMAGE.stop:
                images = (Image(image, IMAGE.start, IMAGE.stop, b"", both_ways=(IMAGE,)),)
                for sequence in sequences:
                    self.scheduler.show(sequence, images)
            if handoff in ("arrives", "breaks off"):
                ids = [sequence.id for sequence in sequences]
                self.member.take_over(ids, handoff, self.member.weights.generation)
            else:
                self.member.admit(sequences)
            for sequence in sequences:
                self.open[sequence.id], self.oldest_kv[sequence.id] = (
                    list(prompt),
                    self.member.weights.generation,
                )
                self.adapter_of[sequence.id] = adapter
                self.oldest_adapter[sequence.id] = self.newest.get(adapter)

    @rule(caller=st.sampled_from(CALLERS), priority=st.sampled_from([0, -999]), prompt=prompts)
    def flood(self, caller, priority, prompt):
        if self.scheduler.queued < 40:
            for _ in range(20):
                urgency = 0 if caller.may_jump else priority
                self.submit(prompt, 1, 40, urgency, True, caller, {}, None, None, None)

    @precondition(lambda self: not self.keys)  # at most once, since it is slow
    @rule(callers=st.permutations(CALLERS))
    def flood_after_another_has_been_served(self, callers):
        """Long enough for credit to show, if the second could save any up."""
        first, second, _ = callers
        for caller in (first, first, second):
            self.flood(caller, 0, [0])
            self.run(500)

    @rule(
        prompt=prompts.filter(lambda prompt: len(prompt) >= IMAGE.stop),
        images=st.lists(st.sampled_from([None, b"cat", b"dog"]), min_size=2, max_size=3),
        handoff=st.sampled_from([None, "give", "arrives", "breaks off"]),
        names=st.lists(adapters, min_size=3, max_size=3),
    )
    def submit_alike_and_begin(self, prompt, images, handoff, names):
        """Long prompts that meet each other in the cache, which `submit` seldom makes."""
        for image, name in zip(images, names, strict=False):
            self.submit(prompt, 2, 20, 0, True, SOLE_CALLER, {}, image, handoff, name)
        self.run(5)

    @rule(
        prompt=prompts,
        half_steps=st.sampled_from([3, 30]),
        keeps_kv=st.sampled_from([True, True, False]),
    )
    def swap_among_alike(self, prompt, half_steps, keeps_kv):
        """One prompt on each adapter and on the base, before and after a swap."""
        for name in [*ADAPTERS, None]:
            self.submit(prompt, 1, 40, 0, True, SOLE_CALLER, {}, None, None, name)
        self.run(half_steps)
        if keeps_kv:
            self.pause("keep", clear_cache=False)
            self.run(3)
        self.load_adapter(ADAPTERS[0], is_here=True)
        self.run(3)
        if self.member.intent.pause:
            self.resume()
        self.run(60)
        self.cache_holds_for_an_adapter_only_what_that_generation_computed()
        self.submit(prompt, 2, 3, 0, True, SOLE_CALLER, {}, None, None, ADAPTERS[0])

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

    @rule(name=st.sampled_from(ADAPTERS), is_here=st.sampled_from([True, True, True, False]))
    def load_adapter(self, name, is_here):
        """Under a name in use, it is a swap. The worker may have missed its preparation."""

        def commit(fleet):
            new = AdapterId(name, fleet.next_epoch, "the same label", "the same fingerprint")
            if is_here:
                prepared = PreparedAdapter(new.fingerprint, None, object(), None)
                self.member.adapters.add(new.generation, prepared)
            return fleet.changed(adapters=(*self.adapters_but(name), new))

        self.record(commit)

    @rule(name=st.sampled_from(ADAPTERS))
    def unload_adapter(self, name):
        self.record(lambda fleet: fleet.changed(adapters=self.adapters_but(name)))

    def adapters_but(self, name):
        return tuple(each for each in self.member.intent.adapters if each.name != name)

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
        self.end_pulls()
        if not member.current:
            if not (self.pause_returned and self.asked_to_keep_kv):
                self.oldest_kv = dict.fromkeys(self.oldest_kv, member.intent.weights.generation)
            member.committed(replace(member.intent.weights))
        self.settle()
        if member.may_sample:
            assert not self.pause_returned
            self.no_waiting_caller_falls_far_behind()
            chunks = self.scheduler.schedule()
            assert not self.scheduler.faults
            self.pulls = [(each, each.blocks) for each in self.scheduler.to_pull]
            self.scheduler.to_pull.clear()
            but_for_an_image = chunks[:-1] if chunks and chunks[-1].end == IMAGE.stop else chunks
            assert sum(chunk.end - chunk.start for chunk in but_for_an_image) <= BUDGET
            has_work = self.scheduler.waiting or self.scheduler.running
            assert chunks or self.in_flight or self.pulls or not has_work
            if chunks:
                self.launch(chunks)
            if chunks or not self.in_flight:
                self.no_slot_is_idle_for_fairness(chunks)
        self.pause_returned |= member.frozen
        assert not (member.frozen and self.in_flight)
        return bool(chunks)

    def settle(self):
        """A swap touches the sequences of its own adapter alone."""
        wanted = {each.name: each.generation for each in self.member.intent.adapters}
        swapped = {name for name in wanted if wanted[name] != self.newest.get(name)}
        self.newest |= wanted
        if swapped and not (self.pause_returned and self.asked_to_keep_kv):
            for id in self.open:
                if self.adapter_of[id] in swapped:
                    self.oldest_adapter[id] = self.newest[self.adapter_of[id]]
        others = [each for each in self.scheduler.running if name_of(each.adapter) not in swapped]
        cache_epoch = self.scheduler.cache_epoch
        self.member.settle()
        if cache_epoch == self.scheduler.cache_epoch:
            assert all(each.state == "running" for each in others)

    def end_pulls(self):
        for sequence, blocks in self.pulls:
            if sequence.blocks is not blocks:
                continue
            end = sequence.reusable_blocks * BLOCK_SIZE
            if sequence.pull_url == "arrives" and sequence.computed < end:
                self.receive(sequence, end)
            self.scheduler.stop_pulling(sequence)
        self.pulls = []

    def receive(self, sequence, end):
        content = content_of(sequence)
        generation = maker_of(sequence, self.member.weights.generation)
        self.engine.write(None, sequence.blocks, range(sequence.computed, end), content, generation)
        for window, blocks in sequence.window_blocks.items():
            first = first_seen(end, window) // BLOCK_SIZE * BLOCK_SIZE
            self.engine.write(window, blocks, range(first, end), content, generation)
        if sequence.state_slots:
            self.engine.write_state(sequence.state_slots.restore, content[:end], {generation})
        self.scheduler.note_computed(sequence, end)

    def hand_off(self, sequence):
        """It holds all that a decode worker needs to go on from its last reusable block."""
        content, end = content_of(sequence), sequence.reusable_blocks * BLOCK_SIZE
        for window, blocks in {None: sequence.blocks, **sequence.window_blocks}.items():
            first = first_seen(end, window)
            assert sequence.window_starts.get(window, 0) <= first // BLOCK_SIZE
            self.engine.read(window, blocks, range(first, end), content)
        if sequence.state_slots and end and not sequence.run_across(end):
            assert self.engine.states[sequence.state_slots.to_hand_off][0] == content[:end]
        self.member.end([sequence.id], "stop")

    def launch(self, chunks):
        weights = self.member.weights
        results, generations = self.engine.step(chunks, weights.generation)
        self.in_flight.append((weights, results, chunks))
        for chunk, read in zip(chunks, generations, strict=True):
            (sequence,) = (each for each in self.scheduler.running if each.tokens is chunk.tokens)
            name = self.adapter_of[sequence.id]
            assert name_of(chunk.adapter) == name
            assert not name or chunk.adapter.generation == self.newest[name]
            for generation, adapter in map(parts_of, read):
                assert generation >= self.oldest_kv[sequence.id]
                assert name_of(adapter) == name
                assert not name or adapter.generation >= self.oldest_adapter[sequence.id]
            assert chunk.end <= sequence.prompt_len + max(sequence.sampling.max_tokens - 1, 0)
            caller = sequence.caller
            self.served[caller.name] += (chunk.end - chunk.start) / caller.weight
            self.started.add(sequence.request.ids[0])
        self.adapters_take_turns(chunks)

    def adapters_take_turns(self, chunks):
        in_step = {chunk.adapter for chunk in chunks if chunk.adapter}
        assert len(in_step) <= MAX_LORAS
        running = {each.adapter for each in self.scheduler.running if not each.pull_url}
        left_out = {each.name for each in running - in_step if each}
        self.passed_over = Counter({name: self.passed_over[name] + 1 for name in left_out})
        # A turn may find the step's budget spent on an earlier prompt.
        assert max(self.passed_over.values(), default=0) <= 2 * STEPS_PER_TURN

    def no_slot_is_idle_for_fairness(self, chunks):
        has_budget = sum(chunk.end - chunk.start for chunk in chunks) < BUDGET
        if self.scheduler.can_start and has_budget:
            is_short = self.scheduler.kv_blocks_used and self.scheduler.room < 0
            slots = [each.state_slots for each in self.scheduler.running]
            assert is_short or any(each and each.due for each in slots)  # or it awaits a copy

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
            elif sequence.state == "retained":
                self.hand_off(sequence)

    @invariant()
    def blocks_and_slots_are_conserved(self):
        pools, sequences = self.scheduler.pools, self.scheduler.sequences
        assert sequences.keys() == self.open.keys()
        assert len(self.scheduler.running) <= MAX_SEQS
        held = {pool: Counter() for pool in pools.all}
        for sequence in sequences.values():
            held[pools.main].update(sequence.blocks)
            for each in pools.windows if sequence.blocks else []:
                first = sequence.window_starts[each.window]
                held[each.pool].update(sequence.window_blocks[each.window][first:])
            if sequence.state_slots:
                held[pools.states.pool].update(sequence.state_slots.held)
        for pool, holders in held.items():
            assert holders == pool._holders
            if not pools.slabs:
                known = sorted([*holders, *pool._idle, *pool._blank])
                assert known == list(range(pool._never_used)) and len(known) <= pool.size
        if pools.slabs:
            assert_slabs_are_conserved(pools)

    @invariant()
    def cache_holds_only_what_the_live_weights_computed(self):
        if self.in_flight:
            return
        pools = self.scheduler.pools
        generations = {
            self.engine.kv[window, block, row][1]
            for window, pool in zip(self.engine.windows, pools.of_blocks, strict=True)
            for block in pool._hash_of
            for row in range(BLOCK_SIZE)
        }
        for slot in pools.states.pool._hash_of if pools.states else []:
            generations |= self.engine.states[slot][1]
        assert {parts_of(each)[0] for each in generations} <= {self.member.weights.generation}

    @invariant()
    def cache_holds_for_an_adapter_only_what_that_generation_computed(self):
        pool = self.scheduler.pools.main
        for sequence in self.scheduler.running:
            for prefix in sequence.hashes(0, sequence.published):
                for block in pool.lookup([prefix]):
                    makers = {self.engine.kv[None, block, row][1] for row in range(BLOCK_SIZE)}
                    assert {parts_of(each)[1] for each in makers} == {sequence.adapter}

    def teardown(self):
        self.resume()
        self.run(12_000)
        assert not (
            self.open
            or self.scheduler.sequences
            or any(pool.used for pool in self.scheduler.pools.all)
            or self.member._awaiting_resume
        )


@pytest.mark.parametrize("examples", [10, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_worker_keeps_its_invariants(plan, examples):
    settings = machine_settings(examples, steps=40)
    run_state_machine_as_test(lambda: WorkerMachine(plan), settings=settings)
