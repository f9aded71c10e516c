"""The chart against a real API server and Kubernetes' own controllers."""

import pytest

from loadtest.harness.waiting import wait_for
from tests.helm.chart import VARIANTS, warnings_in

TWO_WORKERS = {"worker": {"replicas": 2, "minReadySeconds": 0}}


@pytest.fixture
def serving(release):
    """Two gateways and two workers, all ready."""
    release.apply("install", TWO_WORKERS)
    wait_for(lambda: len(release.pods("gateway")) == len(release.pods("worker")) == 2)
    release.report("worker", ready=True)
    release.report("gateway", ready=True)
    wait_for(lambda: release.endpoints("tidegate") == set(release.pods("gateway")))
    wait_for_budget(release, healthy=2)
    return release


def wait_for_budget(release, healthy):
    budget = ("poddisruptionbudgets", "tidegate-gateway")
    wait_for(lambda: release.get(*budget)["status"]["currentHealthy"] == healthy)


def pause(release):
    release.report("gateway", ready=False)
    wait_for(lambda: not release.endpoints("tidegate"))
    wait_for_budget(release, healthy=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_install_upgrade_and_uninstall_give_no_warning(release, variant):
    installed = release.apply("install", VARIANTS[variant])
    assert warnings_in(installed.stderr) == []
    assert "tidegate-control" in installed.stdout
    components = ["gateway", "worker"] + ([] if variant == "external-redis" else ["redis"])
    wait_for(lambda: all(map(release.pods, components)))
    generated = release.get("secrets", "tidegate")["data"]
    assert len(set(generated.values())) == len(generated) >= 3

    upgraded = release.apply("upgrade", VARIANTS[variant], {"model": "another/model"})
    assert warnings_in(upgraded.stderr) == []
    assert release.get("secrets", "tidegate")["data"] == generated

    assert warnings_in(release.uninstall().stderr) == []
    for plural in ("deployments", "statefulsets", "services", "secrets", "poddisruptionbudgets"):
        assert release.list(plural) == []
    assert len(release.list("persistentvolumeclaims")) == components.count("redis")


def test_of_helms_log_only_its_own_cancelling_is_no_warning():
    ended = 'I0102 13:56:41.520848   26074 reflector.go:664] "Warning: watch ended with error" err='
    warnings = [ended + '"connection refused"', "Error: context canceled"]
    assert warnings_in("\n".join([ended + '"context canceled"', *warnings])) == warnings


def test_the_test_pod_is_admitted_where_an_unrestricted_release_is_warned_of(helm, release):
    installed = release.apply("install", {"securityContext": {"allowPrivilegeEscalation": True}})
    assert any("would violate PodSecurity" in line for line in warnings_in(installed.stderr))
    pod = helm.render(namespace=release.namespace).one("Pod", "tidegate-test")
    reply = release.api.post(release.path("pods"), json=pod, params={"fieldValidation": "Strict"})
    assert reply.status_code == 201, reply.text
    assert "warning" not in reply.headers


def test_budgets_let_one_pod_go_at_a_time_but_a_pause_blocks_no_node_drain(serving):
    pods = {component: list(serving.pods(component)) for component in ("gateway", "worker")}
    for first, second in pods.values():
        wait_for(lambda: serving.evict(first))  # noqa: B023
        assert not serving.evict(second)
    pause(serving)
    assert serving.evict(pods["gateway"][1])


def test_a_rollout_begun_in_a_pause_replaces_workers_and_ends_at_the_resume(serving):
    old = {component: set(serving.pods(component)) for component in ("gateway", "worker")}

    def replaced(component):
        serving.report(component, ready=True)
        pods = set(serving.pods(component))
        return len(pods) == 2 and not pods & old[component]

    pause(serving)
    assert serving.endpoints("tidegate-control") == old["gateway"]
    serving.apply("upgrade", TWO_WORKERS, {"image": {"tag": "next"}})
    wait_for(lambda: replaced("worker"))
    wait_for(lambda: set(serving.pods("gateway")) > old["gateway"])
    assert serving.endpoints("tidegate-control") >= old["gateway"]
    wait_for(lambda: replaced("gateway"))


def test_an_upgrade_leaves_the_size_to_the_autoscalers(release):
    release.apply("install", {"gateway": {"replicas": 5}, "worker": {"replicas": 3}})
    scaled = {
        "gateway": {"autoscaling": {"enabled": True}},
        "worker": {"autoscaling": {"enabled": True, "prometheusAddress": "http://prometheus"}},
    }
    release.apply("upgrade", scaled)
    assert [
        release.get("deployments", f"tidegate-{name}")["spec"]["replicas"] for name in scaled
    ] == [5, 3]
