import gc
import os
import subprocess
from pathlib import Path

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.fleets import Fleets
from loadtest.harness.processes import Process
from tests.support import fork_server
from tests.support.gated_worker import Gates

# Tests run beside their servers, and OpenMP's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for a worker that is given more threads
# With Python's own threshold, scanning torch's and transformers' objects is a third of importing.
gc.set_threshold(50_000, 20, 20)

# Every test in one of these folders has its marker.
_FOLDER_MARKERS = {
    "compatibility": "slow",
    "dependencies": "slow",
    "end_to_end/faults": "slow",
    "end_to_end/transfers": "slow",
    "engine_worker/torch_engine/deterministic": "slow",
    "engine_worker/torch_engine/families": "slow",
    "helm": "slow",
    "loadtest": "slow",
    "third_party": "third_party",
}


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start every process afresh")


def pytest_itemcollected(item):
    for folder, marker in _FOLDER_MARKERS.items():
        if item.path.is_relative_to(Path(__file__).parent / folder):
            item.add_marker(marker)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # A fork shares pages with its relatives, which would spoil a measurement of its memory.
    afresh = item.config.getoption("--no-fork") or item.get_closest_marker("alone")
    Process.launch = subprocess.Popen if afresh else fork_server.popen


@pytest.fixture(scope="session", autouse=True)
def _state_home(tmp_path_factory):
    """Keeps `tidegate serve` out of the user's own state."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Other weights for the tiny model, by label."""
    return {
        f"v{seed}": write_checkpoint(tmp_path_factory.mktemp(f"v{seed}"), seed=seed)
        for seed in (1, 2)
    }


def _fleet(folder, model, kind=Fleet):
    fleet = kind(folder, model)
    yield fleet
    fleet.close()
    print(fleet.logs())
    for server in fleet.gateways + fleet.workers:
        assert "Traceback" not in server.output()


@pytest.fixture
def fleet(tmp_path, tiny):
    """Not started: the test chooses its processes."""
    yield from _fleet(tmp_path, tiny)


@pytest.fixture(scope="module")
def module_fleet(tmp_path_factory, tiny):
    yield from _fleet(tmp_path_factory.mktemp("fleet"), tiny)


@pytest.fixture
def fleets(tmp_path, tiny):
    """Several behind one gateway: the test adds them."""
    yield from _fleet(tmp_path, tiny, Fleets)


@pytest.fixture(scope="module")
def module_fleets(tmp_path_factory, tiny):
    yield from _fleet(tmp_path_factory.mktemp("fleets"), tiny, Fleets)


@pytest.fixture(scope="session")
def _session_fleet(tmp_path_factory, tiny):
    for fleet in _fleet(tmp_path_factory.mktemp("shared"), tiny):
        yield fleet.start()


@pytest.fixture
def shared_fleet(_session_fleet):
    """A gateway and a simulated worker with default settings, for tests that only send requests."""
    intent = _session_fleet.intent()
    yield _session_fleet
    _session_fleet.wait_clean()
    assert _session_fleet.intent() == intent, "a test that changes the fleet needs its own"


@pytest.fixture
def resumed_afterwards(started):
    """For a file whose tests share its `started` fleet, which a failure could leave paused."""
    yield
    started.gateway.call("/cancel_weight_update")
    started.gateway.call("/wake_up")


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path / "gates")
