"""Upgrades and rollbacks on a real API server: weights, sizes, and the last release's chart."""

import subprocess

import pytest

from loadtest.harness.processes import ROOT
from loadtest.harness.versions import RELEASE_COMMIT
from tests.compatibility.release import require_release
from tests.helm.chart import CHART, IMAGE, merged
from tests.helm.definitions import real_definitions

AUTOSCALED = {
    "gateway": {"autoscaling": {"enabled": True}},
    "worker": {"autoscaling": {"enabled": True, "prometheusAddress": "http://prometheus"}},
}
ROUTED = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public", "namespace": "edge"}]}}


def weights(version):
    return IMAGE | {"weights": {"source": f"org/{version}", "version": version}}


@pytest.fixture(scope="module")
def released_chart(tmp_path_factory):
    require_release()
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE_COMMIT, "helm"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "helm/tidegate"


def templates(release):
    workloads = release.list("deployments") + release.list("statefulsets")
    return [workload["spec"]["template"] for workload in workloads]


def test_weights_roll_out_and_back_with_no_pod_restarted(release):
    assert release.run("install", CHART, values=IMAGE) == []
    before = templates(release)
    for version in ("v1", "v2"):
        (job,) = release.run("upgrade", CHART, values=weights(version))
        assert job["args"][-3:] == [f"--version={version}", "--", f"org/{version}"]
    (job,) = release.run("rollback")
    assert job["args"][-1] == "org/v1"

    done, _ = release.attempt("upgrade", CHART, values=weights("bad"), job_ends="Failed")
    assert done.returncode
    assert "tidegate-weights" in done.stderr

    (job,) = release.run("rollback", 1)
    assert "--boot" in job["args"][0]
    release.run("upgrade", CHART, values=weights("v1"))
    (job,) = release.run("upgrade", CHART, values=IMAGE)
    assert "--boot" in job["args"][0]
    assert release.run("upgrade", CHART, values=IMAGE) == []
    assert templates(release) == before


def test_adapters_come_and_go_with_no_pod_restarted(release):
    def listing(*names):
        adapters = {name: {"source": f"org/{name}"} for name in names}
        return IMAGE | {"worker": {"settings": {"enable-lora": True}}, "adapters": adapters}

    def jobs(*arguments, values=None):
        return [job["args"][1:] for job in release.run(*arguments, values=values)]

    load_a = ["load", "a", "org/a", ""]
    assert jobs("install", CHART, values=listing("a")) == [load_a]
    before = templates(release)
    assert jobs("upgrade", CHART, values=listing("a", "b")) == [[*load_a, "b", "org/b", ""]]
    assert jobs("upgrade", CHART, values=listing("a")) == [["unload", "a"], load_a]
    assert jobs("upgrade", CHART, values=listing()) == [["unload"]]
    assert jobs("upgrade", CHART, values=listing()) == []
    assert jobs("rollback", 1) == [["unload", "a"], [], load_a]  # the second is that of `weights`
    assert templates(release) == before


@pytest.mark.parametrize("server_side", ["true", "false"])
def test_a_failed_upgrade_does_not_make_every_later_one_undo_a_trainers_weights(
    release, server_side
):
    release.run("install", CHART, f"--server-side={server_side}", values=IMAGE)
    done, _ = release.attempt("upgrade", CHART, values=weights("bad"), job_ends="Failed")
    assert done.returncode
    release.run("upgrade", CHART, values=IMAGE)
    assert release.run("upgrade", CHART, values=IMAGE) == []


@pytest.mark.parametrize("minimum", [1, 2])
def test_an_autoscaled_pool_keeps_its_size_through_an_upgrade_and_rollbacks(release, minimum):
    values = merged(IMAGE, AUTOSCALED, {"worker": {"autoscaling": {"minReplicas": minimum}}})
    release.run("install", CHART, values=values)
    release.scale("worker", 3, "kube-controller-manager")
    release.run("upgrade", CHART, values=values | {"model": "another/model"})
    assert release.replicas("worker") == 3
    release.scale("worker", 4, "kube-controller-manager")
    for revision in (1, 2):
        release.run("rollback", revision)
        assert release.replicas("worker") == 4


def test_a_pool_scaled_by_hand_keeps_its_size_until_the_values_name_one(release):
    release.run("install", CHART, values=IMAGE)
    release.scale("worker", 3, "kubectl")
    done, _ = release.attempt("upgrade", CHART, values=IMAGE | {"model": "another/model"})
    assert done.returncode == 0, done.stderr
    assert "tidegate-worker was scaled outside Helm" in done.stdout
    assert release.replicas("worker") == 3

    release.run("upgrade", CHART, "--force-conflicts", values=IMAGE | {"worker": {"replicas": 5}})
    assert release.replicas("worker") == 5


def test_a_release_that_is_patched_from_the_client_keeps_its_size_too(release):
    release.run("install", CHART, "--server-side=false", values=IMAGE | {"worker": {"replicas": 2}})
    release.scale("worker", 3, "kube-controller-manager")
    release.run("upgrade", CHART, values=IMAGE | AUTOSCALED)
    assert release.replicas("worker") == 3


@pytest.mark.parametrize("reuse", ["--reuse-values", "--reset-then-reuse-values"])
@pytest.mark.parametrize("scaling", [{}, AUTOSCALED], ids=["fixed", "autoscaled"])
def test_the_last_release_upgrades_and_rolls_back(release, released_chart, scaling, reuse):
    release.run("install", released_chart, values=IMAGE | scaling)
    before = templates(release)
    secrets = release.get("secrets", "tidegate")["data"]
    release.run("upgrade", CHART, reuse)
    (job,) = release.run("upgrade", CHART, reuse, values=weights("v1") | ROUTED)
    assert job["args"][-1] == "org/v1"
    # An autoscaled Deployment starts with one pod.
    assert [release.replicas("gateway"), release.replicas("worker")] == [1 if scaling else 2, 1]

    release.run("rollback", 1)
    assert templates(release) == before
    assert release.get("secrets", "tidegate")["data"] == secrets


def test_the_last_release_with_a_pool_that_has_grown(release, released_chart):
    release.run("install", released_chart, values=IMAGE | AUTOSCALED)
    release.scale("worker", 3, "kube-controller-manager")
    for model in ("one/model", "another/model"):
        release.run("upgrade", CHART, "--reuse-values", values={"model": model})
    release.scale("worker", 4, "kube-controller-manager")
    release.run("rollback")
    assert release.replicas("worker") == 4
    release.run("rollback", 1)
    assert release.replicas("worker") == 4


@pytest.mark.parametrize("gke", [False, True])
def test_the_route_and_its_policies_meet_their_real_schemas(helm, release, gke):
    kinds = ["HTTPRoute", "GCPBackendPolicy", "HealthCheckPolicy"] if gke else ["HTTPRoute"]
    definitions = real_definitions()
    if not definitions.keys() >= set(kinds):
        pytest.skip("set CRDS to a folder with the definitions: see docs/status.md")
    rendered = helm.render(ROUTED, {"httpRoute": {"gke": gke}}, namespace=release.namespace)
    for kind in kinds:
        manifest = rendered.one(kind, "tidegate")
        plural = definitions[kind]["spec"]["names"]["plural"]
        path = f"/apis/{manifest['apiVersion']}/namespaces/{release.namespace}/{plural}"
        reply = release.api.post(path, json=manifest, params={"fieldValidation": "Strict"})
        assert reply.status_code == 201, reply.text
        manifest["spec"]["misspelled"] = True
        reply = release.api.post(path, json=manifest, params={"fieldValidation": "Strict"})
        assert "unknown field" in reply.text
