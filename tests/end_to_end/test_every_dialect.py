"""Each dialect keeps the same promises: on hang-ups, pauses, failures, limits and adapters."""

import itertools

import pytest

from loadtest.harness.adapters import write_adapter
from loadtest.harness.checkpoints import byte_tokenizer
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import stream
from tests.support.dialects import DIALECTS

every_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=repr)
streamed_and_not = pytest.mark.parametrize("streaming", [True, False])
CONTEXT = 32_768


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.add_gateway(max_body_size="1MiB")
    module_fleet.add_gateway(pause_as_error=True)
    return module_fleet.start(gateways=0, enable_lora=True)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    """By their labels."""
    return {f"a{seed}": write_adapter(tmp_path_factory.mktemp("a"), tiny, seed) for seed in (1, 2)}


@pytest.fixture
def shared(started):
    yield started
    started.gateway.call("/resume")
    started.wait_clean()


def ask_every_way(fleet, gateway, **options):
    """Returns once each request has some output."""
    ways = itertools.product(DIALECTS, (True, False))
    askings = [dialect.ask(gateway, stream=streaming, **options) for dialect, streaming in ways]
    wait_for(lambda: fleet.total("running") == len(askings))
    generated = fleet.total("generated_tokens")
    wait_for(lambda: fleet.total("generated_tokens") > generated + 3 * len(askings))
    return askings


def load(gateway, adapters, label):
    body = {"lora_name": "ebb", "lora_path": str(adapters[label]), "weight_version": label}
    gateway.call("/load_lora_adapter", body)


def assert_sound(answer, finish, checkpoints=None):
    assert answer.finish == finish
    assert answer.tokens
    assert answer.tokens == expected_tokens(answer.prompt, answer.spans, checkpoints)
    assert answer.text == byte_tokenizer().decode(answer.tokens)
    assert answer.usage == (len(answer.prompt), len(answer.tokens))
    assert answer.version == answer.spans[-1]["version"]


@every_dialect
@streamed_and_not
def test_an_answer_ends_at_its_limit_or_its_stop_string(shared, dialect, streaming):
    whole = dialect.ask(shared.gateway, stream=streaming, max_tokens=20).finish()
    assert_sound(whole, "length")
    assert len(whole.tokens) == 20
    stopped = dialect.ask(shared.gateway, stream=streaming, stop=[whole.text[10:15]]).finish()
    assert (stopped.finish, stopped.text) == ("stop", whole.text[:10])


@every_dialect
@streamed_and_not
def test_hanging_up_ends_the_engines_work(shared, dialect, streaming):
    left = {"route": dialect.path, "status": "499"}
    before = shared.gateway.metric("tidegate_requests_total", **left)
    with dialect.ask(shared.gateway, stream=streaming).call:
        wait_for(lambda: shared.total("running"))
    shared.wait_clean()
    assert shared.gateway.metric("tidegate_requests_total", **left) == before + 1


@every_dialect
@pytest.mark.parametrize("pause_as_error", [False, True])
def test_an_abort_by_the_replys_id_gives_a_trainer_the_partial_output(
    shared, dialect, pause_as_error
):
    asking = dialect.ask(shared.gateways[pause_as_error], stream=True).read_some_text()
    aborted = shared.gateway.call("/abort_requests", {"request_ids": [asking.answer.id]})
    assert aborted["aborted"] == 1
    assert_sound(asking.finish(), "abort")


def test_an_abort_pause_gives_a_trainer_the_partial_output(shared):
    askings = ask_every_way(shared, shared.gateway)
    shared.gateway.call("/pause")
    for asking in askings:
        assert_sound(asking.finish(), "abort")


@pytest.mark.parametrize(
    ("path", "status", "code"),
    [("/pause", 503, "paused"), ("/sleep", 503, "paused"), ("/abort_requests", 410, "aborted")],
)
def test_anyone_else_gets_an_error_and_no_answer(shared, path, status, code):
    askings = ask_every_way(
        shared, shared.gateway, return_token_ids=False, return_weight_versions=False
    )
    shared.gateway.call(path)
    assert {asking.finish().error["code"] for asking in askings} == {code}
    assert [asking.call.response.status for asking in askings] == [200, status] * len(DIALECTS)
    shared.gateway.call("/wake_up")


def test_pause_as_error_spares_only_the_generate_routes(shared):
    gateway = shared.gateways[1]
    askings = ask_every_way(shared, gateway)
    rollout = stream(gateway).read_tokens(1)
    gateway.call("/pause")
    for streamed in askings[::2]:
        assert streamed.finish().error["code"] == "paused"
        assert streamed.answer.text
    for whole in askings[1::2]:
        response = whole.call.response
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert whole.finish().error["code"] == "paused"
    assert rollout.finish().terminal()["finish_reason"] == "abort"


