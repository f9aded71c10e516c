"""A prompt's routed experts cross a link once, and hold up only their own request."""

import asyncio

import numpy as np
import orjson

from engine_worker.membership.links import Links
from engine_worker.scheduling.experts import ExpertStore
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import Result
from readiness.records import WeightsId
from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.messages import Ended
from tidegate.protocol.sampling import Sampling

SHAPE = ExpertShape(layers=64, top_k=8, experts=128)  # so a piece has 256 rows
PLAIN = 9  # the key of a choice that wants none


class Recording:
    """Stands for a link's connection."""

    def __init__(self):
        self.lines = []

    def write_chunk(self, data):
        self.lines += map(orjson.loads, data.splitlines())

    async def drained(self):
        pass

    def summary(self):
        """Each piece's first position, each token's key as a string, and each ending."""
        for line in self.lines:
            for key, _, *extra in line[3] if line[0] == "step" else ():
                piece = extra[0].get("prompt_experts") if extra else None
                yield piece[0] if piece else str(key)
            if line[0] == "end":
                yield line[2]


def rows_for(chunk, value=1):
    return np.full((chunk.end - chunk.start, SHAPE.layers, SHAPE.top_k), value, np.uint8)


def new_scheduler(blocks):
    return Scheduler(MemoryPlan(blocks), 2048, 8, 2048, experts=ExpertStore(SHAPE, blocks))


def add(scheduler, key, tokens, **fields):
    sequence = Sequence(("link", key), tokens, len(tokens), Sampling(max_tokens=9), **fields)
    scheduler.add(sequence)
    scheduler.enqueue(sequence)
    return sequence


async def sent_in_two_steps(then):
    scheduler = new_scheduler(blocks=128)
    request = Request([("link", 1), ("link", 2)])
    for _, key in request.ids:
        add(scheduler, key, [5] * 1000, request=request, experts_from=0)
    add(scheduler, PLAIN, [6])
    links = Links(on_close=lambda link: None)
    connection = Recording()
    link = links.open("link", connection)
    for _ in range(2):
        results = [Result(7, experts=rows_for(chunk)) for chunk in scheduler.schedule()]
        links.send_step(WeightsId(), scheduler.complete(results))
    then(link.backlogs)
    while links.has_backlog:
        await asyncio.sleep(0)
    link.flush()
    return list(connection.summary())


def test_other_streams_go_first_and_a_requests_own_messages_follow_its_rows():
    sent = asyncio.run(sent_in_two_steps(lambda backlogs: backlogs.send(2, Ended(2, "moved"))))
    assert sent == ["9", "9", 0, 256, 512, 768, "1", "2", "1", "2", "moved"]


def test_no_rows_are_sent_for_a_caller_who_has_left():
    assert asyncio.run(sent_in_two_steps(lambda backlogs: backlogs.drop([1, 2]))) == ["9", "9"]


def test_a_hand_offs_rows_outlast_a_step_of_their_blocks_last_owner():
    scheduler = new_scheduler(blocks=1)
    sequence = add(scheduler, 1, [5] * 10)
    (chunk,) = scheduler.schedule()
    scheduler.finish(sequence.id)
    received = bytes([2]) * scheduler.experts.block_bytes
    scheduler.receive_experts(chunk.blocks, memoryview(received))
    scheduler.complete([Result(7, experts=rows_for(chunk))])
    assert scheduler.experts.read_blocks(chunk.blocks) == received
