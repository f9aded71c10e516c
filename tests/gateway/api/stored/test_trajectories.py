"""From calls to trajectories."""

import base64
import itertools
import random
from collections import Counter

import numpy as np
import pytest

from gateway.api.stored.trajectories import episode_json, tree_of
from gateway.text.events import AdapterSpan, Span
from tests.gateway.api.stored.calls import as_json, call


def tokens_of(episode):
    return [trajectory["token_ids"] for trajectory in episode["trajectories"]]


def reasons_of(episode):
    return [each["reason"] for each in episode["left_out"]]


def test_everything_in_a_trajectory_lines_up_with_its_tokens():
    rows = np.arange(8 * 4, dtype=np.uint16).reshape(8, 2, 2)
    first = call(
        [1, 2],
        [4, 8],
        spans=[Span("a", 0, 1), AdapterSpan("b", 1, 2, "base")],
        facts={"id": "one"},
        routed_experts=rows[:3],
    )
    second = call(
        [5, 6],
        [12, 7, 16],
        first,
        logprobs=np.array([-3, np.nan, -4], np.float32),  # the gateway wrote the second
        masks=[np.array(ids, np.int32) for ids in ([12, 1], [], [16])],
        facts={"id": "two"},
        routed_experts=rows[3:],
    )
    (trajectory,) = as_json([first, second])["trajectories"]
    experts = trajectory.pop("routed_experts")
    data = np.frombuffer(base64.b64decode(experts["data"]), experts["dtype"])
    assert np.array_equal(data.reshape(experts["shape"]), rows)
    assert trajectory == {
        "token_ids": [1, 2, 4, 8, 5, 6, 12, 7, 16],
        "loss_mask": [0, 0, 1, 1, 0, 0, 1, 0, 1],
        "logprobs": [0, 0, -1, -2, 0, 0, -3, 0, -4],
        "sampling_masks": [*[None] * 6, [12, 1], None, [16]],
        "weight_versions": [
            {"version": "a", "start": 2, "end": 3},
            {"version": "b", "start": 3, "end": 4, "base_version": "base"},
            {"version": "v", "start": 6, "end": 9},
        ],
        "calls": [
            {"id": "one", "start": 0, "output_start": 2, "end": 4},
            {"id": "two", "start": 4, "output_start": 6, "end": 9},
        ],
    }
    first.routed_experts = None
    assert as_json([first, second])["trajectories"][0]["routed_experts"] is None


def test_a_prompt_sent_again_is_a_retry_unless_the_calls_overlapped():
    first = call([1], [2])
    assert tokens_of(as_json([first, call([1], [3])])) == [[1, 2], [1, 3]]
    retried = [first, call([1], [3], began_after=1)]
    assert (tokens_of(as_json(retried)), reasons_of(as_json(retried))) == ([[1, 3]], ["retried"])
    assert tokens_of(as_json(retried, keep_retried=True)) == [[1, 2], [1, 3]]


def in_a_row(*prompts, **fields):
    return [
        call([prompt], [10 + place], began_after=place, **fields)
        for place, prompt in enumerate(prompts)
    ]


def test_samples_from_a_pool_of_threads_all_count():
    calls = [call([1], [10 + place], began_after=max(0, place - 1)) for place in range(6)]
    assert not reasons_of(as_json(calls))


def test_a_prompt_that_comes_again_after_other_work_is_no_retry():
    assert not reasons_of(as_json(in_a_row(1, 2, 1)))
    assert reasons_of(as_json(in_a_row(1, 1, 1, 2))) == ["retried"] * 2


def test_a_client_that_says_it_is_not_retrying_keeps_its_samples_unless_the_last_took_their_place():
    samples = in_a_row(1, 1, 1, is_first_attempt=True)
    for chosen, left_out in zip(samples, (0, 0, 2), strict=True):
        episode = as_json([*samples, call([2], [3], chosen, began_after=3)])
        assert reasons_of(episode) == ["retried"] * left_out
    assert not reasons_of(as_json(samples))


def test_the_choices_of_a_reply_are_retried_together_or_not_at_all():
    first, second = (
        [call([1], [after + i], began_after=after, facts={"choice": i}) for i in range(2)]
        for after in (0, 2)
    )
    assert reasons_of(as_json(first + second)) == ["retried"] * 2
    assert not reasons_of(as_json([*first, *second, call([7], [8], first[0], began_after=4)]))


