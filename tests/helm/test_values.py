"""What the chart makes of its values, and which it refuses."""

import argparse

import pytest

from tests.helm.chart import (
    CHART,
    CPU,
    EVERY_OPTION,
    EXTERNAL_REDIS,
    IMAGE,
    VARIANTS,
    merged,
    selects,
)
from tests.helm.flags import FILE, flags_file
from tidegate.runtime.settings import add_flags, read_settings
from tidegate.runtime.worker_settings import WorkerSettings


@pytest.fixture(scope="module")
def default(helm):
    return helm.render()


@pytest.fixture(scope="module")
def everything(helm):
    return helm.render(EVERY_OPTION)


def variables(container):
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container["env"]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_strict_lint_passes(helm, variant):
    assert (
        "0 chart(s) failed"
        in helm.run("lint", "--strict", CHART, values=IMAGE | VARIANTS[variant]).stdout
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": {"repository": ""}}, "No Tidegate image is published"),
        ({"gateway": {"terminationGracePeriodSeconds": 309}}, "at least 310"),
        ({"gateway": {"drainDelay": 30}}, "gateway.terminationGracePeriodSeconds"),
        ({"worker": {"drainTimeout": 600}}, "worker.terminationGracePeriodSeconds"),
        ({"worker": {"rollingUpdate": {"maxUnavailable": 0}}}, "no rollout could start"),
        ({"weights": {"source": "org/model"}}, "weights.version"),
        ({"adapters": {"a": {"source": "org/a"}}}, "enable-lora"),
        ({"adapters": {"a": {"path": "org/a"}}}, "source"),
        ({"adapters": {"a *": {"source": "org/a"}}}, "pattern"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
        ({"worker": {"engine": "vllm"}, "prefill": {"replicas": 1}}, "can't hand off"),
        ({"worker": {"replica": 2}}, "replica"),
        ({"worker": {"settings": {"fleet": "shared"}}}, "fleet"),
        ({"gateway": {"settings": {"api-key": "in-plain-sight"}}}, "api-key"),
        ({"worker": {"settings": {"max-num-seq": 4}}}, "worker.settings.max-num-seq is no flag"),
        ({"gateway": {"settings": {"deterministic": True}}}, "no flag of a gateway"),
        ({"prefill": {"replicas": 1, "settings": {"max-n": 4}}}, "prefill.settings.max-n is no"),
        ({"worker": {"settings": {"listen-fd": 3}}}, "listen-fd is no flag"),
        ({"worker": {"engine": "vllm", "settings": {"deterministic": True}}}, "the torch engine"),
        ({"worker": {"settings": {"deterministic": "sure"}}}, "must be true or false"),
        ({"worker": {"settings": {"max-num-seqs": True}}}, "is no switch"),
        ({"gateway": {"settings": {"log-level": "verbose"}}}, "must be one of debug, info"),
        ({"worker": {"gpu": {"count": 2}}}, "worker.gpu.count is 2"),
        ({"prefill": {"replicas": 1, "gpu": {"count": 2}}}, "prefill.gpu.count is 2"),
        ({"gateway": {"budget": {"maxUnavailable": 0}}}, "maxUnavailable"),
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"worker": {"autoscaling": {"enabled": True}}}, "prometheusAddress"),
        ({"externalRedis": {"url": "redis://:secret@cache"}}, "holds a password"),
        ({"secrets": {"apiKey": {"key": "admin-key"}}}, "would be one secret"),
        ({"secrets": {"apiKey": {"value": "a", "existingSecret": "b"}}}, "not both"),
        (merged(EVERY_OPTION, {"networkPolicy": {"scrapers": []}}), "networkPolicy.scrapers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_by_name(helm, values, words):
    done = helm.attempt("template", "tidegate", CHART, values=merged(IMAGE, values))
    assert done.returncode != 0
    assert words in done.stderr


def test_the_charts_list_of_flags_is_that_of_the_commands():
    assert FILE.read_text() == flags_file(), "run `python -m tests.helm.flags`"


def test_switches_and_choices_reach_a_worker_as_its_command_takes_them(helm):
    manifests = helm.render(
        {
            "worker": {"settings": {"deterministic": True, "overlap": False}},
            "prefill": {"replicas": 1, "settings": {"deterministic": False, "overlap": "on"}},
        }
    )
    parser = argparse.ArgumentParser()
    add_flags(parser, WorkerSettings)
    for pool, expected in [("worker", (True, "off")), ("prefill", (False, "on"))]:
        _model, *flags = manifests.container(pool)["args"]
        settings = read_settings(WorkerSettings, parser, parser.parse_args(flags))
        assert (settings.deterministic, settings.overlap) == expected


def test_no_pod_gets_service_links_or_a_token(default):
    assert set(default.pods()) == {"gateway", "worker", "redis", "test", "weights"}
    for pod in default.pods().values():
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize("name", ["model", "revision", "servedModelName", "fleet"])
def test_another_model_is_another_fleet(helm, default, name):
    other = helm.render({name: "other"})
    assert (
        other.flag("gateway", "fleet")
        == other.flag("worker", "fleet")
        != default.flag("worker", "fleet")
    )
    control = other.one("Service", "tidegate-control")["spec"]["selector"]
    assert selects(control, other.pods()["gateway"])
    assert not selects(control, default.pods()["gateway"])
    assert other.pods()["redis"] == default.pods()["redis"]


@pytest.mark.parametrize("name", ["policy", "lr=1e-5,seed=1"])
def test_aliases_change_only_the_gateways(helm, name):
    plain = helm.render({"servedModelName": name})
    aliased = helm.render({"servedModelName": [name, "gpt-5"]})
    assert aliased.flag("gateway", "served-model-name") == f'["{name}","gpt-5"]'
    assert aliased.flag("worker", "served-model-name") == name
    assert aliased.pods()["worker"] == plain.pods()["worker"]


def test_other_changes_keep_the_fleet(helm, default):
    assert helm.render(CPU, {"image": {"tag": "2"}}).flag("worker", "fleet") == default.flag(
        "worker", "fleet"
    )


def test_releases_that_share_a_redis_have_their_own_fleets(helm, default):
    others = helm.render(EXTERNAL_REDIS, namespace="other")
    assert others.flag("worker", "fleet") != default.flag("worker", "fleet")


def test_workers_get_a_gpu_and_roll_without_a_spare(everything):
    spec = everything.pods()["worker"]["spec"]
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "16Gi"}
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert everything.flag("worker", "device") == "cuda"
    assert (
        everything.one("Deployment", "tidegate-worker")["spec"]["strategy"]["rollingUpdate"][
            "maxSurge"
        ]
        == 0
    )


