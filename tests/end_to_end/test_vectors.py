"""Embeddings and scores go the way of every request, and one reply never holds two versions."""

import base64
import itertools

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from loadtest.harness.waiting import wait_for
from tests.support.calls import Call
from tests.support.collector import attributes_of, collecting
from tests.support.gated_worker import Gates
from tests.support.pooling_models import write_classifier, write_embedder

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"
# At two inputs and 10 ms a step, these take a worker a second.
MANY = [f"text number {number}" for number in range(200)]
SLOW = {"step_ms": 10, "max_num_seqs": 2}
IGNORING = "ignoring an unknown field"
MATRYOSHKA = {"matryoshka_dimensions": [16, 32]}

new_label = (f"step-{number}" for number in itertools.count()).__next__


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [
        write_embedder(tmp_path_factory.mktemp("embedder"), seed, config=MATRYOSHKA)
        for seed in range(2)
    ]


@pytest.fixture(scope="module")
def traces():
    with collecting() as collected:
        yield collected


@pytest.fixture(scope="module")
def started(module_fleet, versions, traces):
    module_fleet.model = versions[0]
    tracing = {"otlp_traces_endpoint": traces.url, "environment": {"OTEL_BSP_SCHEDULE_DELAY": "20"}}
    return module_fleet.start(workers=2, gateway=tracing, served_model_name="m", **SLOW)


@pytest.fixture
def gateway(started):
    yield started.gateway
    started.gateway.call("/resume")
    started.wait_ready(workers=2)
    started.wait_clean()


def vectors_in(reply):
    assert [each["index"] for each in reply["data"]] == list(range(len(reply["data"])))
    return np.array([each["embedding"] for each in reply["data"]], np.float32)


def embed(gateway, texts, **fields):
    return vectors_in(gateway.call(EMBEDDINGS, {"input": texts, **fields}))


def commit(gateway, folder):
    label = new_label()
    gateway.call("/update_weights_from_disk", {"model_path": str(folder), "weight_version": label})
    return label


def begun(fleet, texts=MANY, **fields):
    """A call of which some inputs have been computed."""
    before = fleet.total("prefilled_tokens")
    call = Call(fleet.gateway, EMBEDDINGS, {"input": texts, **fields})
    wait_for(lambda: fleet.total("prefilled_tokens") > before)
    return call


def test_the_sdk_gets_the_same_vectors_in_a_list_as_alone_and_as_floats(gateway):
    texts = ["high tide", "low", "海"]
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="m", input=texts)
    alone = np.concatenate([embed(gateway, text) for text in texts])
    assert np.array_equal(vectors_in(reply.model_dump()), alone)
    assert len(np.unique(alone, axis=0)) == 3
    counts = [gateway.call("/tokenize", {"prompt": text})["count"] for text in texts]
    assert (reply.model, reply.usage.total_tokens) == ("m", sum(counts))
    raw = gateway.post(EMBEDDINGS, {"input": texts, "mood": "calm"})
    CreateEmbeddingResponse.model_validate_json(raw.content, strict=True)
    assert raw.headers["x-tidegate-ignored-fields"] == "mood"


def test_fewer_dimensions_are_the_first_ones_normalised_again(gateway):
    start = embed(gateway, "tide")[0, :16]
    body = {"input": "tide", "dimensions": 16, "encoding_format": "base64"}
    encoded = gateway.call(EMBEDDINGS, body)["data"][0]["embedding"]
    short = np.frombuffer(base64.b64decode(encoded), "<f4")
    np.testing.assert_allclose(short, start / np.linalg.norm(start), atol=1e-6)
    assert "16, 32, not 24" in gateway.post(EMBEDDINGS, body | {"dimensions": 24}).text


def test_an_embedding_model_scores_by_the_cosine(gateway):
    a, b, c = embed(gateway, ["a", "b", "c"])
    paired = gateway.call("/score", {"text_1": ["a", "b"], "text_2": ["c", "a"]})
    assert [each["score"] for each in paired["data"]] == pytest.approx([a @ c, b @ a], abs=1e-6)
    best = gateway.call("/rerank", {"query": "b", "documents": ["a", "b", "c"]})["results"][0]
    assert best == {"index": 1, "relevance_score": pytest.approx(1), "document": {"text": "b"}}


