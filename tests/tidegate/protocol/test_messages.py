"""Link messages and commands: their bytes, and what becomes of malformed ones."""

import dataclasses
import json

import pytest

from readiness.records import Intent, Report
from tidegate.protocol import messages, wire
from tidegate.protocol.commands import (
    Caller,
    ChoiceStart,
    End,
    GiveBack,
    HandOff,
    Submit,
    decode_call,
    encode_call,
)
from tidegate.protocol.images import PromptImage
from tidegate.protocol.messages import Refusal, Step, StepAdapter
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.sampling import Fallback, Sampling
from tidegate.protocol.wire import Malformed

SUBMIT = Submit(1, [[5, 6]], [ChoiceStart(2, 0, 0, [7])], Sampling(4), prefix_hashes=[2**64 - 1])
IMAGE = PromptImage("a" * 64, start=0, end=2, width=8, height=8)
SCORE = (-0.5, 1, [(7, -0.5)])


def decode(array):
    return messages.decode(json.dumps(array).encode(), Intent())


def decode_commands(*commands):
    call = {"number": 1, "intent": None, "commands": commands}
    return decode_call(json.dumps(call).encode()).commands


def wire_submit(**changes):
    (_, fields), *_ = json.loads(encode_call(1, None, [SUBMIT]))["commands"]
    return ["submit", fields | changes]


@pytest.mark.parametrize(
    "message",
    [
        messages.NewIntent(Intent(epoch=3, pause="keep")),
        messages.Heartbeat(Report("w", "http://w", state="serving"), 4),
        messages.Accepted(1),
        messages.SubmitRefused(1, Refusal("invalid", "too long", "prompt")),
        Step(3, "v\u2028", [(2, 7), (3, 7, {"score": SCORE}), (4, None, {"finish": "length"})]),
        Step(3, "v", [(2, 7)], StepAdapter(5, "a1")),
        messages.Ended(2, "moved"),
        messages.PrefixesSeen([2**64 - 1]),
        messages.Room(-3),
        messages.ImagesMissing(1, [IMAGE.digest]),
    ],
)
def test_a_message_arrives_as_it_was_sent(message):
    assert messages.decode(messages.encode(message), Intent()) == [message]


def test_commands_arrive_as_they_were_sent():
    commands = [
        SUBMIT,
        End([2], "abort"),
        End([2], "stop"),
        HandOff([2], "http://w", 3),
        HandOff([2], "http://w", 3, adapter_generation=5),
        GiveBack(2),
    ]
    call = decode_call(encode_call(9, Intent(epoch=3), commands))
    assert (call.number, call.intent, call.commands) == (9, Intent(epoch=3), commands)


def test_no_field_of_a_submit_is_left_behind():
    assert "images" not in wire_submit()[1]
    assert "pooled" not in wire_submit()[1]
    assert "masks" not in wire_submit()[1]["sampling"]
    assert "logprob_token_ids" not in wire_submit()[1]["sampling"]
    assert "routed_experts_start" not in wire_submit()[1]["sampling"]
    assert "experts_from" not in wire_submit()[1]
    sampling = Sampling(4, masks=True, fallback=Fallback(("regex", "a")), logprob_token_ids=[7])
    sampling = dataclasses.replace(sampling, routed_experts_start=0)
    submit = dataclasses.replace(
        SUBMIT, sampling=sampling, caller=Caller("a", 2, 5), no_requeue=True, images=[(IMAGE,)]
    )
    submit = dataclasses.replace(submit, adapter="a", adapter_generation=5)
    submit = dataclasses.replace(submit, experts_from=[0] * len(submit.choices))
    submit = dataclasses.replace(
        submit, pooled=[PooledInput(second_start=1, skip=1)], holds_updates=True
    )
    assert decode_call(encode_call(1, None, [submit])).commands == [submit]
    ((_, fields),) = json.loads(encode_call(1, None, [submit]))["commands"]
    assert fields["stays"] is True
    assert len(fields) == len(dataclasses.fields(Submit))
    assert list(fields["sampling"]) == [field.name for field in dataclasses.fields(Sampling)]


