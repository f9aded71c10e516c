"""A request's way with an adapter: how it names one, where it goes, and what it is told."""

import json
import shutil

import pytest

from loadtest.harness.adapters import write_adapter
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, GENERATE, Call, generate

PROMPT = list(range(40, 90))


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny, checkpoints):
    """The adapters and the weights, by their labels."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters = {f"a{seed}": write_adapter(folder / str(seed), tiny, seed) for seed in (1, 2, 3)}
    return adapters | checkpoints


@pytest.fixture(scope="module")
def started(module_fleet):
    gateway = {"served_model_name": '["tiny", "policy", "*"]'}
    return module_fleet.start(workers=2, gateway=gateway, enable_lora=True, max_loras=1)


@pytest.fixture
def gateway(started, folders):
    """With two adapters that have just been loaded, so nothing is cached for them."""
    load(started.gateway, "ebb", folders, "a1")
    load(started.gateway, "flood", folders, "a3")
    yield started.gateway
    started.gateway.call("/resume")
    started.wait_clean()


def load(gateway, name, folders, label):
    body = {"lora_name": name, "lora_path": str(folders[label]), "weight_version": label}
    gateway.call("/load_lora_adapter", body)


def update(gateway, folders, label):
    body = {"model_path": str(folders[label]), "weight_version": label}
    gateway.call("/update_weights_from_disk", body)


def stream(gateway, model, prompt=PROMPT, **fields):
    body = generate(prompt, stream=True, max_tokens=ENDLESS) | {"model": model, **fields}
    return Call(gateway, GENERATE, body).read_tokens(1)


def let_them_go_on(fleet):
    """Until each busy worker has sampled a few more tokens for every request."""
    for worker in fleet.workers:
        if worker.popen.poll() is None and worker.stats()["running"]:
            enough = worker.stats()["generated_tokens"] + 30
            wait_for(lambda: worker.stats()["generated_tokens"] > enough)  # noqa: B023


def labels_at_the_end(fleet, calls, folders):
    """Lets each go on a little, ends it, and checks its tokens against its spans."""
    let_them_go_on(fleet)
    fleet.gateway.call("/pause")
    labels = []
    for call in calls:
        spans = call.finish().terminal()["weight_versions"]
        assert call.tokens() == expected_tokens(PROMPT, spans, folders)
        labels.append([(span["version"], span.get("base_version")) for span in spans])
    return labels


def cached_tokens(gateway, model, prompt=PROMPT):
    reply = gateway.call(GENERATE, generate(prompt, max_tokens=1) | {"model": model})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_list_of_models_has_each_adapter_after_the_base(gateway, folders):
    listed = gateway.get("/v1/models").json()["data"]
    assert [each["id"] for each in listed] == ["tiny", "policy", "ebb", "flood"]
    assert (listed[2]["root"], listed[2]["parent"]) == (str(folders["a1"]), "tiny")
    assert gateway.get("/v1/models/ebb").json() == listed[2]
    assert gateway.get("/v1/models/policy:ebb").json() == listed[2]


@pytest.mark.parametrize("name", ["ebb", "tiny:ebb", "anything:ebb"])
def test_no_alias_pattern_stands_in_for_an_adapter_even_once_it_is_unloaded(gateway, name):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    bodies = {
        "/v1/chat/completions": chat,
        "/v1/chat/completions/render": chat,
        "/v1/messages/count_tokens": chat,
        "/v1/responses/input_tokens": {"input": "a"},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
        "/skyrl/v1/generate": generate(),
    }
    for path, body in bodies.items():
        assert gateway.call(path, body | {"model": name}).get("model", "ebb") == "ebb"
    gateway.call("/unload_lora_adapter", {"lora_name": "ebb"})
    for path, body in bodies.items():
        assert gateway.post(path, body | {"model": name}).status_code == 404
    assert gateway.get(f"/v1/models/{name}").status_code == 404
    assert gateway.call("/v1/chat/completions", chat | {"model": "anything"})["model"] == "tiny"


def test_sglangs_route_takes_one_adapter_and_names_both_versions(gateway, folders):
    body = {"input_ids": [PROMPT] * 2, "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
    for reply in gateway.call("/generate", body | {"lora_path": ["ebb", "ebb"]}):
        info = reply["meta_info"]
        assert (info["weight_version"], info["base_version"]) == (
            "a1",
            gateway.status()["weight_version"],
        )
        assert reply["output_ids"] == expected_tokens(PROMPT, info["weight_versions"], folders)
    for fields, status in [
        ({"lora_path": ["ebb", None]}, 400),
        ({"lora_path": "ebb", "model": "flood"}, 400),
        ({"lora_path": "tiny"}, 404),
    ]:
        refused = gateway.post("/generate", body | fields)
        assert (refused.status_code, refused.json()["error"]["param"]) == (status, "lora_path")


def test_a_prompts_scores_and_their_line_in_the_log_name_the_adapter(gateway):
    body = {"model": "flood", "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = gateway.call("/v1/completions", body)
    assert (reply["model"], reply["system_fingerprint"]) == ("flood", "a3")
    (line,) = wait_for(
        lambda: [each for each in gateway.output().splitlines() if reply["id"] in each]
    )
    logged = json.loads(line)
    assert (logged["adapter"], logged["versions"]) == ("flood", ["a3"])
    assert logged["base_versions"] == [gateway.status()["weight_version"]]


def test_a_stored_conversation_keeps_its_adapter_unless_a_model_is_named(gateway):
    body = {"input": "a", "max_output_tokens": 2}
    body["previous_response_id"] = gateway.call("/v1/responses", body | {"model": "ebb"})["id"]
    assert gateway.call("/v1/responses", body)["model"] == "ebb"
    assert gateway.call("/v1/responses", body | {"model": "tiny"})["model"] == "tiny"
    gateway.call("/unload_lora_adapter", {"lora_name": "ebb"})
    assert gateway.post("/v1/responses", body).json()["error"]["code"] == "model_not_found"


def test_a_swap_drops_only_its_own_adapters_cache_and_each_prompt_finds_its_worker(
    gateway, folders
):
    prompt = PROMPT[::-1]
    models = ["ebb", "flood", "tiny"]
    assert [cached_tokens(gateway, model, prompt) for model in models] == [0, 0, 0]
    assert [cached_tokens(gateway, model, prompt) for model in models] == [48, 48, 48]
    load(gateway, "ebb", folders, "a2")
    assert [cached_tokens(gateway, model, prompt) for model in models] == [0, 48, 48]


def test_a_span_ends_when_its_adapter_or_the_base_changes(started, gateway, folders):
    update(gateway, folders, "v1")
    calls = [stream(gateway, model) for model in ("ebb", "flood", "tiny", "ebb")]
    load(gateway, "ebb", folders, "a2")
    let_them_go_on(started)
    update(gateway, folders, "v2")
    ebb = [("a1", "v1"), ("a2", "v1"), ("a2", "v2")]
    flood = [("a3", "v1"), ("a3", "v2")]
    base = [("v1", None), ("v2", None)]
    assert labels_at_the_end(started, calls, folders) == [ebb, flood, base, ebb]


def test_a_demanded_version_is_the_adapters_and_holds_for_the_base_too(gateway, folders):
    def fails(call):
        return call.finish().events[-1]["error"]["code"] == "wrong_weight_version"

    refused = gateway.post(GENERATE, generate() | {"model": "ebb", "weight_version": "a2"})
    assert refused.status_code == 409
    assert "serves 'a1'" in refused.json()["error"]["message"]
    ebb = stream(gateway, "ebb", weight_version="a1")
    flood = stream(gateway, "flood", weight_version="a3")
    load(gateway, "ebb", folders, "a2")
    assert fails(ebb)
    assert gateway.status()["gateway_requests"] == 1
    gateway.call("/update_weights_from_disk", {"model_path": str(folders["v1"])})
    assert fails(flood)


@pytest.mark.slow
def test_an_adapter_follows_a_hand_off_and_a_lost_worker_until_nobody_holds_it(
    fleet, folders, tmp_path
):
    fleet.common["lease"] = 2
    fleet.add_worker(role="prefill", enable_lora=True)
    fleet.add_worker(enable_lora=True)
    fleet.add_worker(enable_lora=True)
    gateway = fleet.add_gateway()
    fleet.wait_ready(3)
    prefill, *decoders = fleet.workers
    load(gateway, "ebb", {"a1": shutil.copytree(folders["a1"], tmp_path / "deleted")}, "a1")
    shutil.rmtree(tmp_path / "deleted")

    call = stream(gateway, "ebb")
    (busy,) = (worker for worker in decoders if worker.stats()["running"])
    assert busy.metric("tidegate_handoffs_total", outcome="received") == 1
    busy.kill()
    wait_for(lambda: fleet.total("running"))
    assert labels_at_the_end(fleet, [call], folders) == [[("a1", "default")]]

    gateway.call("/resume")
    for worker in (prefill, *decoders):
        worker.kill()
    fleet.add_worker(enable_lora=True)
    fleet.wait_ready(1)
    refused = gateway.post(GENERATE, generate() | {"model": "ebb"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "adapter_lost")