def test_the_model_says_what_it_does_and_starts_quietly(started, gateway):
    (listed,) = gateway.get("/v1/models").json()["data"]
    assert (listed["task"], listed["dimensions"], listed["max_model_len"]) == ("embed", 64, 64)
    assert gateway.status()["task"] == "embed"
    assert {EMBEDDINGS, "/v2/rerank", "/classify"} < set(
        gateway.get("/openapi.json").json()["paths"]
    )
    records = [record for each in [gateway, *started.workers] for record in each.records()]
    assert {each["event"] for each in records if each["level"] != "info"} <= {IGNORING}


def test_a_list_is_spread_and_is_counted_logged_and_traced_as_one_request(gateway, traces):
    counted = gateway.metric("tidegate_requests_total", route=EMBEDDINGS, status="200")
    reply = gateway.call(EMBEDDINGS, {"input": MANY[:20], "request_id": "spread"})

    def own_spans():
        return [s for s in traces.spans if attributes_of(s).get("gen_ai.response.id") == "spread"]

    (span,) = wait_for(own_spans)
    attributes = attributes_of(span)
    assert (span.name, len(attributes["tidegate.workers"])) == ("embeddings m", 2)
    assert attributes["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"]
    (line,) = wait_for(lambda: [e for e in gateway.events("request") if e["id"] == "spread"])
    assert line["versions"] == [reply["system_fingerprint"]]
    assert gateway.metric("tidegate_requests_total", route=EMBEDDINGS, status="200") == counted + 1


def test_nothing_more_is_computed_for_a_caller_who_has_left(fleet, versions):
    def steps_begun():
        return [gates.arrivals("step") for gates in both]

    fleet.model = versions[0]
    both = [Gates(fleet.folder / name) for name in ("first", "second")]
    for gates in both:
        gates.allow("step", 1)
        fleet.add_worker(**SLOW, **gates.settings)
    fleet.add_gateway()
    fleet.wait_ready(2)
    with Call(fleet.gateway, EMBEDDINGS, {"input": MANY}):
        wait_for(lambda: steps_begun() == [2, 2])
    wait_for(lambda: fleet.total("waiting") == 0)
    for gates in both:
        gates.open("step")
    fleet.wait_clean()
    assert steps_begun() == [2, 2]


@pytest.mark.parametrize(
    ("path", "status", "code"), [("/pause", 503, "paused"), ("/abort_requests", 410, "aborted")]
)
def test_a_request_that_is_cut_short_is_an_error(started, gateway, path, status, code):
    call = begun(started, MANY * 20)
    gateway.call(path)
    assert (call.response.status, call.json()["error"]["code"]) == (status, code)


def test_a_request_that_an_update_crosses_is_all_of_the_new_weights(started, gateway, versions):
    commit(gateway, versions[0])
    old = embed(gateway, MANY[:2])
    call = begun(started, MANY * 3)
    gateway.call("/pause", mode="keep")
    assert started.total("waiting")
    label = commit(gateway, versions[1])
    gateway.call("/resume")
    reply = call.json()
    assert reply["system_fingerprint"] == label
    assert np.array_equal(vectors_in(reply), np.tile(embed(gateway, MANY), (3, 1)))
    assert not np.array_equal(vectors_in(reply)[:2], old)
    (line,) = [each for each in gateway.events("request") if each["id"] == reply["id"]]
    assert 0 < line["recomputed"] < line["inputs"]


def test_a_demanded_version_is_never_computed_again_by_another(started, gateway, versions):
    call = begun(started, MANY * 20, weight_version=commit(gateway, versions[0]))
    commit(gateway, versions[1])
    assert (call.response.status, call.json()["error"]["code"]) == (409, "wrong_weight_version")


