"""Work goes where there is room. Simulated tokens show that none is lost or repeated."""

import signal
import subprocess
import sys

import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, complete, stream

SMALL = {"max_num_seqs": 2, "step_ms": 2}


def loads(fleet):
    return [(each["running"], each["waiting"]) for each in (w.stats() for w in fleet.workers)]


def worker_id(fleet, worker):
    return next(
        each["id"] for each in fleet.gateway.status()["workers"] if each["url"] == worker.url
    )


def endless(gateway, count, **sampling):
    calls = [stream(gateway, **sampling) for _ in range(count)]
    assert all(call.response.status == 200 for call in calls)
    return calls


def test_a_backlog_moves_to_a_newcomer_and_each_request_starts_once(fleet, gates, checkpoints):
    gates.shut("step")
    fleet.start(gateways=2, gateway={"max_moves": 0}, **SMALL, **gates.settings)
    fleet.gateway.call("/pause", mode="keep")
    fleet.gateway.call(
        "/update_weights_from_disk", {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    )
    calls = [stream(fleet.gateways[turn % 2], max_tokens=10) for turn in range(20)]
    wait_for(lambda: fleet.total("waiting") == 20)
    fleet.gateway.call("/resume")

    # The first worker stands still in its first step, with two requests.
    second = fleet.add_worker(**SMALL)
    wait_for(lambda: second.stats()["generated_tokens"] == 18 * 10)
    gates.open("step")
    for call in calls:
        spans = call.finish().terminal()["weight_versions"]
        assert call.tokens() == expected_tokens((5, 6, 7), spans, checkpoints)
    assert (fleet.total("prefilled_tokens"), fleet.total("generated_tokens")) == (20 * 3, 20 * 10)
    wait_for(lambda: sum(each.metric("tidegate_requeues_total") for each in fleet.gateways) >= 18)
    assert not fleet.gateway.metric("tidegate_failovers_total")


def test_a_moved_request_is_aborted_and_one_that_has_started_stays(fleet):
    gateway = fleet.start(**SMALL).gateway
    begun = stream(gateway, n=3).read_tokens(1)
    waiting = endless(gateway, 3)
    fleet.add_worker(**SMALL)
    wait_for(lambda: loads(fleet) == [(2, 2), (2, 0)])
    waiting[0].hang_up()
    waiting[1].hang_up()
    wait_for(lambda: loads(fleet) == [(2, 1), (1, 0)])
    hold(lambda: loads(fleet) == [(2, 1), (1, 0)], 0.3)
    assert gateway.call("/abort_requests")["aborted"] == 2
    assert begun.finish().terminal()["finish_reason"] == "abort"
    fleet.wait_clean()


@pytest.mark.parametrize("how", ["command", "signal"])
def test_a_draining_worker_gives_up_its_queue_even_to_a_full_one(fleet, how):
    gateway = fleet.start(workers=2, **SMALL).gateway
    calls = endless(gateway, 8)
    wait_for(lambda: loads(fleet) == [(2, 2), (2, 2)])
    if how == "signal":
        fleet.workers[0].signal(signal.SIGTERM)
    else:
        gateway.call("/drain_worker", {"worker": worker_id(fleet, fleet.workers[0])})
    wait_for(lambda: loads(fleet) == [(2, 0), (2, 4)])
    gateway.call("/abort_requests")
    assert {call.finish().terminal()["finish_reason"] for call in calls} == {"abort"}


@pytest.mark.slow
def test_drain_and_undo(fleet, checkpoints):
    gateway = fleet.start(workers=2).gateway
    first, second = (worker_id(fleet, worker) for worker in fleet.workers)

    def drain(*words):
        command = [sys.executable, "-m", "gateway.cli.main", "drain", *words, "--url", gateway.url]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert "out of routing" in drain(first)
    assert "is the last that serves" in drain(second)
    assert "has no worker 'nobody'" in drain("nobody")
    gateway.call(
        "/roll_out_weights", {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    )
    for _ in range(4):
        complete(gateway)
    assert fleet.workers[0].stats()["generated_tokens"] == 0
    assert fleet.ready_key()

    assert drain(first, "--undo") == f"{first} is in routing\n"
    wait_for(lambda: complete(gateway) and fleet.workers[0].stats()["generated_tokens"])


LIST = {"prompt": [[5, 6, last] for last in range(10, 26)], "n": 2, "return_token_ids": True}


@pytest.mark.parametrize("seed", [None, 3])
def test_a_list_is_spread_and_gives_what_one_worker_would(fleet, seed):
    def tokens():
        body = LIST | {
            "max_tokens": 5,
            "ignore_eos": True,
            "seed": seed,
            "temperature": 1 if seed else 0,
        }
        return [choice["token_ids"] for choice in gateway.call("/v1/completions", body)["choices"]]

    gateway = fleet.start().gateway
    alone = tokens()
    second = fleet.add_worker()
    fleet.wait_ready(2)
    wait_for(lambda: gateway.metric("tidegate_workers", state="serving") == 2)
    assert tokens() == alone
    assert 14 * 5 <= second.stats()["generated_tokens"] <= 18 * 5


def test_the_head_waits_for_every_part_and_a_part_fails_over_alone(fleet):
    fleet.common["lease"] = 30
    gateway = fleet.start(workers=2, step_ms=2).gateway
    body = LIST | {"max_tokens": 400, "ignore_eos": True, "stream": True, "temperature": 0}
    expected = Call(gateway, "/v1/completions", body).finish()
    before = fleet.workers[0].stats()["generated_tokens"]
    with fleet.workers[1].frozen():
        call = Call(gateway, "/v1/completions", body)
        wait_for(lambda: fleet.workers[0].stats()["generated_tokens"] > before)
        assert not call.has_head()
    call.read_tokens(1)
    fleet.workers[1].kill()
    call.finish()
    assert [call.tokens(index) for index in range(32)] == [expected.tokens(i) for i in range(32)]


def test_one_refusal_aborts_the_rest_of_a_list(fleet):
    gateway = fleet.start(workers=2, max_num_seqs=1, max_waiting=1).gateway
    calls = endless(gateway, 3)
    wait_for(lambda: sorted(loads(fleet)) == [(1, 0), (1, 1)])
    reply = gateway.post("/v1/completions", LIST | {"max_tokens": 5, "stream": True})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
    wait_for(lambda: sorted(loads(fleet)) == [(1, 0), (1, 1)])
    assert len(calls) == gateway.call("/abort_requests")["aborted"]
