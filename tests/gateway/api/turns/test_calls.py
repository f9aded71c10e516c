"""An agent's calls under an episode, through real gateways, on a cued model."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from loadtest.harness.waiting import wait_for
from tests.gateway.api.dialects.answers import call, thinking
from tests.support import cued_worker
from tests.support.cued_worker import STALL
from tests.support.episodes import Episode, Weights, text_of, versions_of

pytestmark = pytest.mark.slow

END = "<|im_end|>"
TASK = {"role": "user", "content": "When is high tide?"}
THANKS = {"role": "user", "content": "Thanks."}
LOOP = {
    TASK["content"]: thinking("Ask.") + call(),
    "seven metres": thinking("So.") + "At noon.",
    THANKS["content"]: thinking("Done.") + "Welcome.",
}
STALLING = {TASK["content"]: f"Look.\n{call()}\n{call('tide', f'{STALL}')}"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
KEYS = {"api_key": "users-key", "admin_key": "admin-key"}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return cued_worker.Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def weights(module_fleet):
    return Weights(module_fleet)


@pytest.fixture(scope="module")
def started(module_fleet, weights, script):
    module_fleet.start(
        workers=2,
        gateways=2,
        gateway=KEYS | {"keepalive_interval": 0.3},
        module=cued_worker.__name__,
        environment={"SCRIPT_FOLDER": str(script.stalled.parent)},
        step_ms=0.3,
    )
    weights.roll_out()
    return module_fleet


@pytest.fixture
def episode(started, script, resumed_afterwards):
    script.begin(LOOP)
    yield Episode(started)
    started.wait_clean()


@pytest.fixture(scope="module")
def http():
    """It has no key."""
    with httpx.Client(trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def chat(http, episode):
    def ask(*messages, under=episode, **fields):
        body = {"messages": messages, "tools": TOOLS, **fields}
        return http.post(f"{under.base_url}/chat/completions", json=body)

    return ask


def message_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]


def result_for(message):
    return {
        "role": "tool",
        "tool_call_id": message["tool_calls"][0]["id"],
        "content": "seven metres",
    }


def chat_loop(urls, stream):
    messages = [TASK]
    for url in urls:
        with openai.OpenAI(base_url=url, api_key="made-up") as client:
            body = {"model": "tiny", "messages": messages, "tools": TOOLS}
            if stream:
                with client.chat.completions.stream(**body | {"tools": [STRICT]}) as events:
                    choice = events.get_final_completion().choices[0]
            else:
                choice = client.chat.completions.create(**body).choices[0]
        assert choice.logprobs is None
        message = choice.message.model_dump(include={"role", "content", "tool_calls"})
        messages += [message, result_for(message) if message["tool_calls"] else THANKS]
    return message["content"]


STRICT = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}


def responses_loop(urls, stream, *, by_id=False):
    body = {"input": [TASK], "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    for url in urls:
        with openai.OpenAI(base_url=url, api_key="made-up") as client:
            if stream:
                response = list(client.responses.create(stream=True, **body))[-1].response
            else:
                response = client.responses.create(**body)
        last = response.output[-1]
        more = THANKS
        if last.type == "function_call":
            more = {
                "type": "function_call_output",
                "call_id": last.call_id,
                "output": "seven metres",
            }
        if by_id:
            body |= {"input": [more], "previous_response_id": response.id}
        else:
            body["input"] += [last.to_dict(), more]
    return response.output_text


def responses_loop_by_id(urls, stream):
    return responses_loop(urls, stream, by_id=True)


def messages_loop(urls, stream):
    body = {"model": "claude-tide", "max_tokens": 500, "messages": [TASK]}
    body["tools"] = [{"name": "tide", "input_schema": SCHEMA}]
    for url in urls:
        with anthropic.Anthropic(base_url=url, api_key="made-up") as client:
            counted = client.messages.count_tokens(
                **{name: value for name, value in body.items() if name != "max_tokens"}
            )
            if stream:
                with client.messages.stream(**body) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(**body)
        usage = message.usage
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
        last = message.content[-1]
        more = THANKS
        if last.type == "tool_use":
            result = {"type": "tool_result", "tool_use_id": last.id, "content": "seven metres"}
            more = {"role": "user", "content": [result]}
        body["messages"] += [{"role": "assistant", "content": message.content}, more]
    return last.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, responses_loop_by_id, messages_loop])
def test_a_loop_through_any_gateway_leaves_one_trajectory_with_its_thoughts(
    started, episode, script, weights, loop, stream
):
    first, second = (f"{gateway.url}{episode.path}/v1" for gateway in started.gateways)
    before = [worker.stats()["generated_tokens"] for worker in started.workers]
    assert loop([first, second, first], stream) == "Welcome."

    (trajectory,) = episode.trajectories()
    assert text_of(trajectory, in_loss=True) == END.join([*LOOP.values(), ""])
    assert text_of(trajectory) == script.prompts()[-1] + LOOP["Thanks."] + END
    assert [each["finish_reason"] for each in trajectory["calls"]] == ["tool_calls", "stop", "stop"]
    weights.check_cued_logprobs(trajectory)
    after = [worker.stats()["generated_tokens"] for worker in started.workers]
    assert sum(map(int.__ne__, before, after)) == 1  # one worker has had all three turns


def test_the_id_opens_inference_and_nothing_else_and_is_in_no_log_or_metric(
    started, episode, chat, http
):
    root = started.gateway.url + episode.path
    assert http.get(f"{root}/v1/models").json()["data"]
    assert chat(TASK).status_code == 200
    assert chat(TASK, temperature=9).status_code == 400
    for path in ("completions", "embeddings", "load_lora_adapter", "chat/completions/render"):
        assert http.post(f"{root}/v1/{path}", json={"prompt": "a"}).status_code == 404
    assert http.post(f"{root}/pause").status_code == 401
    assert http.get(root, headers={"authorization": f"Bearer {episode.id}"}).status_code == 401
    unknown = root[:-4] + "xxxx"
    assert http.get(f"{unknown}/v1/models").status_code == 404
    refused = http.post(f"{unknown}/v1/messages", json={"messages": [TASK]})
    assert (refused.status_code, refused.json()["type"]) == (404, "error")

    wait_for(lambda: started.gateway.events("refused"))
    shown = [server.output() for server in started.gateways + started.workers]
    assert episode.id[:-4] not in "".join(shown) + started.gateway.get("/metrics").text


def test_what_an_episode_stores_is_its_own(started, episode, http):
    id = http.post(f"{episode.base_url}/responses", json={"input": [TASK]}).json()["id"]
    assert http.get(f"{episode.base_url}/responses/{id}").status_code == 200
    assert http.get(f"{Episode(started).base_url}/responses/{id}").status_code == 404
    assert started.gateway.get(f"/v1/responses/{id}").status_code == 404


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_gets_the_logprobs_that_it_would_get_outside(started, episode, chat, stream):
    first = message_of(chat(TASK))
    messages = [TASK, first, result_for(first)]
    outside = started.gateway.call(
        "/v1/chat/completions", {"messages": messages, "tools": TOOLS, "logprobs": True}
    )
    inside = chat(*messages, logprobs=True, stream=stream)
    lines = [line[6:] for line in inside.text.splitlines() if line.startswith("data: {")]
    choices = [json.loads(each)["choices"][0] for each in lines or [inside.text]]
    scores = [each for one in choices if one["logprobs"] for each in one["logprobs"]["content"]]
    assert scores == outside["choices"][0]["logprobs"]["content"]
    assert "".join(each["token"] for each in scores) == "At noon." + END
    assert "So." in text_of(episode.trajectories()[0], in_loss=True)


def test_the_trainers_model_and_sampling_win(started, episode, http):
    name = started.gateway.get("/v1/models").json()["data"][0]["id"]
    fixed = Episode(started, model=name, sampling={"temperature": 0.5, "max_tokens": 4})
    asked = {"model": "gpt-9", "lora_path": "mine", "temperature": 0, "top_p": 0.1}
    asked |= {"input": [TASK], "max_output_tokens": 100}
    response = http.post(f"{fixed.base_url}/responses", json=asked).raise_for_status().json()
    assert (response["model"], response["temperature"], response["top_p"]) == (name, 0.5, 1)
    assert response["usage"]["output_tokens"] == 4


def test_a_budget_cuts_the_last_call_short_and_refuses_the_next_for_good(started, chat):
    limited = Episode(started, token_budget=len(LOOP[TASK["content"]]) + 6)
    first = message_of(chat(TASK, under=limited))
    cut = chat(TASK, first, result_for(first), under=limited).json()
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == ("length", 5)
    refused = chat(TASK, under=limited)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "episode_budget_spent")


def test_the_time_limit_ends_a_running_call(started, script, chat):
    script.begin(STALLING)
    limited = Episode(started, time_limit=0.3)
    for _ in range(2):
        refused = chat(TASK, under=limited)
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "episode_timed_out")
    assert not limited.trajectories()


def test_a_call_that_crosses_an_update_has_a_span_for_each_version(episode, script, weights, chat):
    script.begin({TASK["content"]: f"At{STALL} noon."})
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(chat, TASK)
        wait_for(script.stalled.exists)
        new = weights.roll_out()
        script.released.touch()
        assert message_of(reply.result())["content"].endswith(". noon.")
    (trajectory,) = episode.trajectories()
    assert versions_of(trajectory)[1:] == [new]
    weights.check_cued_logprobs(trajectory)


def test_tokens_that_the_gateway_wrote_are_not_in_the_loss(episode, script, weights, http):
    script.begin({TASK["content"]: "<think>" + "a" * 200, THANKS["content"]: "Welcome."})
    body = {"messages": [TASK], "thinking": {"type": "enabled", "budget_tokens": 20}}
    reply = http.post(f"{episode.base_url}/messages", json=body).json()
    body["messages"] += [{"role": "assistant", "content": reply["content"]}, THANKS]
    http.post(f"{episode.base_url}/messages", json=body).raise_for_status()
    (trajectory,) = episode.trajectories()
    assert "a</think>a" in text_of(trajectory)
    assert "</think>" not in text_of(trajectory, in_loss=True)
    weights.check_cued_logprobs(trajectory)


def stream_of(http, episode):
    body = {"messages": [TASK], "tools": TOOLS, "stream": True}
    return http.stream("POST", f"{episode.base_url}/chat/completions", json=body)


def test_a_stream_shows_nothing_before_it_is_recorded_and_one_that_is_left_is_not(
    started, episode, script, http
):
    script.begin(STALLING)
    with stream_of(http, episode) as response:
        wait_for(script.stalled.exists)  # the first call is whole by now
        assert next(response.iter_bytes()).startswith(b": waiting")
    started.wait_clean()
    assert episode.read()["trajectories"] == []


def test_a_stream_that_cannot_be_recorded_has_an_error_and_no_clean_end(
    started, episode, script, http
):
    script.begin(STALLING)
    received = []
    with stream_of(http, episode) as response:
        wait_for(script.stalled.exists)
        redis = started.redis.client
        redis.delete(*redis.keys("*episode*"))
        script.released.touch()
        with pytest.raises(httpx.TransportError):
            received.extend(response.iter_text())
    assert '"error"' in "".join(received)
    assert "Look" not in "".join(received)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_a_pause_aborts_fails_and_its_retry_is_recorded_once(
    started, episode, script, chat, stream
):
    script.begin({TASK["content"]: f"At{STALL} noon."})
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(chat, TASK, stream=stream)
        wait_for(script.stalled.exists)
        started.gateway.call("/pause", mode="abort")
        assert '"paused"' in reply.result().text
        assert "At." not in reply.result().text
    script.released.touch()
    started.gateway.call("/resume")
    chat(TASK, stream=stream).raise_for_status()
    (trajectory,) = episode.trajectories()
    assert text_of(trajectory, in_loss=True) == "At. noon." + END


def test_deleting_an_episode_ends_its_call_on_another_gateway(started, episode, script, http):
    script.begin(STALLING)
    url = f"{started.gateways[1].url}{episode.path}/v1/chat/completions"
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(http.post, url, json={"messages": [TASK]})
        wait_for(script.stalled.exists)
        assert episode.delete()["deleted"]
        assert reply.result().status_code == 410
        assert "the episode's deletion" in reply.result().json()["error"]["message"]


def test_a_call_that_is_sent_again_is_in_the_trajectory_once(episode, script, chat):
    first = message_of(chat(TASK))
    script.begin(LOOP | {"seven metres": "A reply that was lost."})
    chat(TASK, first, result_for(first)).raise_for_status()
    script.begin(LOOP)
    second = message_of(chat(TASK, first, result_for(first)))
    chat(TASK, first, result_for(first), second, THANKS).raise_for_status()
    (trajectory,) = episode.trajectories()
    assert text_of(trajectory, in_loss=True) == END.join([*LOOP.values(), ""])


def test_parallel_calls_branch_and_what_they_share_is_in_the_loss_once(episode, weights, chat):
    first = message_of(chat(TASK))
    with ThreadPoolExecutor(2) as threads:
        replies = [threads.submit(chat, TASK, first, more) for more in (result_for(first), THANKS)]
        assert {message_of(each.result())["content"] for each in replies} == {
            "At noon.",
            "Welcome.",
        }
    trajectories = episode.trajectories()
    assert [text_of(each).count("Ask.") for each in trajectories] == [1, 1]
    assert sum(text_of(each, in_loss=True).count("Ask.") for each in trajectories) == 1
    for trajectory in trajectories:
        weights.check_cued_logprobs(trajectory)


def test_a_body_that_is_parsed_in_the_child_process_goes_on_too(episode, chat):
    first = message_of(chat(TASK))
    chat(TASK, first, result_for(first), padding="x" * 600_000).raise_for_status()
    (trajectory,) = episode.trajectories()
    assert len(trajectory["calls"]) == 2
