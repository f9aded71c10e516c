"""A pause says who asked for it, and may be held under a lease."""

import time

from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, stream


def call_as(gateway, sender, path, **params):
    reply = gateway.post(path, params=params, headers={"X-Tidegate-Client": sender})
    assert reply.status_code == 200, reply.text
    return reply.json()


def holders(gateway):
    return [each["by"] for each in gateway.status()["pause_holds"]]


def test_status_says_who_paused_and_when(gateway):
    before = time.time()
    call_as(gateway, "run 7", "/pause", mode="keep")
    gateway.call("/pause_generation")
    status = gateway.status()
    assert status["paused_by"] == "run 7"
    assert before - 1 < status["paused_at"] < time.time() + 1
    assert holders(gateway)[1].startswith("127.0.0.1 (python-httpx/")
    gateway.call("/resume")
    status = gateway.status()
    assert (status["paused_by"], status["paused_at"], status["pause_holds"]) == (None, None, [])


def test_a_senders_name_is_short_plain_text(gateway):
    call_as(gateway, "é\u009b2J".encode() + b"x" * 1000, "/pause")
    name = gateway.status()["paused_by"]
    assert name.startswith("é 2Jx")
    assert len(name) <= 200


def test_a_dead_trainers_pause_ends_and_kept_requests_go_on(gateway):
    pause_id = call_as(gateway, "run 7", "/pause", mode="keep", lease=1)["pause_id"]
    hold(lambda: gateway.call("/pause", lease=1, pause_id=pause_id), 1.5)
    assert holders(gateway) == ["run 7"]
    assert len(stream(gateway, max_tokens=4).finish().tokens()) == 4
    late = gateway.post("/pause", params={"lease": 1, "pause_id": pause_id})
    assert (late.status_code, late.json()["error"]["code"]) == (409, "pause_ended")
    assert gateway.status()["pause"] is None


def test_a_leases_end_leaves_other_pauses_and_a_sleep(gateway):
    call_as(gateway, "trainer", "/pause", lease=1)
    call_as(gateway, "operator", "/pause")
    wait_for(lambda: holders(gateway) == ["operator"])
    gateway.call("/resume")

    call_as(gateway, "sleeper", "/sleep")
    call_as(gateway, "trainer", "/pause", lease=1)
    wait_for(lambda: holders(gateway) == ["sleeper"])
    assert gateway.reason() == "sleeping"
    gateway.call("/resume_memory_occupation")
    assert gateway.reason() is None


def test_a_resume_with_an_id_ends_only_that_lease(gateway):
    first = call_as(gateway, "first", "/pause", lease=60)["pause_id"]
    second = call_as(gateway, "second", "/pause", lease=60)["pause_id"]
    assert gateway.call("/resume", pause_id=first) == {"status": "paused"}
    assert gateway.call("/resume", pause_id=first) == {"status": "paused"}
    assert holders(gateway) == ["second"]
    assert gateway.call("/resume", pause_id=second) == {"status": "resumed"}


def test_a_wait_pause_may_take_longer_than_its_lease(gateway):
    with stream(gateway).read_tokens(1):
        pausing = Call(gateway, "/pause?mode=wait&lease=1")
        wait_for(lambda: gateway.reason() == "pausing")
        hold(lambda: gateway.reason() == "pausing", 1.5)
    assert pausing.json()["status"] == "paused"
