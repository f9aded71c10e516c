"""A control call honours or refuses every field."""

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.calls import stream

ADDRESS = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}


def refused_param(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"]


def test_every_control_route_refuses_an_unknown_field_and_changes_nothing(gateway):
    epoch = gateway.status()["epoch"]
    paths = gateway.get("/openapi.json").json()["paths"]
    routes = [
        (method, path)
        for path, operations in paths.items()
        for method, operation in operations.items()
        if operation["tags"] == ["control"]
    ]
    assert len(routes) > 50
    for method, path in routes:
        has_binary_body = path == "/push_lora_adapter"
        for where in ("params",) if has_binary_body else ("params", "json"):
            reply = gateway.http.request(method, path, **{where: {"surprise": 1}})
            is_unsupported = reply.json().get("error", {}).get("code") == "unsupported_route"
            assert is_unsupported or refused_param(reply) == "surprise", (path, where)
    assert gateway.status()["epoch"] == epoch


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/pause", {"pause_mode": "keep"}, "pause_mode"),
        ("/pause?mode=keep", {"mode": "abort"}, "mode"),
        ("/pause?mode=keep&mode=abort", None, "mode"),
        ("/pause_generation?mode=in_place", None, "mode"),
        ("/release_memory_occupation", {"tag": ["kv_cache"]}, "tag"),
        ("/sleep?tags=kv_cache", None, "tags"),
        ("/wake_up?tags=weights", {"tags": ["kv_cache"]}, "tags"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weights_from_disk", {"model_path": "/m", "manifest": {}}, "manifest"),
        ("/update_weights", {"update_info": {"path": "/m", "rev": "b"}}, "update_info.rev"),
        (
            "/update_weights",
            {"update_info": {"path": "/m", "checksums": [1]}},
            "update_info.checksums",
        ),
        ("/update_weights", {"weight_dir": "/m", "update_id": 1}, "update_id"),
        ("/init_weight_transfer_engine", {"init_info": ADDRESS | {"x": 1}}, "init_info.x"),
        ("/init_weight_transfer_engine", {"init_info": {"packed": True, "x": 1}}, "init_info.x"),
    ],
)
def test_a_field_that_would_be_dropped_is_named(gateway, path, body, param):
    assert refused_param(gateway.post(path, body)) == param
    assert gateway.reason() is None


def test_other_servers_harmless_fields_pass(gateway, checkpoints):
    from_disk = {
        "model_path": str(checkpoints["v1"]),
        "flush_cache": True,
        "torch_empty_cache": False,
        "recapture_cuda_graph": False,
        "token_step": 0,
        "manifest": None,
    }
    for method, path, body in [
        ("GET", "/server_info?config_format=json", None),
        ("GET", "/v1/loads?include=core", None),
        ("GET", "/flush_cache?timeout=5", None),
        ("POST", "/finish_session?session_id=s", None),
        ("POST", "/reset_prefix_cache?reset_running_requests=false&reset_external=true", None),
        ("POST", "/reset_encoder_cache", None),
        ("POST", "/pause_generation", {"mode": "retract", "control_id": "c"}),
        ("POST", "/continue_generation", {"torch_empty_cache": True}),
        ("POST", "/update_weights_from_disk", from_disk),
        ("POST", "/update_weight_version", {"new_version": "1", "abort_all_requests": False}),
        ("POST", "/start_weight_update", {"is_checkpoint_format": True}),
        ("POST", "/cancel_weight_update", {}),
        ("POST", "/sleep?level=1&reset_connector=true", None),
    ]:
        reply = gateway.http.request(method, path, json=body)
        assert reply.status_code == 200, reply.text


def test_server_info_says_that_the_model_is_not_quantised(gateway):
    assert gateway.get("/server_info").json()["vllm_config"]["model_config"]["quantization"] is None


def test_fields_about_running_requests_are_honoured(started, gateway):
    running = stream(gateway).read_tokens(20)
    prefilled = started.total("prefilled_tokens")
    gateway.call("/reset_prefix_cache", reset_running_requests=True)
    wait_for(lambda: started.total("prefilled_tokens") > prefilled)
    gateway.call("/update_weight_version", {"new_version": "2", "abort_all_requests": True})
    assert running.finish().terminal()["finish_reason"] == "abort"
