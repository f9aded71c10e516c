"""A worker whose steps and staging wait at gates, so that a test can stop it anywhere.

Run as a module in place of the worker's. A gate is a file in $GATES that holds how many times the
engine may pass in all; without the file it is open. With the torch engine, use only "step".
"""

import itertools
import os
import sys
import threading
import time
from pathlib import Path

from engine_worker import main
from engine_worker.engines import simulated
from engine_worker.engines.simulated_pooling import SimulatedPoolingEngine
from engine_worker.updates import staging
from loadtest.harness.waiting import wait_for
from tests.support.calls import Call, stream


class Gates:
    """The test's side."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir()
        self.settings = {"module": __name__, "environment": {"GATES": str(self.folder)}}

    def allow(self, gate, times):
        _write(self.folder / gate, times)

    def open(self, gate):
        (self.folder / gate).unlink(missing_ok=True)

    def arrivals(self, gate):
        """How many times the engine has come to the gate, whether or not it has passed."""
        path = self.folder / f"{gate}.arrivals"
        return int(path.read_text()) if path.exists() else 0

    def shut(self, gate):
        """Stop the engine at its next arrival, or at the one that it is making."""
        self.allow(gate, 0)

    def pause_at_step(self, gateway, step, query="mode=keep"):
        """Pause the fleet while its worker waits at the gate with that step, then open the gate."""
        try:
            wait_for(lambda: self.arrivals("step") == step)
            pausing = Call(gateway, f"/pause?{query}")
            wait_for(lambda: gateway.status()["pause"])
            with stream(gateway) as probe:  # a request brings the worker the gateway's intent
                assert probe.response.status == 200
        finally:
            self.open("step")
        assert pausing.response.status == 200, pausing.json()


def _write(path, number):
    draft = path.with_name(path.name + ".new")
    draft.write_text(str(number))
    draft.replace(path)


def _gated(gate, method):
    folder = Path(os.environ["GATES"])
    numbers = itertools.count(1)
    # Threads may arrive together: an abandoned read goes on beside the one that replaced it.
    lock = threading.Lock()

    def arrive():
        with lock:
            number = next(numbers)
            _write(folder / f"{gate}.arrivals", number)
            return number

    def may_pass(number):
        try:
            return number <= int((folder / gate).read_text())
        except FileNotFoundError:
            return True

    def wait_then_call(*arguments):
        number = arrive()
        while not may_pass(number):
            time.sleep(0.002)
        return method(*arguments)

    return wait_then_call


if __name__ == "__main__":
    staging.stage_in_any_order = _gated("read_checkpoint", staging.stage_in_any_order)
    # At this gate, a step has been launched, and so has the next if it can be.
    simulated._Step.collect = _gated("step", simulated._Step.collect)
    SimulatedPoolingEngine.compute = _gated("step", SimulatedPoolingEngine.compute)
    engine = simulated.SimulatedEngine
    engine.read_blocks = _gated("read_blocks", engine.read_blocks)
    engine.load_adapter = _gated("load_adapter", engine.load_adapter)
    for name in ("lend", "prepare", "commit"):
        setattr(simulated._Staged, name, _gated(name, getattr(simulated._Staged, name)))
    if "--engine=torch" in sys.argv:
        from engine_worker.torch_engine.sampling.sampler import PendingResults

        PendingResults.collect = _gated("step", PendingResults.collect)
    main.main()
