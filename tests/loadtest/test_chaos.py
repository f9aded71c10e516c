"""Short chaos runs: the fleet passes one, and a sabotaged fleet fails for the right promise."""

import json
import subprocess
import sys

from loadtest.chaos.check_refusals import check_refusals
from loadtest.chaos.history import Exchange, Fault, History, Period, Request
from loadtest.harness.processes import clean_environment

ONE_ROUND = (
    "--seed=7",
    "--requests=1",
    "--faults=1",
    "--clients=16",
    "--rest=0.2",
    "--max-seconds=150",
)


def chaos(out, *flags):
    command = [sys.executable, "-m", "loadtest.chaos", f"--out={out}", *ONE_ROUND, *flags]
    with subprocess.Popen(command, env=clean_environment()) as run:
        try:
            run.wait()
        finally:
            # A killed run would leave its fleet running, so it gets SIGTERM.
            run.terminate()
    return run.returncode, json.loads((out / "report.json").read_text())


def test_fleet_keeps_its_promises_through_overlapping_faults(tmp_path):
    faults = ["abort-ids", "pause-abort", "pause-keep", "update", "update-in-steps", "update-bad"]
    faults += ["kill-worker", "freeze-worker", "kill-gateway", "restart-redis"]
    faults += ["restore-redis", "full-redis", "one-way-link", "burst", "update-two-trainers"]
    status, report = chaos(tmp_path, "--only", *faults)
    assert report["breaches"] == {}
    assert status == 0
    assert report["faults by kind"] == dict.fromkeys(faults, 1)
    assert report["tokens checked"]
    assert report["probes within a pause or update"]
    assert report["audits"]
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_only_a_fault_that_could_cause_a_503_explains_it():
    def breaches(kind, refused_at):
        request = Request("generate", (5,), max_tokens=1)
        period = Period(refused_at, refused_at + 0.1)
        body = json.dumps({"error": {"code": "paused"}})
        refused = Exchange("r0", request, period, (5,), [], ending="refused", detail=body)
        history = History(
            exchanges=[refused], faults=[Fault(kind, Period(10, 11), recovered_at=11)]
        )
        return len(list(check_refusals(history, lease=2)))

    assert [breaches("pause-abort", moment) for moment in (9, 10.5, 12, 14)] == [1, 0, 0, 1]
    assert breaches("full-redis", 10.5) == 1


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