def test_a_request_without_an_adapter_says_nothing_of_adapters():
    assert b"adapter" not in encode_call(1, None, [SUBMIT])
    assert encode_call(1, None, [HandOff([2], None, 3)]).endswith(b'["source",[[2],null,3]]]}')
    assert messages.encode(Step(3, "v", [(2, 7)])) == b'["step",3,"v",[[2,7]]]\n'


def test_no_file_goes_on_the_link():
    with_file = dataclasses.replace(IMAGE, file=b"pixels")
    call = encode_call(1, None, [dataclasses.replace(SUBMIT, images=[(with_file,)])])
    assert decode_call(call).commands[0].images == [(IMAGE,)]


@pytest.mark.parametrize("spans", [[[(1, 3)]], [[(1, 1)]], [[(0, 2), (1, 2)]], [[], []]])
def test_an_image_that_is_not_within_its_own_part_of_a_prompt_is_malformed(spans):
    fields = {"digest": IMAGE.digest, "width": 8, "height": 8}
    images = [[fields | {"start": start, "end": end} for start, end in own] for own in spans]
    (malformed,) = decode_commands(wire_submit(images=images))
    assert malformed.keys == [1]


def test_a_malformed_output_names_its_flaw():
    (malformed,) = decode(["step", 0, "v", [[3, 7, {"finish": "later"}]]])
    assert "finish" in malformed.cause


@pytest.mark.parametrize(
    "output", [[3], [3, "seven"], [3, None], [3, 7, {"score": 1}], [3, 7, {"finish": "later"}]]
)
def test_a_malformed_output_costs_only_its_own_choice(output):
    before, malformed, after = decode(["step", 0, "v", [[2, 7], output, [4, 8]]])
    assert (before, after) == (Step(0, "v", [(2, 7)]), Step(0, "v", [(4, 8)]))
    assert malformed.keys == [3]


@pytest.mark.parametrize(
    ("array", "keys"),
    [
        (["refused", 1, ["sleepy", "no", None]], [1]),
        (["refused", 1], [1]),
        (["end", 2, "bored"], [2]),
        (["accepted", 1, "gladly"], [1]),
        (["warm", "very"], []),
        (["news", 1], []),
    ],
)
def test_a_malformed_message_names_its_request(array, keys):
    (message,) = decode(array)
    assert isinstance(message, Malformed) and message.keys == keys


@pytest.mark.parametrize("array", [["step", 0, "v"], ["step", 0, "v", [["x", 7]]], ["end"], {}])
def test_a_line_that_any_stream_may_have_needed_breaks_the_link(array):
    with pytest.raises(ValueError):
        decode(array)


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (wire_submit(one_more=None), [1]),
        (wire_submit(sampling={"max_tokens": 4, "one_more": 1}), [1]),
        (wire_submit(sampling={"max_tokens": -1}), [1]),
        (wire_submit(prompts=[[]]), [1]),
        (wire_submit(prompts=[]), [1]),
        (wire_submit(choices=[]), [1]),
        (["abort", [2, "three"]], [2]),
        (["source", [[2], "http://w"]], [2]),
        (["dance", 1], []),
        (None, []),
    ],
)
def test_a_malformed_command_leaves_its_neighbours_alone(command, keys):
    before, malformed, after = decode_commands(wire_submit(), command, ["stop", [2]])
    assert (before, after) == (SUBMIT, End([2], "stop"))
    assert isinstance(malformed, Malformed) and malformed.keys == keys


@pytest.mark.parametrize("listed", ["5", "1, 2, 3, 4, 5", "99,5"])
def test_a_link_opens_to_a_peer_that_lists_our_version(listed):
    wire.check_version({"tidegate-link-version": listed})


@pytest.mark.parametrize("listed", [None, "1, 2, 3, 4", "55"])
def test_a_link_to_any_other_peer_is_refused(listed):
    with pytest.raises(wire.NoCommonVersion):
        wire.check_version({"tidegate-link-version": listed} if listed else {})