@every_dialect
def test_a_paused_fleet_refuses_with_a_real_status(shared, dialect):
    shared.gateway.call("/pause")
    refused = shared.gateway.post(dialect.path, dialect.body(stream=True))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")


def test_a_wait_pause_lets_requests_finish(shared):
    askings = ask_every_way(shared, shared.gateways[1], max_tokens=500)
    shared.gateway.call("/pause", mode="wait")
    for asking in askings:
        assert_sound(asking.finish(), "length")


@every_dialect
@pytest.mark.parametrize("length", [CONTEXT, 20 * CONTEXT])
def test_a_prompt_past_the_context_is_refused_in_the_words_that_clients_match(
    shared, dialect, length
):
    refused = shared.gateway.post(dialect.path, dialect.body(text="x" * length, stream=True))
    error = refused.json()["error"]
    assert (refused.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "prompt is too long" in error["message"]
    assert str(CONTEXT) in error["message"]


@every_dialect
def test_the_limits_hold(shared, dialect):
    nested = []
    for _ in range(64):
        nested = [nested]
    for fields, status, words in [
        ({"padding": " " * (1 << 20)}, 413, "larger than the limit"),
        ({"padding": nested}, 400, "nested deeper"),
        ({"stop": ["a"] * 33}, 400, "at most 32 stop strings"),
        ({"structured_outputs": {"choice": ["tide"] * 50_000}}, 400, "longer than the limit"),
        ({"model": "other"}, 404, "does not exist"),
    ]:
        refused = shared.gateway.post(dialect.path, dialect.body(stream=True, **fields))
        assert refused.status_code == status
        assert words in refused.json()["error"]["message"]


@every_dialect
def test_a_body_that_a_child_process_reads_gives_the_same_answer(shared, dialect):
    asking = dialect.ask(shared.gateway, max_tokens=5, padding=" " * 600_000)
    assert_sound(asking.finish(), "length")


@every_dialect
def test_an_adapter_answers_under_its_name_until_it_is_unloaded(shared, dialect, adapters):
    load(shared.gateways[1], adapters, "a1")
    ways = [
        {"model": "ebb"},
        {"model": "tiny:ebb", "stream": True},
        {"model": "tiny", "lora_path": "ebb"},
        {"model": "ebb", "padding": " " * 600_000},
    ]
    for way in ways:
        answer = dialect.ask(shared.gateway, max_tokens=5, **way).finish()
        assert_sound(answer, "length", adapters)
        assert answer.model == "ebb"
        assert answer.spans == [{"version": "a1", "base_version": "default", "start": 0, "end": 5}]

    shared.gateways[1].call("/unload_lora_adapter", {"lora_name": "ebb"})
    for way in ways:
        error = dialect.ask(shared.gateway, **way).finish().error
        assert error["code"] == "model_not_found"
        assert "'ebb' has been unloaded" in error["message"]


def test_an_adapters_answers_go_on_through_a_swap_and_an_unload(shared, adapters):
    load(shared.gateway, adapters, "a1")
    askings = ask_every_way(shared, shared.gateway, model="ebb")
    load(shared.gateway, adapters, "a2")
    shared.gateway.call("/unload_lora_adapter", {"lora_name": "ebb"})
    generated = shared.total("generated_tokens")
    wait_for(lambda: shared.total("generated_tokens") > generated + 3 * len(askings))
    shared.gateway.call("/pause")
    for asking in askings:
        answer = asking.finish()
        assert_sound(answer, "abort", adapters)
        assert [span["version"] for span in answer.spans] == ["a1", "a2"]


def test_answers_go_on_through_a_keep_pause_an_update_and_a_lost_worker(fleet, checkpoints):
    fleet.start(gateway={"failover_timeout": 20})
    askings = ask_every_way(fleet, fleet.gateway, max_tokens=1000)
    fleet.gateway.call("/pause", mode="keep")
    fleet.add_worker()
    wait_for(lambda: len(fleet.gateway.status()["workers"]) == 2)
    update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    fleet.gateway.call("/update_weights_from_disk", update)
    fleet.gateway.call("/resume")
    fleet.workers[0].kill()
    for asking in askings:
        answer = asking.finish()
        assert_sound(answer, "length", checkpoints)
        assert [span["version"] for span in answer.spans] == ["default", "v1"]
    wait_for(lambda: fleet.gateway.metric("tidegate_failovers_total", cause="lost") == len(askings))


def test_a_failure_after_the_first_token_is_an_error_and_no_answer(fleet):
    fleet.start(gateway={"max_moves": 0})
    askings = ask_every_way(fleet, fleet.gateway)
    fleet.workers[0].kill()
    assert {asking.finish().error["code"] for asking in askings} == {"worker_lost"}
    assert [asking.call.response.status for asking in askings] == [200, 502] * len(DIALECTS)
