"""Where a request's time went: its log line, the workers' histograms, and its trace."""

import signal
import socket
import subprocess
import sys
import time

import pytest

from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, complete, stream
from tests.support.collector import attributes_of, collecting

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = "00f067aa0ba902b7"
PHASES = ("queued", "paused", "prefill", "decode")


def log_line(gateway, request_id):
    def find():
        return [line for line in gateway.events("request") if line["request_id"] == request_id]

    return wait_for(find)[0]


def lasting(condition):
    """Returns how long it held, which is less than the phase that it is within."""
    wait_for(condition)
    began = time.monotonic()
    hold(condition, 0.3)
    return time.monotonic() - began


@pytest.mark.alone
def test_the_log_line_and_the_histograms_have_each_phase(fleet, gates):
    gateway = fleet.start(max_num_seqs=1, **gates.settings).gateway
    (worker,) = fleet.workers
    first = stream(gateway).read_tokens(1)
    call = stream(gateway, headers={"x-request-id": "slow"})
    least = {"queued": lasting(lambda: worker.stats()["waiting"] == 1)}

    gateway.call("/pause", mode="keep")
    least["paused"] = lasting(lambda: gateway.reason() == "paused")
    first.hang_up()
    wait_for(lambda: not worker.stats()["running"] and worker.stats()["waiting"] == 1)
    steps = gates.arrivals("step")
    gates.allow("step", steps)
    gateway.call("/resume")
    least["prefill"] = lasting(lambda: gates.arrivals("step") == steps + 1)
    gates.allow("step", steps + 1)
    call.read_tokens(1)
    least["decode"] = lasting(lambda: gates.arrivals("step") == steps + 2)
    call.hang_up()
    gates.open("step")

    line = log_line(gateway, "slow")
    assert all(line[f"{phase}_seconds"] >= least[phase] - 0.05 for phase in PHASES), line
    assert sum(line[f"{phase}_seconds"] for phase in PHASES) == pytest.approx(
        line["seconds"], abs=0.1
    )
    before_decoding = line["seconds"] - line["decode_seconds"]
    assert line["first_token_seconds"] == pytest.approx(before_decoding, abs=0.001)
    assert (line["caller"], line["workers"]) == ("default", [line["worker"]])

    fleet.wait_clean()
    for phase, name in [("queued", "queue"), ("prefill", "prefill"), ("decode", "decode")]:
        assert gateway.metric(f"vllm:request_{name}_time_seconds_sum") >= least[phase] - 0.05
    assert gateway.metric("vllm:request_inference_time_seconds_count") == 2


def test_one_trace_has_a_request_that_failed_over_and_pauses_and_updates_are_spans(
    fleet, checkpoints
):
    fleet.common["lease"] = 1.5
    with collecting() as collector:
        fleet.add_gateway(otlp_traces_endpoint=collector.url, drain_delay=0)
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "second"}
        fleet.add_gateway(environment=variables, drain_delay=0)
        gateway = fleet.start(workers=2, gateways=0, step_ms=2).gateway
        body = {"messages": [{"role": "user", "content": "a private question"}], "stream": True}
        body |= {"max_tokens": 30_000, "ignore_eos": True, "return_token_ids": True}
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        call = Call(gateway, "/v1/chat/completions", body, headers).read_tokens(3)
        fleet.busy_worker().kill()
        wait_for(lambda: fleet.total("generated_tokens"))

        fleet.gateways[1].call("/pause", mode="keep")
        update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
        gateway.call("/update_weights_from_disk", update)
        gateway.call("/resume")
        while call.read_event()["system_fingerprint"] != "v1":
            pass
        gateway.call("/abort_requests")
        call.finish()
        unsampled = {"traceparent": f"00-{'1' * 32}-{PARENT}-00"}
        stream(gateway, headers=unsampled, max_tokens=1).finish()
        for each in fleet.gateways:
            each.signal(signal.SIGTERM)
        assert [each.popen.wait(30) for each in fleet.gateways] == [0, 0]

    trace = {span.name: span for span in collector.spans if span.trace_id.hex() == TRACE}
    root = trace.pop("chat tiny")
    assert root.parent_span_id.hex() == PARENT
    assert trace.keys() == {*PHASES, "failover"}
    for span in trace.values():
        assert span.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
    facts = attributes_of(root)
    assert facts["gen_ai.operation.name"] == "chat"
    assert facts["gen_ai.usage.output_tokens"] == len(call.tokens())
    assert facts["tidegate.weight_versions"] == ["default", "v1"]
    lost, _ = facts["tidegate.workers"]
    assert attributes_of(trace["failover"]) == {
        "tidegate.move.cause": "lost",
        "tidegate.worker": lost,
    }

    pause, update = sorted(
        (span for span in collector.spans if span.trace_id.hex() != TRACE), key=lambda s: s.name
    )
    assert (pause.name, attributes_of(update)["tidegate.update.result"]) == ("pause", "committed")
    assert pause.start_time_unix_nano < update.start_time_unix_nano < pause.end_time_unix_nano
    assert collector.services == {"tidegate", "second"}
    assert not any(b"private" in body for body in collector.bodies)


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(fleet):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = {"otlp_traces_endpoint": url, "environment": variables, "drain_delay": 0}
        gateway = fleet.start(gateway=settings).gateway
        complete(gateway)
        with silent.accept()[0]:
            assert all(complete(gateway)["token_ids"] for _ in range(20))
            gateway.signal(signal.SIGTERM)
            assert gateway.popen.wait(30) == 0


@pytest.mark.parametrize(
    "name", ["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"]
)
def test_a_malformed_header_for_the_collector_is_reported_without_its_secret(fleet, name):
    with collecting() as collector:
        variables = {name: 'Authorization: Bearer hunter2,x-key="hunter2"'}
        settings = {"otlp_traces_endpoint": collector.url, "environment": variables}
        gateway = fleet.start(gateway=settings).gateway
        wait_for(lambda: gateway.output().count("is not name=value") == 2, describe=gateway.output)
        assert "hunter2" not in gateway.output()


def test_without_tracing_the_sdk_is_not_imported():
    program = (
        "import sys, gateway.cli.main; from gateway.tracing import *;"
        "assert not start_tracing(GatewaySettings()); print('opentelemetry.sdk' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
