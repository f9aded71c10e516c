"""The check of logprobs passes a real choice of the torch engine, and no doctored copy of it."""

from dataclasses import replace

import pytest

from loadtest.chaos.check_streams import check_streams
from loadtest.chaos.history import Exchange, History, Output, Period, Request, WeightVersion
from loadtest.chaos.spans import Label, spans_of
from loadtest.chaos.transformers_reference import TransformersReference
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, stream
from tests.support.gated_worker import Gates
from tests.support.settings import TORCH

PROMPT = (5, 6, 7)
SEED = 3
# Fixed, since at some tokens two weights happen to give nearly the same logprob.
COMMIT_AT = 11


@pytest.fixture(scope="module")
def sound(module_fleet, checkpoints):
    """A choice that keeps its KV through a commit, and later has it computed again."""
    gates = Gates(module_fleet.folder / "gates")
    fleet = module_fleet.start(**TORCH, **gates.settings)
    gateway = fleet.gateway

    def let_it_sample():
        enough = fleet.total("generated_tokens") + 10
        wait_for(lambda: fleet.total("generated_tokens") > enough)

    last_step = gates.arrivals("step") + COMMIT_AT
    gates.allow("step", last_step - 1)
    call = stream(gateway, PROMPT, temperature=1, seed=SEED, logprobs=0)
    gates.pause_at_step(gateway, last_step, "mode=keep&clear_cache=false")
    update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    gateway.call("/update_weights_from_disk", update)
    gateway.call("/resume")
    let_it_sample()
    gateway.call("/pause", mode="keep", clear_cache=True)
    gateway.call("/resume")
    let_it_sample()
    gateway.call("/abort_requests")
    call.finish()

    output = Output(call.tokens(), finishes=["abort"], spans=call.terminal()["weight_versions"])
    for choice in call.choices():
        output.logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert [span["version"] for span in output.spans] == ["default", "v1"]
    assert output.spans[1]["start"] == COMMIT_AT
    return output


@pytest.fixture
def breaches(tiny, checkpoints):
    def check(output, prompt=PROMPT, seed=SEED, keeps_kv=True):
        request = Request("generate", prompt, max_tokens=ENDLESS, seed=seed)
        exchange = Exchange("r0", request, Period(1, 2), prompt, [output], ending="hung up")
        history = History(exchanges=[exchange], abort_periods=[Period(1, 2)])
        for label, checkpoint in checkpoints.items():
            history.versions[label] = WeightVersion(checkpoint, keeps_kv=keeps_kv)
        return list(check_streams(history, TransformersReference(history, tiny)))

    return check


def assert_wrong_token(breaches, position=None):
    (breach,) = breaches
    assert breach.promise == "invariant 7"
    assert f"{'' if position is None else position} has logprob" in breach.detail


def relabelled(output, commit_at, label="v1"):
    labels = ["default"] * commit_at + [label] * (len(output.tokens) - commit_at)
    return replace(output, spans=spans_of(list(map(Label, labels))))


def test_sound_choice_passes(sound, breaches):
    assert breaches(sound) == []


def test_older_kv_that_nobody_asked_to_keep_is_caught(sound, breaches):
    assert_wrong_token(breaches(sound, keeps_kv=False), position=sound.spans[1]["start"])


def test_label_of_other_weights_is_caught(sound, breaches):
    commit_at = sound.spans[1]["start"]
    assert_wrong_token(breaches(relabelled(sound, commit_at, label="v2")))


@pytest.mark.parametrize("shift", [-1, 1])
def test_span_that_is_off_by_one_token_is_caught(sound, breaches, shift):
    commit_at = sound.spans[1]["start"]
    assert_wrong_token(breaches(relabelled(sound, commit_at + shift)))


def test_one_logprob_that_is_slightly_off_is_caught(sound, breaches):
    doctored = replace(sound, logprobs=[*sound.logprobs[:-1], sound.logprobs[-1] + 0.01])
    assert_wrong_token(breaches(doctored), position=len(sound.tokens) - 1)


def test_new_request_on_the_kv_of_older_weights_is_caught(sound, breaches):
    """The tokens after the commit are passed off as the whole of another request."""
    commit_at = sound.spans[1]["start"]
    tokens = sound.tokens[commit_at:]
    spans = spans_of([Label("v1")] * len(tokens))
    tail = replace(sound, tokens=tokens, logprobs=sound.logprobs[commit_at:], spans=spans)
    assert_wrong_token(breaches(tail, prompt=(*PROMPT, *sound.tokens[:commit_at])))


def test_greedy_choice_must_take_the_likeliest_tokens(sound, breaches):
    assert_wrong_token(breaches(sound, seed=0))


def test_missing_logprobs_are_caught(sound, breaches):
    (breach,) = breaches(replace(sound, logprobs=[]))
    assert "came with 0 logprobs" in breach.detail