def test_a_call_that_the_agent_went_on_from_counts_whatever_else_is_known():
    first = call([1], [2], is_abandoned=True)
    calls = [first, call([1], [3], began_after=1), call([4], [5], first, began_after=2)]
    assert tokens_of(as_json(calls)) == [[1, 3], [1, 2, 4, 5]]


def test_calls_with_the_same_tokens_are_one():
    twins = [call([1], [2], facts={"id": id}) for id in ("one", "two")]
    episode = as_json([*twins, call([3], [4], twins[1]), call([5], [6], twins[0])])
    assert tokens_of(episode) == [[1, 2, 3, 4], [1, 2, 5, 6]]
    assert [each["loss_mask"] for each in episode["trajectories"]] == [[0, 1, 0, 1], [0, 0, 0, 1]]
    assert episode["left_out"] == [{"id": "two", "reason": "duplicate", "duplicate_of": "one"}]


@pytest.mark.parametrize(
    "facts", [{"images": [{"digest": "blue"}]}, {"model": "adapter"}, {"choice": 1}]
)
def test_the_same_tokens_for_another_image_model_or_choice_are_no_duplicate(facts):
    one, other = call([1], [2]), call([1], [2], facts=facts)
    episode = as_json([one, other, call([3], [4], other)])
    assert tokens_of(episode) == [[1, 2], [1, 2, 3, 4]]
    assert episode["trajectories"][1]["calls"][0].items() >= facts.items()


@pytest.mark.parametrize("seed", range(5))
def test_each_token_that_an_agent_received_is_in_the_loss_once_and_no_other_is(seed):
    rng = random.Random(seed)
    for _ in range(40):
        calls, received = _run_an_unlucky_agent(rng)
        episode = as_json(calls)
        in_loss = Counter()
        for trajectory in episode["trajectories"]:
            tokens = trajectory["token_ids"]
            assert tokens in received.values()
            columns = zip(tokens, trajectory["loss_mask"], trajectory["logprobs"], strict=True)
            for token, counts, logprob in columns:
                in_loss[token] += counts
                assert not counts or logprob == -token / 4
        assert +in_loss == Counter(token for each in received for token in each.output.tolist())
        for one, other in itertools.permutations(tokens_of(episode), 2):
            assert one != other[: len(one)]
        shown = {each["id"] for one in episode["trajectories"] for each in one["calls"]}
        assert len(shown) + len(episode["left_out"]) == len(calls)


def _run_an_unlucky_agent(rng):
    """All that was recorded, and the whole context after each reply that reached the agent."""
    unique = itertools.count(1)
    calls = []
    received = {}

    def tokens(least):
        return list(itertools.islice(unique, rng.randint(least, 3)))

    def ask(parent, prompt, began_after, **fields):
        facts = {"id": len(calls)}
        calls.append(
            call(prompt, tokens(1), parent, began_after=began_after, facts=facts, **fields)
        )
        return calls[-1]

    for _ in range(rng.randint(0, 12)):
        parent = rng.choice([None, *received, *list(received)[-1:] * 6])
        prompt = tokens(1)
        if rng.random() < 0.15:  # it gives up on this one
            ask(parent, prompt, len(calls), is_abandoned=True)
            continue
        while rng.random() < 0.3:  # the reply is lost, whether or not a gateway notices
            ask(parent, prompt, len(calls), is_abandoned=rng.random() < 0.5)
        began_after = len(calls)
        for _ in range(rng.choice([1, 1, 1, 3])):  # in parallel
            reply = ask(parent, prompt, began_after)
            received[reply] = [*received.get(parent, []), *prompt, *reply.output.tolist()]
    return calls, received


def test_a_large_episode_is_rendered_in_small_pieces():
    size = 100_000
    masks = [np.arange(size, dtype=np.int32)] * 2
    rows = np.zeros((size + 1, 8, 4), np.uint8)
    large = call(range(size), [1, 2], masks=masks, routed_experts=rows)
    assert max(map(len, episode_json({"id": "x"}, tree_of([large])))) < 200_000
