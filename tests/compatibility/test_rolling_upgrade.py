"""A fleet of the last release is upgraded one process at a time under traffic, and goes back."""

import contextlib
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import stream

PROMPT = (5, 6, 7)
CLIENTS = 4
WORKER_SETTINGS = {"drain_timeout": 0}  # so that every replacement moves running streams


class Traffic:
    """Streams through the gateways that are in rotation, and checks every token."""

    def __init__(self, gateways, checkpoints):
        self.gateways = list(gateways)
        # Held until a stream has begun, so that none starts on a gateway that has left the list.
        self.rotation = threading.Lock()
        self.finished = 0
        self._checkpoints = checkpoints
        self._stop = threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._send, random.Random(seed)) for seed in range(CLIENTS)]
            try:
                yield self
            finally:
                self._stop.set()
                for client in clients:
                    client.result()

    def wait_for_more(self):
        before = self.finished
        wait_for(lambda: self.finished >= before + CLIENTS)

    def _send(self, chance):
        while not self._stop.is_set():
            with self.rotation:
                call = stream(chance.choice(self.gateways), max_tokens=100).read_tokens(1)
            last = call.finish().terminal()
            assert last["finish_reason"] == "length"
            spans = last["weight_versions"]
            assert call.tokens() == expected_tokens(PROMPT, spans, self._checkpoints)
            self.finished += 1


def stop(server):
    server.signal(signal.SIGTERM)
    assert server.popen.wait(30) == 0


def replace_every_process(fleet, traffic, version):
    """Workers and gateways take turns, so that each kind meets both kinds of peer."""
    for worker, gateway in zip(fleet.workers[-2:], fleet.gateways[-2:], strict=True):
        fleet.add_worker(environment=version.environment, **WORKER_SETTINGS)
        fleet.wait_ready(3)
        stop(worker)
        fleet.wait_ready(2)
        traffic.wait_for_more()

        successor = fleet.add_gateway(environment=version.environment)
        fleet.wait_ready(2)
        with traffic.rotation:
            traffic.gateways[traffic.gateways.index(gateway)] = successor
        stop(gateway)
        traffic.wait_for_more()


def stored_state(fleet):
    return fleet.intent(), fleet.redis.client.lrange("tidegate:default:history", 0, -1)


def test_a_fleet_upgrades_and_rolls_back_with_no_request_failed_and_its_state_whole(
    fleet, versions, checkpoints
):
    def roll_out(version):
        body = {"model_path": str(checkpoints[version]), "weight_version": version}
        fleet.gateways[-1].call("/roll_out_weights", body)

    def served_version():
        (span,) = stream(fleet.gateways[-1], max_tokens=1).finish().terminal()["weight_versions"]
        return span["version"]

    old = versions["old"].environment
    gateway_settings = {"environment": old}
    fleet.start(2, 2, gateway_settings, environment=old, **WORKER_SETTINGS)
    fleet.common["fresh_redis"] = False

    with Traffic(fleet.gateways, checkpoints).running() as traffic:
        roll_out("v1")
        roll_out("v2")
        before_upgrade = stored_state(fleet)
        replace_every_process(fleet, traffic, versions["new"])
        assert stored_state(fleet) == before_upgrade
        assert served_version() == "v2"
        fleet.gateways[-1].call("/roll_back_weights")
        assert served_version() == "v1"

        roll_out("v2")
        before_rollback = stored_state(fleet)
        replace_every_process(fleet, traffic, versions["old"])
        assert stored_state(fleet) == before_rollback
        assert served_version() == "v2"
        fleet.gateways[-1].call("/roll_back_weights")
        assert served_version() == "v1"

    history = fleet.gateways[-1].get("/weight_history").json()["updates"]
    assert [entry["weight_version"] for entry in history] == ["v1", "v2", "v1", "v2", "v1"]
