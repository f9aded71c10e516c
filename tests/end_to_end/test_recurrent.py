"""A fleet on a model with recurrent layers gives transformers' logprobs, whatever intervenes."""

import pytest

from engine_worker.scheduling.step import BLOCK_SIZE
from loadtest.harness.waiting import wait_for
from tests.engine_worker.torch_engine.driving import prompt, reference, tensors_of
from tests.support.calls import GENERATE, complete, generate, stream
from tests.support.families import save_family
from tidegate import TrainerClient

pytestmark = pytest.mark.slow

FAMILY = "qwen3_5_text"
CONTEXT = 4096
TORCH = {"engine": "torch", "device": "cpu", "max_num_seqs": 4, "max_num_batched_tokens": 40}


def assert_follows(folder, tokens, choices, first=0):
    """`choices` are the pieces of one answer. Its tokens before `first` aren't checked."""
    answer = [token for choice in choices for token in choice["token_ids"]]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    rows = reference(folder, tokens + answer)[len(tokens) - 1 : -1]
    expected = [row[token].item() for row, token in zip(rows, answer, strict=True)]
    found = [entry["logprob"] for entry in entries]
    assert found[first:] and found[first:] == pytest.approx(expected[first:], abs=1e-4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [
        save_family(tmp_path_factory.mktemp("model"), FAMILY, seed, max_position_embeddings=CONTEXT)
        for seed in range(2)
    ]


@pytest.fixture(scope="module")
def started(module_fleet, folders):
    module_fleet.model = folders[0]
    return module_fleet.start(**TORCH)


@pytest.fixture
def hybrid(started, resumed_afterwards):
    yield started
    started.wait_clean()
    assert not started.total("state_slots_used")


def freeze_a_stream(hybrid, tokens, clear_cache=False):
    """Gives the stream, and how many tokens it has until the fleet resumes."""
    before = hybrid.total("generated_tokens")
    call = stream(hybrid.gateway, tokens, max_tokens=CONTEXT - len(tokens), logprobs=0)
    call.read_tokens(20)
    hybrid.gateway.call("/pause", mode="keep", clear_cache=clear_cache)
    return call, hybrid.total("generated_tokens") - before


def go_on(hybrid, call, frozen_at):
    hybrid.gateway.call("/resume")
    with call:
        return call.read_tokens(frozen_at + 20).choices()


@pytest.mark.parametrize("rewritten", [0, 5], ids=["kept whole", "with its last turn rewritten"])
def test_a_tenth_turn_costs_its_new_tokens(hybrid, rewritten):
    history = []
    for turn in range(10):
        tokens = history + prompt(30 + rewritten, seed=turn)
        before = hybrid.total("prefilled_tokens")
        choice = complete(hybrid.gateway, tokens, max_tokens=20, logprobs=0)
        history = tokens[: len(tokens) - rewritten] + choice["token_ids"]
    # The last answer is new too if what came before it has changed. A copy may be 8 tokens early.
    most = 35 + 20 + 3 if rewritten else 30 + 1
    assert hybrid.total("prefilled_tokens") - before < most + BLOCK_SIZE
    assert_follows(hybrid.model, tokens, [choice])


def test_choices_share_one_prefill(hybrid):
    tokens = prompt(100)
    before = hybrid.total("prefilled_tokens")
    reply = hybrid.gateway.call(GENERATE, generate(tokens, n=4, temperature=1, logprobs=0))
    assert hybrid.total("prefilled_tokens") - before == 96 + 4 * 4
    for choice in reply["choices"]:
        assert_follows(hybrid.model, tokens, [choice])


def test_a_cached_prompt_is_scored_whole(hybrid):
    tokens = prompt(90)
    complete(hybrid.gateway, tokens)
    scores = hybrid.gateway.call(GENERATE, generate(tokens, prompt_logprobs=0))["prompt_logprobs"]
    rows = reference(hybrid.model, tokens)
    for row, token, score in zip(rows[:-1], tokens[1:], scores[1:], strict=True):
        assert score[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)


def test_a_pause_keeps_the_state(hybrid):
    tokens = prompt(50)
    call, frozen_at = freeze_a_stream(hybrid, tokens)
    (worker,) = hybrid.gateway.status()["workers"]
    assert worker["state_slots_used"] == 1 and worker["kv_tokens"] >= CONTEXT
    assert_follows(hybrid.model, tokens, go_on(hybrid, call, frozen_at))
    assert hybrid.total("prefilled_tokens") == worker["prefilled_tokens"]


def test_a_stream_goes_on_after_a_sleep(hybrid):
    tokens = prompt(51)
    call, frozen_at = freeze_a_stream(hybrid, tokens)
    hybrid.gateway.call("/sleep", level=1, mode="keep")
    assert not hybrid.total("state_slots_used")
    hybrid.gateway.call("/wake_up")
    assert_follows(hybrid.model, tokens, go_on(hybrid, call, frozen_at))


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_push_leaves_no_old_state_to_new_requests(hybrid, folders, clear_cache):
    tokens = prompt(52, seed=clear_cache)
    call, frozen_at = freeze_a_stream(hybrid, tokens, clear_cache)
    prefilled = hybrid.total("prefilled_tokens")
    with TrainerClient(hybrid.gateway.url) as client:
        client.push(tensors_of(folders[1]), "trained")
        choices = go_on(hybrid, call, frozen_at)
        assert (hybrid.total("prefilled_tokens") > prefilled) == clear_cache
        if clear_cache:
            assert_follows(folders[1], tokens, choices, first=frozen_at)
        assert_follows(folders[1], tokens, [complete(hybrid.gateway, tokens, logprobs=0)])
        client.update_from_disk(str(folders[0]), "as at first")


def test_a_stream_goes_on_when_its_worker_dies(hybrid):
    tokens = prompt(53)
    first = hybrid.workers[0]
    call, frozen_at = freeze_a_stream(hybrid, tokens)
    second = hybrid.add_worker(**TORCH)
    wait_for(lambda: len(hybrid.gateway.status()["workers"]) == 2, seconds=120)
    first.kill()
    wait_for(lambda: len(hybrid.gateway.status()["workers"]) == 1)
    assert_follows(hybrid.model, tokens, go_on(hybrid, call, frozen_at))
    assert second.stats()["prefilled_tokens"] == len(tokens) + frozen_at


def test_a_hand_off_brings_the_state_for_every_choice(hybrid):
    prefill = hybrid.add_worker(role="prefill", **TORCH)
    hybrid.wait_ready(2)
    # The second has a part of its blocks on both workers, and the third has all of them.
    for tokens in (prompt(132), prompt(132) + prompt(48), prompt(132)):
        before = hybrid.total("prefilled_tokens") - prefill.stats()["prefilled_tokens"]
        reply = hybrid.gateway.call(GENERATE, generate(tokens, n=2, temperature=1, logprobs=0))
        after = hybrid.total("prefilled_tokens") - prefill.stats()["prefilled_tokens"]
        assert after - before == 2 * 4
        for choice in reply["choices"]:
            assert_follows(hybrid.model, tokens, [choice])
    prefill.close()


def test_a_model_without_attention_is_handed_off(fleet, tmp_path):
    fleet.model = save_family(tmp_path / "model", "mamba2")
    fleet.add_worker(role="prefill", max_model_len=256, **TORCH)
    decode = fleet.add_worker(max_model_len=256, **TORCH)
    fleet.add_gateway()
    fleet.wait_ready(2)
    tokens = prompt(100)
    assert_follows(fleet.model, tokens, [complete(fleet.gateway, tokens, logprobs=0)])
    assert decode.stats()["prefilled_tokens"] == 4
