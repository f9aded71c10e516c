"""A stream from vLLM that we can't follow counts as broken, so that its request is answered."""

import asyncio
from types import SimpleNamespace

import pytest

from engine_worker.backends.vllm.streams import Streams
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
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
