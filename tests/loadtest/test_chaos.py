"""Short chaos runs: the fleet passes one, and a sabotaged fleet fails for the right promise."""

import contextlib
import json
import subprocess
import sys

import pytest

from loadtest.chaos.check_memory import AUDITS_NEEDED
from loadtest.chaos.hostile import HOSTILE_REQUESTS
from loadtest.chaos.stack import Stack
from loadtest.harness.processes import ROOT, clean_environment
from loadtest.harness.versions import Version
from tests.compatibility.release import require_release

ONE_ROUND = (
    "--seed=7",
    "--requests=1",
    "--faults=1",
    "--clients=16",
    "--rest=0.2",
    "--max-seconds=300",
)

# Beside other tests, a run takes over two minutes.
pytestmark = pytest.mark.timeout(400)


def chaos(out, *flags):
    command = [sys.executable, "-m", "loadtest.chaos", f"--out={out}", *ONE_ROUND, *flags]
    with subprocess.Popen(command, env=clean_environment()) as run:
        try:
            run.wait()
        finally:
            # A killed run would leave its fleet running, so it gets SIGTERM.
            run.terminate()
    return run.returncode, json.loads((out / "report.json").read_text())


@pytest.mark.alone
def test_fleet_keeps_its_promises_through_overlapping_faults(tmp_path):
    faults = ["abort-ids", "pause-abort", "pause-keep", "update", "update-in-steps", "update-bad"]
    faults += ["kill-worker", "freeze-worker", "kill-gateway", "restart-redis"]
    faults += ["restore-redis", "full-redis", "one-way-link", "burst", "update-two-trainers"]
    faults += ["kill-gateway-child", "freeze-gateway", "rollout", "rollout-bad", "rollout-taken"]
    faults += ["slow-redis", "failover-redis", "cut-workers-off", "slow-link"]
    faults += ["adapter-load", "adapter-swap", "adapter-unload", "adapter-bad"]
    status, report = chaos(tmp_path, "--only", *faults)
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == dict.fromkeys(faults, 1)
    assert report["tokens checked"] == report["tokens received"] > 0
    assert report["tokens of adapters"]
    assert report["probes within a pause or update"]
    assert report["audits"]
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.alone
def test_a_hostile_caller_kills_no_process_and_spoils_no_stream(tmp_path):
    faults = [*HOSTILE_REQUESTS, "pause-abort", "update"]
    status, report = chaos(tmp_path, "--clients=8", "--only", *faults)
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == dict.fromkeys(faults, 1)
    assert report["tokens checked"] == report["tokens received"] > 0
    assert {"hostile-items 400", "hostile-biases 200"} <= report["hostile requests"].keys()


def test_commits_outlast_restarts_of_serve(tmp_path):
    # The clients load the main fleet, and `serve` has its own.
    status, report = chaos(tmp_path, "--clients=4", "--faults=2", "--only", "restart-serve")
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == {"restart-serve": 2}


def test_torch_engine_gives_the_logprobs_of_the_weights_that_it_names(tmp_path):
    faults = ["update", "update-paused", "update-push", "update-push-killed", "kill-worker"]
    faults += ["adapter-load", "adapter-swap"]
    status, report = chaos(tmp_path, "--engine=torch", "--only", *faults)
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == dict.fromkeys(faults, 1)
    assert report["tokens checked"] > report["tokens received"] / 2
    assert report["tokens of adapters"]
    assert report["choices that crossed a commit"]


def test_fleet_of_two_releases_keeps_its_promises(tmp_path):
    require_release()
    faults = ["abort-ids", "pause-abort", "pause-wait", "pause-keep", "update", "update-in-steps"]
    faults += ["kill-worker", "term-worker", "term-gateway", "restart-redis"]
    status, report = chaos(tmp_path, "--two-releases", "--only", *faults)
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == dict.fromkeys(faults, 1)


def test_only_the_named_processes_run_the_baseline(tmp_path):
    packages = tmp_path / "packages"
    packages.symlink_to(ROOT)
    versions = dict.fromkeys(["worker-1", "gateway-2"], Version(ROOT, packages))
    with contextlib.closing(Stack(tmp_path, 2, "simulated", None, versions)) as stack:
        stack.start()
        paths = {name: stack.processes(name)[0].environ()["PYTHONPATH"] for name in stack.servers}
    assert {name for name, path in paths.items() if path == str(packages)} == set(versions)


def test_run_fails_when_memory_grows_below_the_limit(tmp_path):
    rounds = f"--faults={AUDITS_NEEDED}"
    status, report = chaos(tmp_path, "--sabotage=memory", rounds, "--only", "abort-all")
    assert list(report["breaches"]) == ["no leak"]
    assert status == 1
    leaks = sorted(report["breaches"]["no leak"])
    assert [leak.partition(",")[0] for leak in leaks] == ["gateway-1", "gateway-2"]
    assert all("grew steadily" in leak for leak in leaks)


def test_run_fails_when_aborts_do_not_reach_the_engine(tmp_path):
    status, report = chaos(tmp_path, "--sabotage=aborts", "--only", "abort-ids")
    assert list(report["breaches"]) == ["invariant 5"]
    assert status == 1


def test_run_fails_when_readiness_is_not_withdrawn(tmp_path):
    faults = ["pause-keep", "update-in-steps"]
    status, report = chaos(tmp_path, "--sabotage=withdrawal", "--only", *faults)
    assert list(report["breaches"]) == ["invariant 1"]
    assert status == 1
    details = "\n".join(report["breaches"]["invariant 1"])
    assert "the ready key exists" in details
    assert "gateway-" in details
