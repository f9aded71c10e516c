"""Routing by load and by prefix, and what /metrics and the log say of it."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.calls import GENERATE, complete, generate, stream


@pytest.fixture(scope="module")
def shared(module_fleet):
    return module_fleet.start(workers=3, gateways=2)


def hit_rate(fleet):
    """Of 48 conversations of 6 turns, which run 16 at a time and share a system prompt.

    Each turn goes to a random gateway.
    """

    def converse(seed):
        chance = random.Random(seed)
        history = [7] * 64
        usages = []
        for _ in range(6):
            history = history + chance.choices(range(3, 259), k=chance.randrange(30, 90))
            reply = chance.choice(fleet.gateways).call(
                GENERATE, generate(history, max_tokens=chance.randrange(10, 40))
            )
            history += reply["choices"][0]["token_ids"]
            usages.append(reply["usage"])
        return usages

    with ThreadPoolExecutor(16) as pool:
        usages = [usage for usages in pool.map(converse, range(48)) for usage in usages]
    return sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) / sum(
        u["prompt_tokens"] for u in usages
    )


def test_conversations_find_their_cache_and_still_spread(shared, fleet):
    single = hit_rate(fleet.start())
    spread = hit_rate(shared)
    print(f"hit rate: {single:.3f} on one worker, {spread:.3f} on three")
    assert spread >= 0.9 * single
    assert (
        min(worker.stats()["generated_tokens"] for worker in shared.workers)
        > shared.total("generated_tokens") / 8
    )


def test_a_group_of_samples_stays_together_until_its_worker_is_overloaded(shared):
    def running():
        return sorted(worker.stats()["running"] for worker in shared.workers)

    wait_for(lambda: all(not g.status()["gateway_requests"] for g in shared.gateways))
    gateway = shared.add_gateway()  # has no memory of other gateways' past load
    shared.wait_ready(3)
    calls = [stream(gateway, [9] * 500).read_tokens(1) for _ in range(8)]
    assert running() == [0, 0, 8]
    calls += [stream(gateway, [9] * 500).read_tokens(1) for _ in range(52)]
    assert running()[-1] <= 22
    for call in calls:
        call.hang_up()
    shared.wait_clean()


def test_gateways_page_covers_the_fleet_once(shared):
    complete(shared.gateway)
    samples = shared.gateway.samples()
    assert max(Counter((s.name, tuple(sorted(s.labels.items()))) for s in samples).values()) == 1
    assert shared.gateway.metric("vllm:generation_tokens_total", model_name="tiny") == shared.total(
        "generated_tokens"
    )
    assert len({s.labels["engine"] for s in samples if s.name == "vllm:num_requests_running"}) == 3
    assert all(
        int(s.labels["kv_cache_size_tokens"]) for s in samples if s.name == "vllm:cache_config_info"
    )
    counts = [
        shared.gateway.metric(f"vllm:{name}_seconds_count")
        for name in ("time_to_first_token", "inter_token_latency")
    ]
    assert 0 < sum(counts) <= shared.total("generated_tokens")
    assert "vllm:" not in shared.gateway.get("/metrics?scope=gateway").text


def test_callers_text_stays_text_in_metrics_and_logs(shared):
    label = 'a"} 1\n# HELP x\\'
    shared.gateway.call("/update_weight_version", {"new_version": label})
    assert shared.gateway.metric("tidegate_weight_version_info", version=label) == 1
    shared.gateway.post("/v1/completions", {"prompt": "a secret"}, headers={"x-request-id": '"}%s'})
    (line,) = wait_for(
        lambda: [e for e in shared.gateway.events("request") if e["request_id"] == '"}%s']
    )
    assert (line["status"], line["version"], line["completion_tokens"]) == (200, label, 16)
    assert shared.gateway.events("intent")[-1]["version"] == label
    assert "a secret" not in shared.gateway.output()
