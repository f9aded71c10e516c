"""The jobs' rendered commands, as local processes against a real fleet."""

import pytest

from loadtest.harness.adapters import write_adapter
from loadtest.harness.checkpoints import write_checkpoint
from tests.helm.chart import CPU
from tests.helm.pods import Pod, local_values

KEYS = {name: {"value": f"{name}-for-tests"} for name in ("adminKey", "apiKey", "redisPassword")}
ODD_LABEL = "-$(TIDEGATE_ADMIN_KEY) 'é\""


@pytest.fixture
def values():
    return local_values() | {"secrets": KEYS}


def test_it_waits_for_the_fleet_and_follows_each_revision(helm, run_locally, values):
    release = run_locally(values)
    for seed, name in enumerate(("v1", "v2"), start=1):
        write_checkpoint(release.folder / "checkpoints" / name, seed=seed)

    def revision(source="", version=""):
        return helm.render(CPU, values, {"weights": {"source": source, "version": version}})

    def start_job(manifests, live=None):
        (release.folder / "weights.log").unlink(missing_ok=True)
        return Pod(manifests, "weights", release.folder, live).start().process

    def run_job(manifests, live=None):
        job = start_job(manifests, live)
        return job.popen.wait(60), release.status()["weight_version"], job.output()

    first = revision("v1", 1000000)
    job = start_job(first)
    try:
        release.start("redis", "gateway", "worker")
        assert job.popen.wait(90) == 0, job.output()
    finally:
        job.kill()
    assert release.status()["weight_version"] == "1000000"
    assert "has these weights already" in run_job(first)[2]
    assert run_job(revision("v2", ODD_LABEL))[:2] == (0, ODD_LABEL)

    status, version, output = run_job(revision("absent", "v3"))
    assert (status, version) == (2, ODD_LABEL)
    assert "is not a folder" in output

    status, version, output = run_job(revision("v1", ODD_LABEL))
    assert (status, version) == (2, ODD_LABEL), "a label was given to other weights"

    assert run_job(revision())[:2] == (0, ODD_LABEL)
    assert run_job(revision(), live=first)[:2] == (0, "default")


def test_adapters_follow_each_revision_and_a_trainers_is_left_alone(helm, run_locally, values):
    values["worker"]["settings"]["enable-lora"] = True
    release = run_locally(values)
    folder = release.folder / "checkpoints"
    write_adapter(folder / "lora", folder / "tiny")

    def revision(**adapters):
        return helm.render(CPU, values, {"adapters": adapters})

    def run_job(name, manifests, live=None):
        job = Pod(manifests, name, release.folder, live).start().process
        status = job.popen.wait(60)
        adapters = release.status()["adapters"]
        return status, {each["name"]: each["weight_version"] for each in adapters}

    release.start("redis", "gateway", "worker")
    first = revision(a={"source": "lora", "version": ODD_LABEL}, ab={"source": "lora"})
    status, labels = run_job("load", first)
    assert (status, labels["a"], labels["ab"][:3]) == (0, ODD_LABEL, "ab@")
    assert run_job("load", revision(a={"source": "absent"}, ab={"source": "lora"})) == (2, labels)

    release.call("/load_lora_adapter", lora_name="trainers", lora_path="lora", weight_version="1")
    for _ in range(2):  # the second time, there is nothing left to unload
        left = run_job("unload", revision(ab={"source": "lora"}), live=first)
        assert left == (0, {"ab": labels["ab"], "trainers": "1"})
