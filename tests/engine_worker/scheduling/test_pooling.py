"""Which inputs share a step."""

import itertools
import random
from collections import Counter

import pytest

from engine_worker.scheduling.pooling import BatchLimits, PoolingQueue
from engine_worker.scheduling.sequence import Request, Sequence
from tidegate.protocol.commands import SOLE_CALLER, Caller
from tidegate.protocol.sampling import Sampling

LIMITS = BatchLimits(tokens=1024, free_padding=24)
_KEYS = itertools.count()


def new_queue(limits=LIMITS, max_num_seqs=256):
    return PoolingQueue(limits, 4096, max_num_seqs, clock=lambda: 1.0)


def add(queue, lengths, caller=SOLE_CALLER):
    sequences = [
        Sequence(("link", next(_KEYS)), [1] * length, length, Sampling(0), caller=caller)
        for length in lengths
    ]
    request = Request([sequence.id for sequence in sequences])
    for sequence in sequences:
        sequence.request = request
        queue.add(sequence)
        queue.enqueue(sequence)
    return sequences


def step(queue):
    batch = queue.next_batch()
    for sequence in batch:
        queue.start(sequence)
    for sequence in batch:
        queue.add_vector(sequence, "")
    return batch


def batches_of(queue):
    return [[each.prompt_len for each in batch] for batch in iter(lambda: step(queue), [])]


def test_mixed_lengths_make_full_steps_with_little_padding():
    chance = random.Random(0)
    lengths = [round(4 * 64 ** chance.random()) for _ in range(1000)]
    queue = new_queue()
    add(queue, lengths)
    batches = batches_of(queue)
    padded = [len(batch) * max(batch) for batch in batches]
    assert sorted(itertools.chain(*batches)) == sorted(lengths)
    assert max(padded) <= LIMITS.tokens
    assert sum(padded) < 1.1 * sum(lengths)
    assert len(batches) < 2 * sum(lengths) / LIMITS.tokens
    assert not queue.sequences


def test_an_input_that_is_like_no_other_starts_in_its_turn_and_alone():
    queue = new_queue()
    add(queue, [10, 3000, 10, 10])
    assert len(step(queue)) == 3
    add(queue, [10] * 500)
    assert [each.prompt_len for each in step(queue)] == [3000]


def test_a_model_that_cannot_be_padded_gets_inputs_of_one_length():
    queue = new_queue(BatchLimits(1024, 24, can_pad=False), max_num_seqs=2)
    add(queue, [5, 6, 5, 6, 5])
    assert batches_of(queue) == [[5, 5], [6, 6], [5]]


@pytest.mark.parametrize("length_of_light", [50, 200])
def test_callers_get_tokens_by_their_weights(length_of_light):
    queue = new_queue()
    add(queue, [50] * 2000, Caller("heavy", weight=3))
    add(queue, [length_of_light] * 2000, Caller("light"))
    tokens = Counter()
    for _ in range(80):
        for sequence in step(queue):
            tokens[sequence.caller.name] += sequence.prompt_len
    assert tokens["heavy"] / tokens["light"] == pytest.approx(3, rel=0.1)


def test_a_caller_has_no_more_inputs_in_a_step_than_it_may_run():
    queue = new_queue()
    add(queue, [10] * 9, Caller("batch", max_running=2))
    add(queue, [10] * 5, Caller("other"))
    assert Counter(each.caller.name for each in step(queue)) == {"batch": 2, "other": 5}


def test_a_query_does_not_wait_for_its_callers_bulk_job_which_keeps_half_of_the_steps():
    queue = new_queue()
    bulk = add(queue, [256] * 200)
    queries = [add(queue, [length])[0] for length in (8, 600, 8, 600)]
    started = [each for _ in range(8) for each in step(queue)]
    assert set(queries) < set(started)
    assert set(bulk[:16]) < set(started)


def test_a_small_request_does_not_pass_a_more_urgent_one():
    queue = new_queue()
    urgent = add(queue, [256] * 16)
    later = Sequence(("link", next(_KEYS)), [1], 1, Sampling(0), own_priority=1)
    queue.add(later)
    queue.enqueue(later)
    assert [each for _ in range(4) for each in step(queue)] == urgent
