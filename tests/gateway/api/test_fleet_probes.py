"""What load balancers read: totals of the workers' metrics, and /ready within its limit."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.api.worker_metrics import WorkerTotals
from loadtest.harness.waiting import wait_for
from tests.support.calls import complete, stream

GENERATED = "vllm:generation_tokens_total"


def samples_named(name, page):
    families = text_string_to_metric_families(page)
    return [each for family in families for each in family.samples if each.name == name]


@pytest.mark.parametrize("path", ["/metrics?scope=totals", "/metrics/totals"])
def test_totals_have_one_series_for_all_workers(fleet, path):
    def series(name):
        return samples_named(name, fleet.gateway.get(path).text)

    fleet.add_gateway()
    assert series("vllm:num_requests_running") == []
    for memory in ("16MiB", "48MiB"):
        fleet.add_worker(kv_cache_memory=memory)
    fleet.wait_ready(2)
    complete(fleet.gateway)
    with stream(fleet.gateway).read_tokens(20), stream(fleet.gateway).read_tokens(20):
        fleet.gateway.call("/pause", mode="keep", clear_cache="false")
        wait_for(lambda: series("vllm:num_requests_running"))
        (running,) = series("vllm:num_requests_running")
        (usage,) = series("vllm:kv_cache_usage_perc")
        (pool,) = series("vllm:cache_config_info")
        (first_tokens,) = series("vllm:time_to_first_token_seconds_count")
        pools = [each for each in fleet.gateway.samples() if each.name == pool.name]
        blocks = sum(int(each.labels["num_gpu_blocks"]) for each in pools)
        assert (running.value, first_tokens.value) == (2, 3)
        assert int(pool.labels["num_gpu_blocks"]) == blocks
        assert usage.value == pytest.approx(fleet.total("kv_blocks_used") / blocks)


def test_totals_are_computed_once_for_many_scrapes(fleet):
    gateway = fleet.start().gateway
    pages = set()
    began = time.monotonic()
    for _ in range(20):
        gateway.get("/nowhere")  # which changes a count
        pages.add(gateway.get("/metrics/totals").text)
    assert len(pages) <= 1 + (time.monotonic() - began)
    wait_for(lambda: gateway.get("/metrics/totals").text not in pages)


@pytest.mark.slow
def test_counts_never_fall_when_a_worker_freezes_or_leaves(fleet):
    def generated(path):
        return sum(each.value for each in samples_named(GENERATED, gateway.get(path).text))

    fleet.common["lease"] = 30
    gateway = fleet.start().gateway
    complete(gateway)
    tokens = generated("/metrics")
    assert tokens > 0
    with fleet.workers[0].frozen():
        assert generated("/metrics/totals") == generated("/metrics") == tokens
    fleet.workers[0].popen.terminate()
    wait_for(lambda: "vllm:num_requests_running" not in gateway.get("/metrics/totals").text)
    assert generated("/metrics/totals") == tokens


def test_a_worker_that_comes_back_is_not_counted_twice():
    def total(**counts):
        lines = f'# HELP {GENERATED} .\n# TYPE {GENERATED} counter\n{GENERATED}{{engine="%s"}} %d\n'
        pages = {worker: (lines % (worker, count)).encode() for worker, count in counts.items()}
        (sample,) = samples_named(GENERATED, totals.page(pages).decode())
        return sample.value

    totals = WorkerTotals()
    assert [total(a=5, b=7), total(b=8), total(), total(a=6, c=1)] == [12, 13, 13, 15]


@pytest.mark.slow
def test_ready_answers_before_a_frozen_redis_is_given_up_on(fleet):
    fleet.common["lease"] = 30  # Redis then gets 12 s
    gateway = fleet.start().gateway
    with fleet.redis.process.frozen():
        assert gateway.get("/ready", timeout=8).status_code == 200
        assert gateway.status()["redis_up"]
