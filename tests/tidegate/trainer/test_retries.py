"""A trainer's calls while gateways are being replaced."""

import signal

import pytest

from loadtest.harness.processes import free_port
from loadtest.harness.waiting import hold
from tidegate import FleetError, TrainerClient
from tidegate.runtime.threads import start_thread


@pytest.mark.slow
def test_resume_waits_for_the_next_gateway(fleet):
    fleet.common["lease"] = 1
    old = fleet.start().gateway
    with TrainerClient(old.url) as trainer:
        trainer.pause("keep")
        old.signal(signal.SIGTERM)
        old.popen.wait()
        resuming = start_thread(trainer.resume)
        hold(lambda: not resuming.done(), 0.3)
        fleet.add_gateway(port=old.port, fresh_redis=False)  # so it refuses changes for a lease
        resuming.result(30)
    assert fleet.intent()["pause"] is None


def test_a_wrong_address_is_an_error_in_the_end():
    with (
        TrainerClient(f"http://127.0.0.1:{free_port()}", retry_seconds=0.1) as trainer,
        pytest.raises(FleetError, match="/resume got no answer"),
    ):
        trainer.resume()