def race_with_trainer(fleet, gates, versions, pauses=False):
    """Each version gets a step or two. Returns the call for 12 inputs, and the weights by label."""
    gateway = fleet.gateway
    gates.shut("step")
    call = Call(gateway, EMBEDDINGS, {"input": MANY[:12]})
    passed = 0

    def is_at_gate():
        return gates.arrivals("step") > passed

    def step_until(is_done):
        nonlocal passed
        while wait_for(lambda: is_at_gate() or is_done()) and not is_done():
            passed += 1
            gates.allow("step", passed)
            wait_for(lambda: is_at_gate() or is_done())
            gateway.status()  # by then the gateway has heard what followed that step

    folders = {}
    for count, folder in zip(range(50), itertools.cycle(versions)):
        wait_for(lambda: is_at_gate() or call.has_head())
        if call.has_head():
            gates.open("step")
            return call, folders
        if pauses:
            with Call(gateway, "/pause?mode=keep") as pausing:
                wait_for(lambda: gateway.status()["pause"])
                step_until(pausing.has_head)
        label = new_label()
        folders[label] = folder
        update = {"model_path": str(folder), "weight_version": label}
        updating = Call(gateway, "/update_weights_from_disk", update)
        wait_for(lambda label=label: gateway.status()["weight_version"] == label)
        step_until(lambda count=count: gates.arrivals("commit") > count)
        wait_for(lambda: not gateway.status()["update"])
        step_until(updating.has_head)
        assert updating.json()["success"]
        if pauses:
            gateway.call("/resume")
    pytest.fail("the request is still being computed")


@pytest.mark.parametrize("pauses", [False, True])
def test_a_trainer_that_never_stops_cannot_starve_a_request(fleet, gates, versions, pauses):
    fleet.model = versions[1]
    fleet.start(max_num_seqs=1, **gates.settings)
    call, folders = race_with_trainer(fleet, gates, versions, pauses)
    reply = call.json()
    assert len(folders) > 2
    commit(fleet.gateway, folders[reply["system_fingerprint"]])
    assert np.array_equal(vectors_in(reply), embed(fleet.gateway, MANY[:12]))


def test_nor_can_a_request_starve_the_trainer(fleet, gates, versions):
    fleet.model = versions[1]
    fleet.start(max_num_seqs=1, **gates.settings | {"module": "tests.support.impatient_worker"})
    call, _ = race_with_trainer(fleet, gates, versions)
    assert (call.response.status, call.json()["error"]["code"]) == (409, "weights_changing")


def test_a_request_outlives_one_of_its_workers(fleet, gates, versions):
    fleet.model = versions[0]
    gates.allow("step", 1)
    doomed = fleet.add_worker(**SLOW, **gates.settings)
    fleet.add_worker(**SLOW)
    fleet.add_gateway()
    fleet.wait_ready(2)
    call = Call(fleet.gateway, EMBEDDINGS, {"input": MANY})
    wait_for(lambda: gates.arrivals("step") == 2)
    doomed.kill()
    assert np.array_equal(vectors_in(call.json()), embed(fleet.gateway, MANY))
    assert fleet.gateway.metric("tidegate_failovers_total", cause="lost") == 1


def test_scores_are_raw_or_activated_and_ranked(fleets, tmp_path):
    fleets.add("reward", write_classifier(tmp_path / "one"))
    fleets.add("mood", write_classifier(tmp_path / "three", labels=("calm", "rough", "wild")))
    call = fleets.start().gateway.call

    body = {"model": "mood", "input": MANY[:9]}
    raw = np.array(
        [e["probs"] for e in call("/classify", body | {"use_activation": False})["data"]]
    )
    data = call("/classify", body)["data"]
    wanted = np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True)
    np.testing.assert_allclose([each["probs"] for each in data], wanted)
    assert [each["label"] for each in data] == [("calm", "rough", "wild")[i] for i in raw.argmax(1)]

    body = {"model": "reward", "queries": "tide", "documents": MANY[:9], "use_activation": False}
    raw = np.array([each["score"] for each in call("/v1/score", body)["data"]])
    body = {"model": "reward", "query": "tide", "documents": MANY[:9], "top_n": 3}
    results = call("/v2/rerank", body | {"return_documents": False})["results"]
    assert results == [
        {"index": index, "relevance_score": pytest.approx(1 / (1 + np.exp(-raw[index])))}
        for index in np.argsort(-raw)[:3]
    ]
