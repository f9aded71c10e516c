"""What the prefix cache saves, and what a sequence holds, with windows, states and images."""

from itertools import count

import pytest

from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import BLOCK_SIZE, Image, Result
from tests.support.toy_engine import ToyEngine, shared_plan
from tidegate.protocol.sampling import Sampling

PLAIN = MemoryPlan(200)
WINDOWS = MemoryPlan(200, {32: 24})
STATES = MemoryPlan(200, slots=16)
BOTH = MemoryPlan(200, {32: 24}, slots=16)
WINDOWS_ON_SLABS = shared_plan(60, (2, 1), (3, 1), window=32)
STATES_ON_SLABS = shared_plan(32, (1, 1), (2, 4))
each_kind = pytest.mark.parametrize(
    "plan",
    [WINDOWS, STATES, BOTH, WINDOWS_ON_SLABS, STATES_ON_SLABS],
    ids=["windows", "states", "both", "windows on slabs", "states on slabs"],
)


class Worker:
    def __init__(self, plan, step_tokens=64, most_in_flight=1):
        self.scheduler = Scheduler(plan, 2000, 8, step_tokens)
        self.engine = ToyEngine(plan)
        self.chunks = []
        self._most_in_flight = most_in_flight
        self._keys = count()

    def submit(self, prompt, max_tokens=1, images=(), **sampling):
        id = ("link", next(self._keys))
        sampling = Sampling(max_tokens, **sampling)
        sequence = Sequence(
            id, list(prompt), len(prompt), sampling, request=Request([id]), images=images
        )
        self.scheduler.add(sequence)
        self.scheduler.enqueue(sequence)
        return sequence

    def run(self):
        scheduler, in_flight = self.scheduler, []
        while scheduler.sequences or in_flight:
            while len(in_flight) < self._most_in_flight and (chunks := scheduler.schedule()):
                self.chunks += chunks
                in_flight.append(self.engine.step(chunks)[0])
            scheduler.complete(in_flight.pop(0))
        assert not any(pool.used for pool in scheduler.pools.all)

    def ask(self, *arguments, **options):
        sequence = self.submit(*arguments, **options)
        self.run()
        return sequence


def text(length, first=10):
    return list(range(first, first + length))


@each_kind
@pytest.mark.parametrize("most_in_flight", [1, 2])
def test_a_next_turn_reuses_the_last_answer(plan, most_in_flight):
    worker = Worker(plan, most_in_flight=most_in_flight)
    history = []
    for turn in range(10):
        sequence = worker.ask(history + text(11 + turn), max_tokens=19)
        assert sequence.cached_tokens == max(0, len(history) - 1) // BLOCK_SIZE * BLOCK_SIZE
        history = sequence.tokens


@each_kind
@pytest.mark.parametrize("length", [96, 97, 100, 103, 104])
def test_a_turn_that_rewrites_the_end_of_the_last_prompt_reuses_the_rest(plan, length):
    worker = Worker(plan)
    worker.ask(text(length), max_tokens=200)
    kept = length - 8
    sequence = worker.ask(text(kept) + text(30, first=500))
    assert sequence.cached_tokens == kept // BLOCK_SIZE * BLOCK_SIZE


@each_kind
@pytest.mark.parametrize("most_in_flight", [1, 2])
def test_choices_share_one_prefill(plan, most_in_flight):
    worker = Worker(plan, most_in_flight=most_in_flight)
    for _ in range(6):
        worker.submit(text(164), max_tokens=3)
    worker.run()
    assert worker.scheduler.totals.prefilled_tokens == 160 + 6 * 4


def test_choices_that_await_a_copy_keep_their_places_and_hold_up_no_other_prompt():
    worker = Worker(STATES, step_tokens=1000)
    for prompt in range(3):
        for _ in range(4):
            worker.submit(text(50, first=100 * prompt))
    assert [chunk.tokens[0] for chunk in worker.scheduler.schedule()] == [0, 100]


def test_blocks_that_were_computed_again_are_as_new_in_the_cache():
    worker = Worker(MemoryPlan(32, slots=16))
    worker.ask(text(165) + text(20, first=500))
    worker.ask(text(100, first=2000))
    worker.ask(text(165) + text(20, first=600))
    worker.ask(text(200, first=3000))
    assert worker.ask(text(165) + text(30, first=600)).cached_tokens == 176


