"""A caller that is limited to some models neither uses nor sees any other."""

import pytest

from tests.end_to_end.routes.calls import CHAT, MESSAGES, ask, bearer, listed, put, who
from tests.support.calls import GENERATE, generate
from tests.support.dialects import DIALECTS

pytestmark = pytest.mark.slow


def test_a_limited_caller_sees_only_its_models_and_their_routes(shared):
    gateway = shared.gateway
    put(gateway, old=1, tuned=1, new=100)
    put(gateway, "secret", new=1)
    assert listed(gateway, "sk-old") == ["old", "stable", "chat"]
    assert listed(gateway, "sk-tuned") == ["tuned", "chat"]
    for key, parent in (("sk-tuned", None), ("sk-admin", "old")):
        assert gateway.get("/v1/models/tuned", headers=bearer(key)).json()["parent"] == parent
    assert listed(gateway, "sk-nothing") == listed(shared["new"].gateway, "sk-old") == []
    assert {who(gateway, key="sk-old") for _ in range(5)} == {"old"}
    assert {who(gateway, key="sk-tuned") for _ in range(5)} == {"tuned"}
    assert "'secret' does not exist" in ask(gateway, "secret", "sk-old").text
    assert "must list the sides" in ask(gateway, "chat", "sk-nothing").text
    assert [who(gateway, name, key="sk-old") for name in ("old", "gpt-4")] == ["old", "old"]
    assert who(gateway, "old:tuned", key="sk-tuned") == "tuned"
    assert who(shared["old"].gateway, None, key="sk-tuned", lora_path="tuned") == "tuned"
    assert shared["old"].gateway.get("/tokenizer_info", headers=bearer("sk-tuned")).is_success
    # A canary that it may not use leaves it the name that it has always sent.
    put(gateway, "stable", new=1)
    assert who(gateway, "stable", key="sk-old") == "old"


@pytest.mark.parametrize(
    ("key", "prefix", "fields"),
    [
        ("sk-old", "", {"model": "new"}),
        ("sk-old", "", {"model": "unknown"}),
        ("sk-old", "", {"model": "private"}),
        ("sk-old", "", {"model": "stable:private"}),
        ("sk-old", "/fleets/old", {"model": "unknown"}),
        ("sk-old", "/fleets/new", {}),
        ("sk-tuned", "", {"model": "old"}),
        ("sk-tuned", "", {"model": "gpt-4"}),
        ("sk-tuned", "/fleets/old", {}),
        ("sk-tuned", "/fleets/old", {"model": "claude-x"}),
        ("sk-nothing", "", {"model": "old"}),
    ],
)
def test_no_path_gives_a_limited_caller_another_model_or_its_name(started, key, prefix, fields):
    chat = {"messages": MESSAGES, "max_tokens": 1}
    calls = [
        *((dialect.path, dialect.body(max_tokens=1)) for dialect in DIALECTS),
        *((path, chat) for path in (f"{CHAT}/render", "/v1/messages/count_tokens")),
        *((path, generate()) for path in (GENERATE, "/skyrl/v1/generate")),
        ("/generate", {"text": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/responses/input_tokens", {"input": "a"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ]
    gateway = started.gateway
    replies = [
        gateway.post(prefix + path, body | fields, headers=bearer(key)) for path, body in calls
    ]
    if "model" in fields:
        replies.append(gateway.get(f"{prefix}/v1/models/{fields['model']}", headers=bearer(key)))
    for reply in replies:
        assert reply.status_code == (404 if fields else 400), reply.text
        message = reply.json()["error"]["message"].replace(repr(fields.get("model")), "")
        assert not any(name in message for name in ("new", "other", "private"))


def test_lora_path_and_the_tokenizer_are_limited_too(started):
    gateway = started["old"].gateway
    for key, model in (("sk-old", "old"), ("sk-tuned", "old"), ("sk-tuned", "tuned")):
        hidden, unknown = (ask(gateway, model, key, lora_path=name) for name in ("private", "x"))
        assert hidden.status_code == 404
        assert hidden.text.replace("'private'", "'x'") == unknown.text
    mixed = ask(gateway, "old", "sk-tuned", lora_path=["tuned", None])
    assert mixed.status_code == 400
    info = started["new"].gateway.get("/tokenizer_info", headers=bearer("sk-old"))
    assert info.status_code == 404
    assert "other" not in started.gateway.get("/tokenizer_info", headers=bearer("sk-old")).text
