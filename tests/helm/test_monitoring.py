"""The dashboard's, alerts' and scaler's queries, put to a Prometheus that scrapes rendered pods."""

import contextlib
import json
import re

import pytest

from loadtest.harness.processes import free_port
from loadtest.harness.proxy import Proxy
from loadtest.harness.waiting import wait_for
from tests.helm.chart import MONITORED
from tests.helm.pods import Pod
from tests.helm.prometheus import Prometheus

SELECTOR = r"[\w:]+\{[^}]*\}"
KEYS = '[callers.ann]\nkeys = ["ann-secret"]\n'
FALLBACK = "tidegate_engine_fallback"  # it has no series while all is well


@pytest.fixture(scope="module")
def release(run_locally):
    release = run_locally(MONITORED, {"keysFile": {"existingSecret": "callers"}})
    (release.folder / "callers").mkdir()
    (release.folder / "callers/keys.toml").write_text(KEYS)
    return release


@pytest.fixture(scope="module")
def prometheus(release, tmp_path_factory):
    release.start("redis", "gateway", "worker")
    release.wait_until_ready()
    # Requests are counted by status, so a series exists only once a request has ended that way.
    release.call("/v1/completions", prompt="a", max_tokens=2)
    release.call("/pause")
    assert release.control.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    release.call("/resume")
    # It starts only now. If it saw that count of errors rise, an alert would fire for minutes.
    with contextlib.closing(
        Prometheus(release.manifests, tmp_path_factory.mktemp("prometheus"))
    ) as prometheus:
        prometheus.wait_until_ready()
        wait_for(
            lambda: (
                prometheus.values("tidegate_ready") == [1] and prometheus.values("sum(up)") == [2]
            )
        )
        yield prometheus


def triggers(manifests):
    scaler = manifests.one("ScaledObject", "tidegate-worker")
    return {trigger["name"]: trigger["metadata"] for trigger in scaler["spec"]["triggers"]}


def queries(manifests):
    (dashboard,) = manifests.one("ConfigMap", "tidegate-dashboard")["data"].values()
    targets = [target for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    (group,) = manifests.one("PrometheusRule", "tidegate")["spec"]["groups"]
    return {
        "dashboard": [target["expr"].replace("$__rate_interval", "1m") for target in targets],
        "alerts": [rule["expr"] for rule in group["rules"]],
        "scaler": [trigger["query"] for trigger in triggers(manifests).values()],
    }


@pytest.mark.parametrize("source", ["dashboard", "alerts", "scaler"])
def test_every_query_runs_and_every_series_that_it_names_exists(release, prometheus, source):
    assert queries(release.manifests)[source]
    for query in queries(release.manifests)[source]:
        prometheus.values(query)
        unscoped = re.findall(r"vllm:\w+|tidegate_\w+", re.sub(SELECTOR, "", query))
        assert not unscoped, "it would count other releases too"
        selectors = re.findall(SELECTOR, query)
        assert selectors, query
        for selector in selectors:
            if selector.startswith(f"{FALLBACK}{{"):
                assert f"# TYPE {FALLBACK} gauge" in release.control.get("/metrics").text
                continue
            prometheus.wait_for_series(selector)
            for label in re.findall(r"by \((\w+)\)", query):
                prometheus.wait_for_series(selector.replace("{", f'{{{label}!="",'))


def test_a_workers_series_are_scraped_once(prometheus):
    assert prometheus.wait_for_series("count(vllm:num_requests_running)") == [1]


@pytest.mark.parametrize(("mode", "queued"), [("abort", 0), ("keep", 100)])
def test_a_pause_neither_scales_workers_nor_looks_like_an_outage(release, prometheus, mode, queued):
    def wanted_workers():
        scalers = triggers(release.manifests).values()
        return [
            prometheus.wait_for_series(scaler["query"])[0] / int(scaler["threshold"])
            for scaler in scalers
        ]

    wait_for(lambda: wanted_workers() == [0, 0] and not prometheus.active_alerts())
    release.call(f"/pause?mode={mode}")
    body = {"prompt": "a", "n": 100, "stream": True}
    try:
        with release.control.stream("POST", "/v1/completions", json=body):
            wait_for(lambda: prometheus.values("tidegate_paused") == [1])
            wait_for(lambda: prometheus.values("vllm:num_requests_waiting") == [queued])
            # A scrape that times out hides the pause until the next one.
            wait_for(lambda: wanted_workers() == [1, 1], describe=wanted_workers)
            wait_for(
                lambda: prometheus.active_alerts() == {"TidegatePausedTooLong"},
                10,
                prometheus.active_alerts,
            )
    finally:
        release.call("/resume")


def test_a_queue_without_a_pause_asks_for_more_workers(release, prometheus):
    scaler = triggers(release.manifests)["waiting"]
    body = {"prompt": "a", "n": 96, "max_tokens": 5000, "stream": True}
    queued = 96 - int(release.manifests.flag("worker", "max-num-seqs"))
    with release.control.stream("POST", "/v1/completions", json=body):
        wait_for(lambda: prometheus.values(scaler["query"]) == [queued])
        wait_for(lambda: "TidegateQueueBacklog" in prometheus.active_alerts())
    assert queued > int(scaler["threshold"])


def test_alert_fires_while_the_keys_file_is_broken(release, prometheus):
    keys_file = release.folder / "callers/keys.toml"
    keys_file.write_text("[callers.ann")
    try:
        wait_for(lambda: "TidegateKeysFileBroken" in prometheus.firing_alerts())
    finally:
        keys_file.write_text(KEYS)
    wait_for(lambda: "TidegateKeysFileBroken" not in prometheus.active_alerts())


def test_alert_fires_while_no_gateway_can_reach_a_worker(release, prometheus):
    # A proxy without a target closes every connection.
    with contextlib.closing(Proxy()) as proxy:
        port = free_port()
        flags = [f"--port={port}", f"--advertise=http://{proxy.address}"]
        worker = Pod(release.manifests, "worker", release.folder).start(*flags).process
        try:
            wait_for(
                lambda: "TidegateUnreachableWorkers" in prometheus.firing_alerts(),
                60,
                prometheus.active_alerts,
            )
            # It counts as stale too, but that alert would send the operator after its weights.
            assert "TidegateStaleWorkers" not in prometheus.active_alerts()

            proxy.target_port = port
            wait_for(lambda: "TidegateUnreachableWorkers" not in prometheus.active_alerts())
        finally:
            worker.kill()
    wait_for(lambda: len(release.status()["workers"]) == 1)