@each_kind
def test_a_shared_system_prompt_is_reused_once_two_prompts_have_parted_there(plan):
    worker = Worker(plan)
    asked = [worker.ask(text(165) + text(100, first=1000 * turn)) for turn in range(1, 5)]
    assert [each.cached_tokens for each in asked[2:]] == [160, 160]


@each_kind
def test_a_long_sequence_leaves_another_conversation_in_the_cache(plan):
    worker = Worker(plan)
    worker.ask(text(100))
    worker.ask(text(450, first=1000), max_tokens=250)
    assert worker.ask(text(120)).cached_tokens == 96


def test_a_window_needs_no_more_blocks_for_a_longer_context():
    worker = Worker(MemoryPlan(200, {32: 4}), step_tokens=1000)
    assert len(worker.ask(text(300), max_tokens=50).tokens) == 350
    assert worker.scheduler.totals.preemptions == 0


@each_kind
def test_a_scored_prompt_is_computed_whole_and_waits_for_no_copy(plan):
    worker = Worker(plan, step_tokens=1000)
    worker.submit(text(40))
    scored = worker.submit(text(40), prompt_logprobs=0)
    assert [chunk.start for chunk in worker.scheduler.schedule()] == [0, 0]
    assert scored.cached_tokens == 0


@each_kind
def test_what_led_to_an_error_leaves_the_cache(plan):
    worker = Worker(plan)
    sequence = worker.submit(text(50))
    while sequence.state != "finished":
        (chunk,) = worker.scheduler.schedule()
        worker.scheduler.complete([Result(error="NaN" if chunk.samples else None)])
    pools = worker.scheduler.pools.all
    assert not any(prefix in pool for prefix in sequence.hashes(0, 3) for pool in pools)


@each_kind
def test_a_sequence_that_runs_through_a_clearing_adds_nothing_to_the_cache(plan):
    worker = Worker(plan, step_tokens=20)
    sequence = worker.submit(text(70), max_tokens=30)
    worker.scheduler.complete(worker.engine.step(worker.scheduler.schedule())[0])
    worker.scheduler.clear_cache()
    worker.run()
    pools = worker.scheduler.pools.all
    assert not any(prefix in pool for prefix in sequence.hashes(0, 6) for pool in pools)


@each_kind
def test_after_a_hand_off_breaks_off_a_prompt_starts_from_the_cache(plan):
    worker = Worker(plan)
    worker.ask(text(40))
    sequence = worker.submit(text(100))
    worker.scheduler.expect_handoff([sequence], "url")
    assert not worker.scheduler.schedule() and worker.scheduler.to_pull == [sequence]
    worker.scheduler.note_computed(sequence, 64)
    worker.scheduler.stop_pulling(sequence)
    worker.chunks.clear()
    worker.run()
    assert worker.chunks[0].start == 32


@pytest.mark.parametrize("plan", [WINDOWS_ON_SLABS, STATES_ON_SLABS], ids=["windows", "states"])
def test_on_slabs_the_tokens_that_are_said_to_fit_run_at_once(plan):
    for length in (48, 320, plan.longest_context):
        scheduler = Scheduler(plan, length, 256, 256)
        count = scheduler.kv_tokens // length
        for key in range(count):
            sequence = Sequence(("link", key), [key], 1, Sampling(length))
            scheduler.add(sequence)
            scheduler.enqueue(sequence)
        most_running = 0
        while chunks := scheduler.schedule():
            most_running = max(most_running, len(chunks))
            scheduler.complete([Result(0)] * len(chunks))
        assert most_running == count > 0 and not scheduler.totals.preemptions


def test_a_prompt_whose_cached_blocks_are_in_every_slab_starts_without_them():
    worker = Worker(shared_plan(6, (1, 1), (4, 1), window=8))
    sequence = worker.submit(text(6 * 16 + 1))
    main, (window,) = worker.scheduler.pools.main, worker.scheduler.pools.windows
    blocks, in_window = main.take([], 20), window.pool.take([], 1)
    hashes = sequence.hashes(0, 5)
    for block, prefix in zip(blocks[::4], hashes, strict=True):
        main.publish(block, prefix)
    window.pool.publish(in_window[0], hashes[-1])
    main.free(blocks)
    window.pool.free(in_window)
    worker.run()
    assert sequence.cached_tokens == 0 and sequence.output_len == 1


