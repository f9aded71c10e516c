"""Each locust scenario, headless and in its own process, against a simulated fleet."""

import csv
import subprocess
import sys

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import ROOT, Fleet, clean_environment

STEP_MS = 5
# Ends the run on a count, where --run-time would end it with nothing measured on a busy machine.
STOP_WHEN_MEASURED = """
import gevent
from locust import events

@events.test_start.add_listener
def watch(environment, **_):
    def stop():
        def count(kind):
            return sum(e.num_requests for e in environment.stats.entries.values() if e.method == kind)

        while count("POST") < 8 or count("ITL") < 50:
            gevent.sleep(0.05)
        environment.runner.quit()

    gevent.spawn(stop)

@events.quitting.add_listener
def save(environment, **_):
    with open("stats.csv", "w") as file:
        for entry in environment.stats.entries.values():
            figures = entry.num_requests, entry.num_failures, entry.avg_response_time
            print(entry.method, *figures, sep=",", file=file)
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    fleet = Fleet(folder, write_checkpoint(folder / "model"))
    try:
        yield fleet.start(step_ms=STEP_MS)
    finally:
        fleet.close()


def run_locust(scenario, url, folder):
    (folder / "stopper.py").write_text(STOP_WHEN_MEASURED)
    files = f"{ROOT / 'loadtest' / 'scenarios' / scenario}.py,stopper.py"
    command = [
        sys.executable,
        "-m",
        "locust",
        "-f",
        files,
        "--headless",
        "-u",
        "4",
        "-r",
        "4",
        "-H",
        url,
    ]
    result = subprocess.run(
        command, cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=90
    )
    with (folder / "stats.csv").open() as file:
        return result, {kind: tuple(map(float, figures)) for kind, *figures in csv.reader(file)}


@pytest.mark.parametrize("scenario", ["chat", "rollouts", "impatient"])
def test_scenario_reports_token_timings_and_leaves_nothing_running(fleet, scenario, tmp_path):
    earlier = len(fleet.gateway.events("request"))
    result, stats = run_locust(scenario, fleet.gateway.url, tmp_path)
    assert result.returncode == 0, result.stderr
    assert stats.keys() == {"POST", "TTFT", "ITL"}
    assert all(count > 0 and failures == 0 and mean > 0 for count, failures, mean in stats.values())
    assert (
        stats["ITL"][2] > STEP_MS / 10
    )  # in milliseconds; a late reader sees tokens closer together
    fleet.wait_clean()
    statuses = [line["status"] for line in fleet.gateway.events("request")[earlier:]]
    assert statuses.count(499 if scenario == "impatient" else 200) >= 8
