"""An exception in a step fails the request that caused it. The worker and the rest go on."""

from itertools import count

import pytest
import torch

from loadtest.harness.fleet import Fleet
from loadtest.harness.waiting import wait_for
from tests.support import failing_steps_worker as bugs
from tests.support.calls import GENERATE, Call, generate
from tests.support.logprobs import model_of

OUTPUT_TOKENS = 20
_stems = count(5)


@pytest.fixture(scope="module", params=["on", "off"], ids=["overlapped", "in turn"])
def buggy(request, tmp_path_factory, tiny):
    """Not `module_fleet`, which allows no traceback in a log."""
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), tiny, lease=30)
    try:
        yield fleet.start(module=bugs.__name__, engine="torch", device="cpu", overlap=request.param)
    finally:
        fleet.close()
        print(fleet.logs())


@pytest.fixture(scope="module")
def reference(tiny):
    return model_of(tiny)


def start_in_one_step(fleet, seeds):
    """A request for each seed. Each later one takes the blocks that the first is yet to write."""
    stem = [next(_stems), *range(50, 90)]
    fleet.gateway.call("/pause", mode="keep")
    calls = []
    for index, seed in enumerate(seeds):
        prompt = [*stem, 100 + index]
        body = generate(prompt, seed=seed, n=2, temperature=1, logprobs=0, max_tokens=OUTPUT_TOKENS)
        calls.append((prompt, Call(fleet.gateway, GENERATE, body)))
        wait_for(lambda: fleet.total("waiting") == 2 * len(calls))
    fleet.gateway.call("/resume")
    return calls


def assert_is_answered_rightly(prompt, call, reference):
    for choice in call.json()["choices"]:
        tokens = choice["token_ids"]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(OUTPUT_TOKENS), tokens].tolist()
        found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, id=stage) for stage, seed in bugs.SEEDS.items()),
        pytest.param(bugs.SEEDS["forward"] + bugs.LATE, id="a later forward"),
        pytest.param(bugs.SEEDS["collect"] + bugs.LATE, id="a later collect"),
    ],
)
def test_only_the_culprits_fail(buggy, reference, seed):
    seeds = [seed, 1000, 1001, seed, 1002]
    for own_seed, (prompt, call) in zip(seeds, start_in_one_step(buggy, seeds), strict=True):
        if own_seed == seed:
            assert call.json()["error"]["type"] == "server_error"
        else:
            assert_is_answered_rightly(prompt, call, reference)
    buggy.wait_clean()
    assert not buggy.gateway.events("link down")


def test_nobody_is_blamed_if_only_the_whole_batch_fails(buggy, reference):
    for prompt, call in start_in_one_step(buggy, [1000, bugs.FAILS_IN_COMPANY, 1001]):
        assert_is_answered_rightly(prompt, call, reference)


def test_a_worker_whose_every_step_fails_exits_and_its_requests_move(buggy):
    (broken,) = buggy.workers
    calls = start_in_one_step(buggy, [1000, bugs.BREAKS_THE_ENGINE])
    assert broken.popen.wait(30)
    assert "the engine fails even a trivial step" in broken.output()
    buggy.add_worker(engine="torch", device="cpu")
    for _, call in calls:
        assert len(call.json()["choices"][0]["token_ids"]) == OUTPUT_TOKENS
