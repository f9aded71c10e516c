"""A release of several models: as it renders, on a real API server, and as local processes."""

import contextlib
import json
import re

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.processes import free_port
from loadtest.harness.waiting import wait_for
from tests.helm.chart import CHART, EVERY_OPTION, IMAGE, MONITORED, merged, selects, warnings_in
from tests.helm.pods import Pod
from tests.helm.prometheus import Prometheus
from tests.support.pooling_models import write_embedder

EMBEDDER = {"models": {"embed": {"model": "org/embed", "worker": {"gpu": {"count": 0}}}}}
TUNED = {
    "models": {
        "tuned": {
            "model": "org/tuned",
            "servedModelName": ["tuned", "gpt-5"],
            "weights": {"source": "org/better", "version": "v2"},
            "adapters": {"pirate": {"source": "org/pirate"}},
            "gateway": {"settings": {"tool-call-parser": "hermes", "return-sampling-mask": False}},
            "worker": {"settings": {"enable-lora": True}, "autoscaling": {"enabled": True}},
            "prefill": {"replicas": 1},
        }
    }
}


@pytest.fixture(scope="module")
def three(helm):
    first = {"gateway": {"settings": {"reasoning-parser": "qwen3"}}}
    return helm.render(EVERY_OPTION, first, EMBEDDER, TUNED)


def test_adding_a_model_changes_no_other_models_pods(helm, three):
    def templates(manifests):
        return {name: json.dumps(pod) for name, pod in manifests.pods().items()}

    one = templates(helm.render(EVERY_OPTION))
    two = templates(helm.render(EVERY_OPTION, TUNED))
    for name in ("worker", "redis"):
        assert one[name] == two[name] == templates(three)[name]
    for name in ("worker-tuned", "prefill-tuned"):
        assert two[name] == templates(three)[name]


def test_each_deployment_selects_only_its_own_pods(three):
    for workload in three.of_kind("Deployment", "PodDisruptionBudget"):
        selector = workload["spec"]["selector"]["matchLabels"]
        selected = [name for name, pod in three.pods().items() if selects(selector, pod)]
        assert selected == [workload["metadata"]["name"].removeprefix("tidegate-")]


def test_gateways_follow_every_fleet_with_its_own_flags(three):
    first, embed, tuned = (
        three.flag(pod, "fleet") for pod in ("worker", "worker-embed", "worker-tuned")
    )
    arguments = three.container("gateway")["args"]
    assert {each for each in arguments if re.match("--(per-)?fleet|.*parser", each)} == {
        *(f"--fleet={fleet}" for fleet in (first, embed, tuned)),
        f"--per-fleet={first}:served-model-name=policy",
        f"--per-fleet={first}:reasoning-parser=qwen3",
        f"--per-fleet={embed}:served-model-name=org/embed",
        f'--per-fleet={tuned}:served-model-name=["tuned","gpt-5"]',
        f"--per-fleet={tuned}:tool-call-parser=hermes",
        f"--per-fleet={tuned}:return-sampling-mask=false",
    }
    assert three.flag("prefill-tuned", "fleet") == tuned


def test_the_routes_have_a_name_that_outlasts_every_fleet(helm, three):
    name = {"name": "TIDEGATE_ROUTES_NAME", "value": "fleets.tidegate"}
    for manifests in (three, helm.render({"model": "org/another"})):
        assert name in manifests.container("gateway")["env"]


def test_a_model_takes_the_firsts_values_but_not_what_describes_that_model(helm):
    settings = {"max-model-len": 9000, "threads": 3}
    big = {"engine": "vllm", "replicas": 8, "gpu": {"count": 4}, "settings": settings}
    small = {"model": "org/small", "worker": {"engine": "torch"}}
    manifests = helm.render({"revision": "abc", "worker": big, "models": {"small": small}})
    assert manifests.one("Deployment", "tidegate-worker-small")["spec"]["replicas"] == 1
    assert manifests.container("worker-small")["resources"]["limits"] == {"nvidia.com/gpu": 1}
    flags = [manifests.flag("worker-small", name) for name in (*settings, "revision")]
    assert flags == [None, "3", None]