def test_cpu_values_ask_for_no_gpu(helm):
    cpu = helm.render(CPU)
    assert "nvidia" not in str(cpu)
    assert cpu.flag("worker", "device") == "cpu"


def test_workers_advertise_their_pod_address(default):
    assert default.flag("worker", "advertise") == "$(POD_IP)"
    assert variables(default.container("worker"))["POD_IP"] == {
        "fieldRef": {"fieldPath": "status.podIP"}
    }


def test_what_a_worker_writes_is_on_a_volume(default):
    container = default.container("worker")
    mounts = tuple(
        mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")
    )
    assert variables(container)["HOME"].startswith(mounts)
    assert "/cache" in mounts  # which `modelCache.existingClaim` keeps for the next pod
    for name in ("HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert variables(container)[name].startswith("/cache/")


def test_numbers_reach_flags_as_written(everything):
    assert everything.flag("gateway", "max-body-size") == "67108864"
    assert everything.flag("worker", "gpu-memory-utilization") == "0.8"


def test_an_external_redis_replaces_the_charts_own(helm):
    external = helm.render(EXTERNAL_REDIS)
    assert not external.of_kind("StatefulSet")
    for pod in ("gateway", "worker"):
        assert variables(external.container(pod))["TIDEGATE_REDIS"] == "redis://cache:6379/2"
        assert "TIDEGATE_REDIS_PASSWORD" not in variables(external.container(pod))


def test_existing_secrets_leave_nothing_to_generate(helm):
    names = ("apiKey", "adminKey", "workerKey", "redisPassword", "hubToken")
    existing = {name: {"existingSecret": "mine"} for name in names}
    manifests = helm.render({"secrets": existing, "externalRedis": {"existingSecret": "mine"}})
    assert not manifests.of_kind("Secret")
    for pod, expected in (
        ("gateway", {"redis-url", "redis-password", "worker-key", "api-key", "admin-key"}),
        ("worker", {"redis-url", "redis-password", "worker-key", "hub-token"}),
    ):
        sources = [
            v["secretKeyRef"]
            for v in variables(manifests.container(pod)).values()
            if "secretKeyRef" in v
        ]
        assert {(source["name"], source["key"]) for source in sources} == {
            ("mine", key) for key in expected
        }


def test_a_new_api_key_restarts_gateways_only(helm, default):
    rotated = helm.render({"secrets": {"apiKey": {"value": "rotated"}}})
    assert rotated.secret("tidegate", "api-key") == "rotated"
    assert [name for name, pod in rotated.pods().items() if pod != default.pods()[name]] == [
        "gateway"
    ]


def test_the_ingress_streams_and_exposes_inference_only(everything):
    ingress = everything.one("Ingress", "tidegate")
    assert (
        ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    )
    prefixes = tuple(path["path"] for path in ingress["spec"]["rules"][0]["http"]["paths"])
    assert "/v1/completions".startswith(prefixes)
    assert not any(path.startswith(prefixes) for path in ("/metrics", "/pause", "/status"))


def test_the_route_has_no_time_limit_and_exposes_inference_only(helm, everything):
    routed = helm.render({"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}})
    (rule,) = routed.one("HTTPRoute", "tidegate")["spec"]["rules"]
    assert rule["timeouts"] == {"request": "0s"}
    assert rule["backendRefs"] == [{"name": "tidegate", "port": 8000}]
    paths = [match["path"]["value"] for match in rule["matches"]]
    assert paths[:5] == ["/v1", "/inference", "/tokenize", "/detokenize", "/tokenizer_info"]
    assert paths[5:] == ["/classify", "/rerank", "/score", "/v2/rerank"]

    check = everything.one("HealthCheckPolicy", "tidegate")["spec"]["default"]
    assert check["config"]["httpHealthCheck"]["requestPath"] == "/ready"
    assert check["timeoutSec"] <= check["checkIntervalSec"]


def test_the_defaults_suit_gke_istio_and_autopilot(default):
    probe = default.container("gateway")["readinessProbe"]
    assert probe["timeoutSeconds"] <= probe["periodSeconds"]
    assert probe["periodSeconds"] * (probe["failureThreshold"] - 1) >= 2
    for service in ("tidegate-worker", "tidegate-redis"):
        assert default.one("Service", service)["spec"]["ports"][0]["appProtocol"] == "tcp"
    assert "ephemeral-storage" in default.container("worker")["resources"]["requests"]


def test_openshifts_values_name_no_user_or_group(helm):
    for pod in helm.render(VARIANTS["openshift"]).pods().values():
        context = pod["spec"]["securityContext"]
        assert context["runAsNonRoot"]
        assert not context.keys() & {"runAsUser", "runAsGroup", "fsGroup"}


def test_network_policies_admit_who_must_connect_and_no_one_else(everything):
    roles = ("client", "trainer", "scraper", "balancer", "stranger")
    callers = everything.pods() | {role: {"metadata": {"labels": {"role": role}}} for role in roles}

    def admitted(target, port):
        policy = everything.one("NetworkPolicy", f"tidegate-{target}")["spec"]
        assert selects(policy["podSelector"]["matchLabels"], callers[target])
        rules = [
            rule
            for rule in policy["ingress"]
            if "ports" not in rule or {"port": port} in rule["ports"]
        ]
        peers = [peer["podSelector"]["matchLabels"] for rule in rules for peer in rule["from"]]
        return {name for name, pod in callers.items() if any(selects(peer, pod) for peer in peers)}

    assert admitted("gateway", "http") == {"client", "trainer", "scraper", "test", "weights"}
    assert admitted("worker", "http") == {"gateway", "worker", "trainer", "scraper"}
    assert admitted("worker", 29500) == {"worker", "trainer"}
    assert admitted("redis", "redis") == {"gateway", "worker", "balancer"}


def test_vllm_gets_the_gpus_and_listens_on_loopback_only(helm):
    manifests = helm.render(
        {"worker": {"engine": "vllm", "gpu": {"count": 4}, "vllm": {"args": ["--host=0.0.0.0"]}}}
    )
    pod = manifests.one("Deployment", "tidegate-worker")["spec"]["template"]["spec"]
    (vllm,) = pod["initContainers"]
    sidecar = manifests.container("worker")
    assert (
        vllm["args"][-2:] == ["--host=127.0.0.1", "--port=8002"]
        and "--tensor-parallel-size=4" in vllm["args"]
    )
    assert "--structured-outputs-config.backend=guidance" in vllm["args"]
    assert manifests.flag("worker", "upstream") == "http://127.0.0.1:8002"
    assert (
        vllm["resources"]["limits"] == {"nvidia.com/gpu": 4}
        and "limits" not in sidecar["resources"]
    )
    assert vllm["volumeMounts"] == sidecar["volumeMounts"] and "ports" not in vllm
    assert not any(name.startswith("TIDEGATE_") for name in variables(vllm))
