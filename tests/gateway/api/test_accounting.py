"""What a request's log line and its trace say of its model, its versions and its tokens."""

import json

import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.support.calls import complete, stream
from tests.support.collector import attributes_of, collecting
from tests.support.published_templates import source_of


def test_the_log_line_has_every_version_and_the_cached_tokens(fleet, checkpoints):
    gateway = fleet.start().gateway
    prompt = [5] * 40
    complete(gateway, prompt)
    call = stream(gateway, prompt, headers={"x-request-id": "crossing"}, n=2).read_tokens(1)
    rollout = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    gateway.call("/roll_out_weights", rollout)
    enough = fleet.total("generated_tokens") + 10
    wait_for(lambda: fleet.total("generated_tokens") > enough)
    gateway.call("/abort_requests")
    call.finish()

    wait_for(lambda: len(gateway.events("request")) == 2)
    first, crossing = gateway.events("request")
    assert (first["versions"], first["cached_tokens"]) == (["default"], 0)
    assert (crossing["versions"], crossing["version"]) == (["default", "v1"], "v1")
    assert crossing["cached_tokens"] == 32


@pytest.fixture
def collector():
    with collecting() as collected:
        yield collected


def test_a_trace_under_an_alias_follows_the_genai_conventions(fleet, collector):
    # This template opens a thought, so all that the model writes is reasoning.
    fleet.model = write_checkpoint(fleet.folder / "model", chat_template=source_of("qwen3_5_think"))
    settings = {
        "served_model_name": json.dumps(["tiny", "alias"]),
        "otlp_traces_endpoint": collector.url,
        "environment": {"OTEL_BSP_SCHEDULE_DELAY": "10"},
    }
    gateway = fleet.start(gateway=settings).gateway
    chat = {"messages": [{"role": "user", "content": "a" * 40}], "max_tokens": 5}
    gateway.call("/v1/chat/completions", chat)
    usage = gateway.call("/v1/chat/completions", chat | {"model": "alias"})["usage"]

    (span,) = wait_for(lambda: [span for span in collector.spans if span.name == "chat alias"])
    facts = attributes_of(span)
    assert (facts["gen_ai.request.model"], facts["gen_ai.response.model"]) == ("alias", "tiny")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert facts["gen_ai.usage.cache_read.input_tokens"] == cached > 0
    assert facts["gen_ai.usage.reasoning.output_tokens"] == 5
