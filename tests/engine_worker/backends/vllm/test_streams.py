"""A stream from vLLM that we can't follow counts as broken, so that its request is answered."""

import asyncio
from types import SimpleNamespace

import pytest

from engine_worker.backends.vllm.streams import Streams
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from tidegate.protocol.commands import Caller
from tidegate.protocol.sampling import Sampling

LAST_CHOICE = {"token_ids": [5], "finish_reason": "stop", "weight_versions": [{}]}


@pytest.mark.parametrize("event", [{"usage": "none"}, {"choices": [LAST_CHOICE]}])
def test_an_exception_in_following_a_stream_breaks_it(event):
    queue = SequenceQueue(10, 100, 1)
    sequence = Sequence(("link", 1), [5], 1, Sampling(8))
    queue.add(sequence)
    queue.enqueue(sequence)

    async def generate(body, on_event):
        on_event(event)

    async def follow():
        changed = asyncio.Event()
        upstream = SimpleNamespace(generate=generate)
        streams = Streams(upstream, queue, "tag", [], None, lambda: None, changed.set)
        streams.open_waiting()
        await asyncio.wait_for(changed.wait(), 10)
        assert "makes no sense" in streams.broken[sequence.id]

    asyncio.run(follow())


def test_the_followers_of_a_hand_off_begin_level_with_other_callers():
    queue = SequenceQueue(10, 100, 1)
    choices = [Sequence(("link", key), [5], 1, Sampling(8)) for key in range(2)]
    for sequence in choices:
        queue.add(sequence)
    queue.expect_handoff(choices, "a prefill worker")
    queue.enqueue(choices[0])
    queue.shares.of(Caller("other")).used = 100

    Streams(None, queue, "tag", [], None, None, None)._start_next()
    assert queue.waiting == choices[1:] and queue.totals.prompt_tokens == 1
    assert queue.shares.of(choices[0].caller).used == 101
