"""The sidecar follows the flags and the model of the vLLM that runs now, against the stand-in."""

import json
import shutil
import time

import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from

from engine_worker.backends.vllm.server import Server
from engine_worker.backends.vllm.spool import index_checkpoint
from loadtest.harness.checkpoints import EOS, VOCAB_SIZE, byte_tokenizer, write_checkpoint
from loadtest.harness.fleet import Fleet
from loadtest.harness.waiting import wait_for
from tests.engine_worker.backends.vllm.servers import STAND_IN, Vllm
from tests.support.calls import complete
from tests.support.published_templates import source_of
from tests.support.scripted_model import tool

CHAT = "/v1/chat/completions"
GUIDANCE = "--structured-outputs-config.backend=guidance"
IN_REASONING = "--structured-outputs-config.enable_in_reasoning=true"
PARSER = "--reasoning-parser=qwen3"
OTHER_END = 0
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest"]}},
    "required": ["port"],
    "additionalProperties": False,
}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "tide", "strict": True, "parameters": SCHEMA}}
STRICT = HELLO | {"tools": [TOOL]}
JSON = HELLO | {"response_format": {"type": "json_object"}}
JSON_AT_ONCE = JSON | {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    model = write_checkpoint(
        folder / "model", chat_template=source_of("qwen3"), eos_token_id=[EOS, OTHER_END]
    )
    fleet = Fleet(folder, model, lease=2)
    fleet.vllm = Vllm(model, folder / "vllm.log")
    try:
        yield fleet.start(engine="vllm", upstream=fleet.vllm.url, spool_dir=folder / "spool")
    finally:
        fleet.close()
        fleet.vllm.close()
        print(fleet.logs())


def restart(fleet, *flags, model=None):
    fleet.vllm.restart([*STAND_IN, *flags], model or fleet.model)
    wait_for(lambda: fleet.vllm.http.get("/weight_info").json()["weight_version"] != "default")
    wait_for(lambda: fleet.gateway.post(CHAT, HELLO).is_success, describe=fleet.logs)


def seen(fleet):
    return fleet.vllm.http.get("/seen").json()


def allows(lark, text, end=EOS):
    """As vLLM 0.36 checks a grammar and then follows it. It knows of one end token."""
    grammar = grammar_from("grammar", lark)
    assert not LLMatcher.validate_grammar(grammar)
    tokenizer = byte_tokenizer()
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), VOCAB_SIZE, EOS), grammar, log_level=0)
    tokens = [*tokenizer.encode(text).ids, end]
    return matcher.try_consume_tokens(tokens) == len(tokens)


def call(port):
    return f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': {'port': port}})}\n</tool_call>"


@pytest.mark.parametrize("body", [STRICT, JSON], ids=["strict tool", "format after a thought"])
def test_what_the_default_back_end_cannot_enforce_is_refused(fleet, body):
    refused = fleet.gateway.post(CHAT, body)
    assert refused.status_code == 400 and GUIDANCE.replace("=", " ") in refused.text
    assert fleet.gateway.post(CHAT, JSON_AT_ONCE).is_success


def test_a_restart_with_the_documented_flags_enforces_a_strict_tool(fleet):
    restart(fleet, GUIDANCE, IN_REASONING, PARSER)
    fleet.gateway.call(CHAT, STRICT)
    ((kind, lark),) = seen(fleet)["grammars"]
    assert kind == "grammar"
    assert allows(lark, f"<think>Where?</think>{call('Brest')}")
    assert not allows(lark, call("Paris"))
    assert allows(lark, "No call.") and allows(lark, "No call.", OTHER_END)
    assert not seen(fleet)["reloads"]


@pytest.mark.parametrize("thinks", [False, True], ids=["a schema", "in Lark"])
def test_vllm_gets_no_keyword_that_cannot_be_enforced(fleet, thinks):
    properties = {
        "port": {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        "id": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "hour": {"type": "integer", "maximum": 23},
    }

    def forced(strict):
        return HELLO | {
            "tools": [tool("tide", properties, strict=strict)],
            "tool_choice": "required",
            "chat_template_kwargs": {"enable_thinking": thinks},
        }

    def at(hour):
        return json.dumps([{"name": "tide", "arguments": {"port": "-", "id": 1, "hour": hour}}])

    fleet.gateway.call(CHAT, forced(strict=False))
    kind, text = seen(fleet)["grammars"][-1]
    assert kind == ("grammar" if thinks else "json")
    lark = text if thinks else f'start: %json {text} " "?'  # it may then end
    assert allows(lark, at(23)) and not allows(lark, at(24))
    assert fleet.gateway.post(CHAT, forced(strict=True)).status_code == 400


def test_a_grammar_that_a_reasoning_parser_would_hold_back_is_refused(fleet):
    restart(fleet, GUIDANCE, PARSER)
    for body in (STRICT, JSON_AT_ONCE):
        refused = fleet.gateway.post(CHAT, body)
        assert refused.status_code == 400 and "enable_in_reasoning" in refused.text


def test_a_vllm_that_started_on_other_files_is_given_the_fleets(fleet, checkpoints):
    before = complete(fleet.gateway)["token_ids"]
    restart(fleet, model=checkpoints["v1"])
    assert complete(fleet.gateway)["token_ids"] == before


def test_a_flag_that_the_fleet_relies_on_ends_the_sidecar(fleet):
    fleet.vllm.restart([*STAND_IN, "--return-sampling-mask"])
    (worker,) = fleet.workers
    assert worker.popen.wait(30) == 2
    assert "--logprobs-mode processed_logprobs, not raw_logprobs" in worker.output()


def started_on(folder, root, revision=None, at=None):
    config = {"model_config": {"revision": revision}, "instance_id": str(at or time.time_ns())}
    return Server({"root": str(root)}, config, ranks=1).started_on(index_checkpoint(folder)[0])


def test_a_folder_that_was_saved_over_after_vllm_started_is_not_trusted(tiny):
    saved_at = (tiny / "model.safetensors").stat().st_ctime_ns
    assert started_on(tiny, tiny)
    assert not started_on(tiny, tiny, at=saved_at - 1)


def test_a_branch_that_may_have_moved_is_not_trusted(tiny, tmp_path):
    ours = shutil.copytree(tiny, tmp_path / "models--org--model" / "snapshots" / ("1" * 40))
    assert started_on(ours, "org/model")
    assert not started_on(ours, "org/other")
    ours.with_name("2" * 40).mkdir()
    assert not started_on(ours, "org/model")
    assert started_on(ours, "org/model", revision=ours.name)
