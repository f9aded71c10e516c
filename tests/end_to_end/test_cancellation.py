"""A disconnect or an abort ends the engine's work, wherever the request is."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, GENERATE, Call, complete, generate, stream

PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.common["worker_key"] = "w"
    return module_fleet.start(
        gateways=2, gateway={"api_key": "a", "admin_key": "b"}, max_num_seqs=8
    )


@pytest.fixture
def shared(started):
    """Each test must leave the fleet clean, and the next request must succeed."""
    yield started
    started.wait_clean()
    assert complete(started.gateway)["token_ids"] == expected_tokens(PROMPT, 8)


def abort(gateway, *ids):
    return gateway.call("/abort_requests", {"request_ids": ids})["aborted"]


def named(id):
    return {"x-request-id": id}


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, generate(max_tokens=ENDLESS, n=3)),
        ("/v1/completions", {"prompt": ["a", "b", "c"], "max_tokens": ENDLESS}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "n": 3}),
    ],
)
def test_hanging_up_ends_every_choice(shared, path, body, streaming):
    before = shared.gateway.metric("tidegate_aborts_total")
    with Call(shared.gateway, path, {**body, "stream": streaming}):
        wait_for(lambda: shared.total("running") == 3)
    wait_for(lambda: shared.gateway.metric("tidegate_aborts_total") == before + 3)


def test_hanging_up_is_seen_after_stray_bytes(shared):
    with Call(shared.gateway, GENERATE, generate(max_tokens=ENDLESS)) as call:
        wait_for(lambda: shared.total("running"))
        call.socket.sendall(b"\r\n")
    shared.wait_clean()


def test_queued_abort_needs_no_free_slot_and_no_step(fleet, gates):
    gates.shut("step")
    fleet.start(max_num_seqs=1, **gates.settings)
    running = stream(fleet.gateway, max_tokens=5)
    wait_for(lambda: gates.arrivals("step"))
    queued = stream(fleet.gateway, range(3, 103), named("queued"))
    wait_for(lambda: fleet.total("waiting"))

    assert abort(fleet.gateway, "queued") == 1
    terminal = queued.finish().terminal()
    assert (terminal["finish_reason"], terminal["token_ids"], terminal["weight_versions"]) == (
        "abort",
        [],
        [],
    )
    assert (fleet.total("waiting"), gates.arrivals("step")) == (0, 1)

    gates.open("step")
    assert running.finish().tokens() == expected_tokens(PROMPT, 5)
    assert fleet.total("prefilled_tokens") == len(PROMPT)


@pytest.mark.parametrize(("overlap", "in_flight"), [("on", 2), ("off", 1)])
def test_running_abort_costs_only_the_steps_in_flight(fleet, gates, overlap, in_flight):
    gates.allow("step", 3)
    fleet.start(overlap=overlap, **gates.settings)
    with stream(fleet.gateway) as call:
        call.read_tokens(3)
        wait_for(lambda: gates.arrivals("step") == 4)
    fleet.wait_clean()
    gates.open("step")
    complete(fleet.gateway, max_tokens=1)
    assert fleet.total("generated_tokens") == 3 + in_flight + 1


def test_hanging_up_between_prefill_chunks_leaves_a_sound_cache(fleet, gates):
    gates.allow("step", 1)
    fleet.start(max_num_batched_tokens=32, **gates.settings)
    prompt = [3 + position % 200 for position in range(20 * 32)]
    with stream(fleet.gateway, prompt):
        wait_for(lambda: gates.arrivals("step") == 2)
    fleet.wait_clean()
    gates.open("step")
    again = fleet.gateway.call(GENERATE, generate(prompt))
    # One step had ended, and two were in flight.
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * 32
    assert again["choices"][0]["token_ids"] == expected_tokens(prompt, 8)
    assert fleet.gateway.metric("tidegate_aborts_total", stage="prefill") == 1


def test_preempted_request_is_aborted_where_it_waits(fleet, gates):
    gates.shut("step")
    fleet.start(kv_cache_memory=4 * 8192, **gates.settings)  # four blocks of 16 tokens
    survivor = stream(fleet.gateway, [5], max_tokens=60)
    wait_for(lambda: gates.arrivals("step"))
    with stream(fleet.gateway, [6], max_tokens=60):
        wait_for(lambda: fleet.total("waiting"))
        gates.allow("step", 40)
        wait_for(lambda: gates.arrivals("step") == 41)
        assert fleet.gateway.metric("vllm:num_preemptions_total") == 1
    wait_for(lambda: fleet.gateway.metric("tidegate_aborts_total", stage="preempted") == 1)
    gates.open("step")
    assert survivor.finish().tokens() == expected_tokens([5], 60)
    fleet.wait_clean()


def test_hanging_up_while_paused_frees_the_blocks(shared):
    with stream(shared.gateway) as frozen:
        frozen.read_tokens(1)
        shared.gateway.call("/pause", mode="keep", clear_cache=False)
        with stream(shared.gateway):
            wait_for(lambda: (shared.total("running"), shared.total("waiting")) == (1, 1))
    shared.wait_clean()
    shared.gateway.call("/resume")


def test_hanging_up_while_tokenising_never_reaches_the_engine(fleet):
    fleet.start()
    # Large enough for the planning process, which has yet to start.
    with Call(fleet.gateway, "/v1/completions", {"prompt": ["x" * 30_000] * 100}):
        wait_for(lambda: fleet.gateway.status()["gateway_requests"])
    (line,) = wait_for(lambda: fleet.gateway.events("request"))
    assert (line["status"], line["worker"], fleet.total("prefilled_tokens")) == (499, None, 0)


def test_abort_by_either_id_through_another_gateway(shared):
    first, other = shared.gateways
    by_header = stream(first, headers=named("mine"))
    by_reply = stream(first)
    bystander = stream(first, headers=named("mine-too"))
    for call in (by_header, by_reply, bystander):
        call.read_tokens(2)
    assert abort(other, "mine", by_reply.events[0]["request_id"], "unknown") == 2
    assert shared.total("running") == 1
    assert abort(other, "mine") == 0
    assert other.call("/abort_requests", {})["aborted"] == 1
    for call in (by_header, by_reply, bystander):
        assert call.finish().terminal()["finish_reason"] == "abort"
        assert call.tokens() == expected_tokens(PROMPT, call.terminal()["weight_versions"])


def test_a_trainers_aborted_whole_reply_has_its_partial_output(shared):
    before = shared.total("generated_tokens")
    body = {"prompt": "a", "max_tokens": ENDLESS, "return_token_ids": True}
    call = Call(shared.gateway, "/v1/completions", body, named("whole"))
    wait_for(lambda: shared.total("generated_tokens") > before + 20)
    assert abort(shared.gateway, "whole") == 1
    reply = call.json()
    assert reply["choices"][0]["finish_reason"] == "abort"
    assert len(reply["choices"][0]["text"]) == reply["usage"]["completion_tokens"] > 0


def test_callers_that_share_an_id_get_their_own_answers(shared):
    calls = {
        token: stream(shared.gateway, [token], named("same"), max_tokens=50) for token in (5, 6, 7)
    }
    calls.pop(7).hang_up()
    for token, call in calls.items():
        assert call.finish().tokens() == expected_tokens([token], 50)


def test_abort_that_races_the_submit_or_the_last_token_gives_one_result(shared):
    for attempt in range(60):
        call = stream(shared.gateway, headers=named("racing"), max_tokens=1 + attempt % 4)
        ended = abort(shared.gateway, "racing") + abort(shared.gateway, "racing")
        assert call.finish().terminal()["finish_reason"] == ["length", "abort"][ended]


def test_admission_is_all_or_none(fleet):
    fleet.start(max_waiting=4)
    fleet.gateway.call("/pause", mode="keep")
    queued = stream(fleet.gateway, max_tokens=1)
    assert queued.response.status == 200
    refused = fleet.gateway.post(
        "/v1/completions", {"prompt": ["a", "b", "c"], "n": 2, "stream": True}
    )
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json()["error"]["code"] == "overloaded"
    assert fleet.total("prefilled_tokens") == 0
    assert fleet.total("waiting") == 1
    fleet.gateway.call("/resume")
    queued.finish()
    assert (
        len(fleet.gateway.call("/v1/completions", {"prompt": ["a", "b"], "n": 2})["choices"]) == 4
    )


def test_an_empty_queue_takes_more_choices_than_its_limit(fleet):
    fleet.start(max_waiting=4)
    for outputs in (None, {"regex": "a+"}):
        body = {"prompt": "a", "n": 5, "structured_outputs": outputs}
        assert len(fleet.gateway.call("/v1/completions", body)["choices"]) == 5


def test_a_thousand_disconnects_leak_nothing(shared):
    gateway = shared.gateway
    process = psutil.Process(gateway.pid)
    sockets = process.num_fds()

    def leave_early(seed):
        chance = random.Random(seed)
        streaming = chance.random() < 0.7
        with Call(
            gateway,
            GENERATE,
            generate(stream=streaming, max_tokens=ENDLESS, n=chance.choice([1, 2])),
        ) as call:
            if streaming:
                call.read_tokens(chance.randrange(4))

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(leave_early, range(1000)))
    shared.wait_clean()
    wait_for(
        lambda: process.num_fds() <= sockets + 2, describe=process.num_fds
    )  # pools may keep one more each


@pytest.mark.parametrize(
    "limit", [{"max_unsent_size": "100KiB"}, {"unsent_timeout": 0.5, "max_unsent_size": "1GiB"}]
)
def test_client_that_stops_reading_is_aborted_and_holds_nobody_up(fleet, limit):
    fleet.start(gateway=limit, step_ms=0)
    with stream(fleet.gateway, n=16, logprobs=20) as deaf:
        deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.read_tokens(1)
        assert complete(fleet.gateway, max_tokens=100)["token_ids"] == expected_tokens(PROMPT, 100)
        fleet.wait_clean()
    assert fleet.gateway.metric("tidegate_aborts_total") == 16