def fail_steps(worker, count=1):
    for _ in range(count):
        worker.engine.spoil(worker.scheduler.schedule())
    return worker.scheduler.abandon_steps()


def step(worker, only=None):
    chunks = worker.scheduler.schedule(only)
    worker.scheduler.complete(worker.engine.step(chunks)[0])


@pytest.mark.parametrize("length", range(62, 66))
def test_decodes_with_a_window_go_on_after_failed_steps_and_compute_nothing_again(length):
    worker = Worker(WINDOWS, step_tokens=100)
    worker.submit(text(length), max_tokens=9)
    step(worker)
    fail_steps(worker, 2)
    worker.run()
    assert worker.scheduler.totals.prefilled_tokens == length


def test_a_prefill_whose_window_has_moved_on_starts_again_after_failed_steps():
    worker = Worker(WINDOWS)
    worker.submit(text(300))
    step(worker)
    fail_steps(worker, 2)
    worker.run()
    assert worker.chunks[0].start == 0


def test_a_window_that_a_failed_step_was_to_write_is_of_no_use_to_a_newcomer():
    worker = Worker(WINDOWS, step_tokens=200)
    worker.submit(text(49), max_tokens=9)
    step(worker)
    worker.scheduler.pools.windows[0].pool.clear_cache()
    worker.submit(text(49))
    newcomer = worker.submit(text(49))
    fail_steps(worker)
    assert newcomer.cached_tokens == 48 and newcomer.state == "waiting"
    worker.run()


def test_a_trial_takes_memory_from_other_requests():
    worker = Worker(MemoryPlan(8, slots=8), step_tokens=200)
    suspect = worker.submit(text(70), max_tokens=9)
    fail_steps(worker)
    other = Sequence(("link", 9), text(90, 500), 90, Sampling(9), priority=-1)
    worker.scheduler.add(other)
    worker.scheduler.enqueue(other)
    step(worker)
    assert worker.scheduler.running == [other]
    step(worker, only={suspect.request})
    assert worker.scheduler.running == [suspect]
    worker.run()


def test_a_request_that_ends_during_a_failing_step_is_still_a_suspect():
    """If it weren't, the other would seem to have failed alone."""
    worker = Worker(PLAIN)
    innocent, aborted = worker.submit(text(5)), worker.submit(text(6))
    worker.scheduler.schedule()
    worker.scheduler.finish(aborted.id)
    assert worker.scheduler.abandon_steps() == [innocent.request, aborted.request]


def image(hash, start=40, end=70, both_ways=False):
    return (Image(hash, start, end, b"", both_ways=(range(start, end),) * both_ways),)


def test_prompts_share_only_the_blocks_before_their_first_different_image():
    worker = Worker(PLAIN)
    images = [image(b"cat"), image(b"dog"), image(b"cat", start=41), (), image(b"cat")]
    found = [worker.ask(text(130), images=each).cached_tokens for each in images]
    assert found == [0, 32, 32, 32, 128]


@pytest.mark.parametrize("plan", [PLAIN, BOTH], ids=["plain", "both"])
def test_an_image_that_attends_both_ways_is_one_chunk_even_in_small_steps(plan):
    worker = Worker(plan, step_tokens=25)
    worker.ask(text(75), images=image(b"cat", both_ways=True))
    assert [chunk.end for chunk in worker.chunks] == [25, 40, 70, 75]


def test_a_trial_that_has_outgrown_a_window_fails_its_own_request():
    worker = Worker(MemoryPlan(200, {32: 4}, slots=8))
    sequence = worker.submit(text(60), 20, images=image(b"cat", 20, 50, both_ways=True))
    while sequence.output_len < 10:
        step(worker)
    fail_steps(worker)
    assert not worker.scheduler.schedule({sequence.request})
    assert "--kv-cache-memory" in str(worker.scheduler.faults[sequence])


def test_an_image_that_no_window_can_hold_fails_its_own_request():
    worker = Worker(MemoryPlan(200, {32: 4}))
    sequence = worker.submit(text(200), images=image(b"cat", end=190, both_ways=True))
    assert not worker.scheduler.schedule()
    assert "--kv-cache-memory" in str(worker.scheduler.faults[sequence])