def test_network_policies_cover_and_admit_a_further_models_pods(three):
    def admitted(target):
        policy = three.one("NetworkPolicy", f"tidegate-{target}")["spec"]
        peers = [each["podSelector"] for rule in policy["ingress"] for each in rule["from"]]
        pods = three.pods().items()
        return {name for name, pod in pods for each in peers if selects(each["matchLabels"], pod)}

    assert admitted("gateway") >= {"weights-tuned", "load-tuned", "unload-tuned"}
    assert admitted("redis") >= {"worker-embed", "prefill-tuned"}
    covered = three.one("NetworkPolicy", "tidegate-worker")["spec"]["podSelector"]["matchLabels"]
    assert selects(covered, three.pods()["worker-embed"])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"servedModelName": ["b", "first"]}, 'model and models.b.model would both answer to "f'),
        ({"worker": {"replica": 2}}, "replica"),
        ({"worker": {"gpu": {"count": 2}}}, "models.b.worker.gpu.count is 2"),
        ({"worker": {"settings": {"max-n": 4}}}, "models.b.worker.settings.max-n is no flag"),
        ({"gateway": {"settings": {"max-n": 4}}}, "models.b.gateway.settings.max-n can't differ"),
        ({"weights": {"source": "org/c"}}, "models.b.weights.version"),
        ({"adapters": {"a": {"source": "org/a"}}}, "models.b.worker.settings.enable-lora"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_named_with_its_model(helm, entry, words):
    values = {"servedModelName": "first", "models": {"b": {"model": "org/b"} | entry}}
    done = helm.attempt("template", "tidegate", CHART, values=merged(IMAGE, values))
    assert done.returncode and words in done.stderr


def test_a_model_comes_and_goes_while_the_others_workers_stay(release):
    def fleets_of(jobs):
        variables = [each for job in jobs for each in job["env"]]
        return [each["value"] for each in variables if each["name"] == "TIDEGATE_FLEET"]

    first = merged(IMAGE, MONITORED, {"weights": {"source": "org/v1", "version": "v1"}})
    assert fleets_of(release.run("install", CHART, values=first)) == []
    wait_for(lambda: release.pods("worker"))
    pods = set(release.pods("worker"))

    done, jobs = release.attempt("upgrade", CHART, values=merged(first, EMBEDDER, TUNED))
    assert (done.returncode, warnings_in(done.stderr)) == (0, [])
    assert len(fleets_of(jobs)) == 3  # the first's weights, and the tuned one's and its adapter
    assert all(f"/fleets/{fleet} " in done.stdout for fleet in fleets_of(jobs))
    wait_for(lambda: len(release.pods("worker")) == 4)

    # This job may meet gateways that still have several fleets.
    assert len(fleets_of(release.run("upgrade", CHART, values=first))) == 1
    assert release.get("deployments", "tidegate-worker")["metadata"]["generation"] == 1
    assert pods <= set(release.pods("worker"))
    assert len(release.list("deployments")) == 2


def test_each_model_is_tested_updated_and_watched_by_itself(run_locally, tmp_path):
    def further(name, **values):
        worker = {"port": free_port(), "autoscaling": {"enabled": True}}
        return {"model": f"/checkpoints/{name}", "servedModelName": name, "worker": worker} | values

    tuned = further("tuned", weights={"source": "better", "version": "v2"})
    models = {"servedModelName": "chat", "models": {"embed": further("embed"), "tuned": tuned}}
    release = run_locally(MONITORED, models)
    write_embedder(release.folder / "checkpoints/embed")
    for seed, name in enumerate(("tuned", "better"), start=1):
        write_checkpoint(release.folder / "checkpoints" / name, seed=seed)
    manifests = release.manifests
    pools = ("worker", "worker-embed", "worker-tuned")
    fleets = [manifests.flag(pool, "fleet") for pool in pools]
    release.start("redis", "gateway", *pools)
    release.wait_until_ready()

    job = Pod(manifests, "weights-tuned", release.folder).start().process
    assert job.popen.wait(60) == 0, job.output()
    versions = [release.status()["fleets"][fleet]["weight_version"] for fleet in fleets]
    assert versions == ["default", "default", "v2"]
    assert release.run_helm_test()[0] == 0
    said = (release.folder / "test.log").read_text().splitlines()
    assert [line.split()[0] for line in said] == ["streamed", "embedded", "streamed"]

    release.call(f"/fleets/{fleets[2]}/pause")
    status, last_line = release.run_helm_test()
    assert status == 1 and "for tuned, the gateway answered 503" in last_line
    with contextlib.closing(Prometheus(manifests, tmp_path)) as prometheus:
        prometheus.wait_until_ready()
        wait_for(lambda: prometheus.values("sum(up)") == [4], 30)
        wait_for(lambda: prometheus.fleets_alerted("TidegatePausedTooLong") == [fleets[2]])
        scalers = [manifests.one("ScaledObject", f"tidegate-{pool}")["spec"] for pool in pools]
        load_queries = [each["triggers"][0]["metadata"]["query"] for each in scalers]

        def loads():
            return [prometheus.values(query) for query in load_queries]

        wait_for(lambda: loads() == [[0], [0], [128]], describe=loads)  # a pause reads as on target

        dashboards = manifests.one("ConfigMap", "tidegate-dashboard")["data"]
        assert len({json.loads(each)["uid"] for each in dashboards.values()}) == 3
        (group,) = manifests.one("PrometheusRule", "tidegate")["spec"]["groups"]
        panels = json.loads(dashboards["fleets-tidegate-tuned.json"])["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        queries += [rule["expr"] for rule in group["rules"]]
        selectors = {each for query in queries for each in re.findall(r"[\w:]+\{[^}]*\}", query)}
        of_tuned = [each for each in selectors if "tuned" in each and "fallback" not in each]
        assert len(of_tuned) > 20
        for selector in of_tuned:
            prometheus.wait_for_series(selector)
