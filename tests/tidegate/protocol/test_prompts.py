"""A large call's prompts are parsed only when they are needed, and mean what they would have."""

from dataclasses import replace

import pytest

from engine_worker.membership.admission import sequences_of
from engine_worker.membership.member import Member
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from readiness.records import Model
from tidegate.protocol import prompts
from tidegate.protocol.commands import ChoiceStart, End, Submit, decode_call, encode_call
from tidegate.protocol.images import PromptImage
from tidegate.protocol.sampling import Sampling

LONG = list(range(1000)) * 4


def submit_of(token_lists, **fields):
    starts = [ChoiceStart(index, index, 0, []) for index in range(len(token_lists))]
    return Submit(0, token_lists, starts, Sampling(1), **fields)


def through_a_link(*commands):
    decoded = decode_call(encode_call(1, None, list(commands))).commands
    for command in decoded:
        for prompt in getattr(command, "prompts", ()):
            prompt.vocab_size = 1000
    return decoded


def test_a_large_call_means_the_same_whatever_its_strings_hold():
    large = submit_of([LONG] * 100, cache_salt=',"prompts":[[1]]')
    small = submit_of([[7], [8, 9]])
    first, end, second = through_a_link(large, End([3], "abort"), small)
    assert end == End([3], "abort")
    for found, sent in ((first, large), (second, small)):
        assert [len(each) for each in found.prompts] == [len(each) for each in sent.prompts]
        assert replace(found, prompts=[each.read() for each in found.prompts]) == sent


def test_a_prompt_with_images_is_parsed_at_once():
    images = [(PromptImage("a" * 64, start=0, end=2, width=8, height=8),), *[()] * 99]
    (submit,) = through_a_link(submit_of([LONG] * 100, images=images))
    with_image, without, *_ = sequences_of("link", submit, 0, adapters={})
    assert (with_image.tokens, without.tokens) == (LONG, [])


def test_only_the_prompts_that_start_are_parsed(monkeypatch):
    (submit,) = through_a_link(submit_of([[index, *LONG] for index in range(100)]))
    parsed = []
    read = prompts.UnreadPrompt.read
    monkeypatch.setattr(prompts.UnreadPrompt, "read", lambda self: parsed.append(1) or read(self))
    scheduler = Scheduler(MemoryPlan(10_000), 10_000, max_num_seqs=256, max_batched_tokens=5000)
    member = Member(scheduler, Model("m", "d"), "", 1000, on_end=None)
    member.admit(member.hold("link", submit, 0))
    assert [chunk.tokens for chunk in scheduler.schedule()] == [[0, *LONG], [1, *LONG]]
    assert len(parsed) == 2


@pytest.mark.parametrize("flawed", [[], [1000], [-1], [1.5], ["1"], [True]])
def test_a_flawed_prompt_raises_when_it_is_read(flawed):
    (submit,) = through_a_link(submit_of([LONG] * 100 + [flawed]))
    with pytest.raises(ValueError, match=r"vocabulary|validation error"):
        submit.prompts[-1].read()
