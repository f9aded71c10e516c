"""A body of very many values, good or bad, is answered by a gateway whose memory is capped."""

import json
import resource

import pytest

from gateway.text.json_size import MOST_CONTAINERS, MOST_STRINGS

CAP = 1 << 30  # for the gateway, and for its child, which inherits it
CHAT = "/v1/chat/completions"
USER = '{"role":"user","content":"a"}'
CONTAINERS = f"more objects and arrays than the limit of {MOST_CONTAINERS}"
STRINGS = f"more strings and keys than the limit of {MOST_STRINGS}"
CALL = '{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"[%s]"}}]}'

# A route, a body with a place for the items, an item, how many of it, and the cause.
CASES = [
    ("/v1/responses", '{"input":[%s]}', "{}", 3_000_000, CONTAINERS),
    ("/v1/responses", '{"input":[%s]}', "{}", MOST_CONTAINERS - 2, "input[0].role"),
    ("/v1/responses", '{"input":"a","tools":[%s]}', '{"type":""}', 2_000_000, "than the limit"),
    ("/v1/messages", '{"messages":[%s]}', USER, 1_000_000, "than the limit"),
    ("/v1/messages/count_tokens", '{"system":[%s]}', "{}", 10_000_000, CONTAINERS),
    (CHAT, '{"messages":[%s]}', USER, MOST_STRINGS // 4 - 9, "prompt is too long"),
    (CHAT, f'{{"messages":[{USER},{CALL}]}}', "{}", 10_000_000, CONTAINERS),
    ("/v1/completions", '{"prompt":[%s]}', "[]", 10_000_000, CONTAINERS),
    ("/v1/completions", '{"prompt":"a","stop":[%s]}', '"ab"', 6_000_000, STRINGS),
    ("/generate", '{"text":[%s]}', "0", 4_000_000, "text"),
    ("/inference/v1/generate", '{"token_ids":[%s]}', "{}", 10_000_000, CONTAINERS),
    ("/tokenize", '{"messages":[%s]}', "{}", 10_000_000, CONTAINERS),
    ("/abort_requests", '{"request_ids":[%s]}', "{}", 10_000_000, CONTAINERS),
    ("/update_weights", '{"update_info":{"shapes":[[%s]]}}', "-1", 3_000_000, "update_info"),
]


@pytest.fixture(scope="module")
def capped(module_fleet):
    module_fleet.common["lease"] = 30
    gateway = module_fleet.start().gateway
    resource.prlimit(gateway.pid, resource.RLIMIT_DATA, (CAP, CAP))
    return gateway


@pytest.mark.parametrize("path, frame, item, count, cause", CASES)
def test_a_long_list_gets_a_400_that_names_the_cause(capped, path, frame, item, count, cause):
    refused = capped.http.post(path, content=frame % ",".join([item] * count))
    assert refused.status_code == 400
    assert cause in refused.json()["error"]["message"]


def test_only_the_first_of_very_many_bad_entries_is_looked_at(capped):
    biases = dict.fromkeys(map(str, range(MOST_STRINGS - 9)), 101)
    refused = capped.post("/v1/completions", {"prompt": "a", "logit_bias": biases})
    assert refused.json()["error"]["param"] == "logit_bias.0"


def test_json_inside_a_prompt_is_only_text(capped):
    prompt = json.dumps([{"a": []}] * (MOST_CONTAINERS // 2 + 1))
    body = {"model": "tiny", "prompt": "abc", "user": prompt}
    assert capped.call("/tokenize", body)["count"] == 3
