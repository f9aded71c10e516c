"""A link is slow, works one way only, or can't be opened at all."""

import contextlib
import signal

import pytest

from loadtest.harness.proxy import Proxy
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import complete, stream

PROMPT = (5, 6, 7)
LEASE = 2


@pytest.fixture
def proxy(fleet):
    fleet.common["lease"] = LEASE
    with contextlib.closing(Proxy()) as proxy:
        proxy.url = f"http://{proxy.address}"
        yield proxy


@pytest.mark.alone
def test_a_large_request_over_a_slow_link_costs_nobody_their_stream(fleet, proxy):
    proxy.target_port = fleet.add_worker(advertise=proxy.url, max_num_batched_tokens=1 << 16).port
    gateway = fleet.add_gateway()
    fleet.wait_ready(1)
    bystander = stream(gateway).read_tokens(1)
    proxy.up_bytes_per_second = 10e6 / 8
    prompts = [[200] * 31_000] * 64  # 8 MB, which takes three leases
    reply = gateway.call("/v1/completions", {"prompt": prompts, "max_tokens": 1})
    assert len(reply["choices"]) == 64
    with bystander:
        assert fleet.total("running") == 1
    wait_for(lambda: not gateway.status()["gateway_requests"])
    assert gateway.metric("tidegate_failovers_total") == 0 and not gateway.events("link down")


def test_a_worker_that_exits_ahead_of_its_last_tokens_costs_nobody_their_stream(fleet, proxy):
    fleet.common["lease"] = 60  # so that no heartbeat falls due meanwhile
    worker = fleet.add_worker(advertise=proxy.url)
    proxy.target_port = worker.port
    gateway = fleet.add_gateway()
    fleet.wait_ready(1)
    call = stream(gateway, max_tokens=100).read_tokens(1)
    proxy.reply_delay = 0.5
    worker.signal(signal.SIGTERM)
    assert call.finish().tokens() == expected_tokens(PROMPT, 100)
    assert gateway.metric("tidegate_failovers_total") == 0


@pytest.mark.parametrize("direction", ["drops_up", "drops_down"])
def test_a_link_that_works_one_way_is_given_up(fleet, proxy, direction):
    worker = fleet.add_worker(advertise=proxy.url, step_ms=10)
    proxy.target_port = worker.port
    fleet.add_gateway()
    fleet.wait_ready(1)
    call = stream(fleet.gateway, max_tokens=600).read_tokens(1)
    fleet.add_worker(step_ms=0)
    setattr(proxy, direction, True)
    assert call.finish().tokens() == expected_tokens(PROMPT, 600)
    wait_for(lambda: worker.stats()["running"] == 0)
    assert worker.stats()["generated_tokens"] < 600


@pytest.mark.parametrize(("flaw", "flag"), [("key", "--worker-key"), ("address", "--advertise")])
def test_a_worker_that_no_gateway_can_reach_is_not_ready(fleet, proxy, flaw, flag):
    gateway = fleet.add_gateway(worker_key="right")
    wait_for(lambda: gateway.reason() == "no_workers")
    worker = fleet.add_worker(
        worker_key="wrong" if flaw == "key" else "right",
        advertise=proxy.url if flaw == "address" else None,
    )

    def is_unready():
        return not worker.get("/ready").is_success and not fleet.ready_key()

    wait_for(lambda: is_unready() and worker.events("unreachable"), describe=fleet.logs)
    hold(is_unready, 1)
    assert flag in worker.events("unreachable")[0]["cause"]
    assert worker.get("/ready").json()["state"] == "unreachable"
    status = gateway.status()
    assert status["reason"] == "no_workers" and flag in status["workers"][0]["error"]
    assert gateway.metric("tidegate_workers", state="serving") == 0
    assert gateway.metric("tidegate_unreachable_workers") == 1

    proxy.target_port = worker.port
    if flaw == "key":
        gateway.kill()
        gateway = fleet.add_gateway(worker_key="wrong")
    fleet.wait_ready(1)
    assert worker.get("/ready").is_success and complete(gateway)["token_ids"]


def test_a_worker_is_ready_before_any_gateway_exists(fleet):
    worker = fleet.add_worker()
    wait_for(lambda: worker.get("/ready").is_success and fleet.ready_key())
