"""An adapter is whole on every worker or on none, and its load disturbs nothing else."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loadtest.harness.adapters import adapter_tensors, write_adapter
from loadtest.harness.waiting import wait_for
from tests.support.adapter_loads import LOAD, UNLOAD, Trainer, adapters_of, ask, stream_of
from tests.support.calls import GENERATE, Call, generate
from tests.support.gated_worker import Gates


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return Gates(tmp_path_factory.mktemp("gates") / "gates")


@pytest.fixture(scope="module")
def started(module_fleet, gates):
    """Its first worker can be held at the gates."""
    module_fleet.add_worker(enable_lora=True, max_lora_rank=16, **gates.settings)
    module_fleet.add_worker(enable_lora=True)
    names = json.dumps(["tiny", "alias"])
    module_fleet.add_gateway(served_model_name=names)
    module_fleet.add_gateway(served_model_name=names, admin_key="root", api_key="user")
    module_fleet.wait_ready(2)
    return module_fleet


@pytest.fixture
def gateway(started, gates, resumed_afterwards):
    yield started.gateway
    gates.open("load_adapter")
    for name in adapters_of(started.gateway):
        started.gateway.call(UNLOAD, {"lora_name": name})
    started.wait_clean()


@pytest.fixture
def trainer(tmp_path, tiny, checkpoints):
    return Trainer(tmp_path, tiny, checkpoints)


def held_load(gateway, gates, body):
    """A call whose load only the second worker has prepared."""
    gates.shut("load_adapter")
    arrivals = gates.arrivals("load_adapter")
    call = Call(gateway, LOAD, body)
    wait_for(lambda: gates.arrivals("load_adapter") > arrivals)
    wait_for(lambda: all(each["workers_prepared"] for each in gateway.status()["adapter_loads"]))
    return call


def ended_spans(gateway, call):
    gateway.call("/abort_requests")
    call.finish()
    return call.tokens(), call.terminal()["weight_versions"]


def test_a_name_is_usable_on_every_gateway_once_its_load_has_returned(started, gateway, trainer):
    for label in ("a1", "a2", "a3"):
        trainer.load(gateway, "a", label)
        for each in reversed(started.gateways):
            trainer.assert_serves(each, "a", label)
        assert adapters_of(gateway)["a"]["workers"] == 2
    gateway.call(UNLOAD, {"lora_name": "a"})
    assert [ask(each, "a").status_code for each in reversed(started.gateways)] == [404, 404]
    assert {"a": "a3"} in [record.get("loaded") for record in gateway.events("intent")]


def test_only_an_admin_may_load_an_adapter_or_see_its_folder(started, gateway, trainer):
    guarded = started.gateways[1].http
    as_user = {"authorization": "Bearer user"}
    body = trainer.save("a", "a1")
    assert guarded.post(LOAD, json=body, headers=as_user).status_code == 401
    assert guarded.post(LOAD, json=body).status_code == 200
    for path in ("/v1/models", "/v1/models/a"):
        assert body["lora_path"] in guarded.get(path).text
        assert body["lora_path"] not in guarded.get(path, headers=as_user).raise_for_status().text


def test_only_a_swap_withdraws_readiness(started, gateway, trainer):
    redis = started.redis.client
    redis.config_set("notify-keyspace-events", "Kg")

    def deletions_of_the_ready_key(change):
        wait_for(started.ready_key)
        with redis.pubsub(ignore_subscribe_messages=True) as events:
            events.subscribe("__keyspace@0__:tidegate:default:ready", "end")
            events.get_message(timeout=5)
            change()
            redis.publish("end", "")
            messages = (message["data"] for message in events.listen())
            return list(iter(messages.__next__, b"")).count(b"del")

    assert deletions_of_the_ready_key(lambda: trainer.load(gateway, "a", "a1")) == 0
    assert deletions_of_the_ready_key(lambda: trainer.load(gateway, "a", "a2")) == 1
    assert gateway.reason() is None
    assert deletions_of_the_ready_key(lambda: gateway.call(UNLOAD, {"lora_name": "a"})) == 0


def test_the_old_adapter_serves_until_every_worker_has_the_new(started, gateway, gates, trainer):
    trainer.load(gateway, "a", "a1")
    running = stream_of(gateway, "a")
    swap = held_load(gateway, gates, trainer.save("a", "a2"))
    new = held_load(gateway, gates, trainer.save("b", "b1"))
    assert started.ready_key() and gateway.reason() is None
    trainer.assert_serves(gateway, "a", "a1")
    assert ask(gateway, "b").status_code == 404

    gates.open("load_adapter")
    assert [swap.json()["weight_version"], new.json()["weight_version"]] == ["a2", "b1"]
    generated = started.total("generated_tokens")
    wait_for(lambda: started.total("generated_tokens") > generated + 2)
    assert trainer.check(*ended_spans(gateway, running)) == ["a1", "a2"]


def test_a_refused_adapter_leaves_the_old_one_serving(gateway, trainer, tiny, tmp_path):
    trainer.load(gateway, "a", "a1")
    tensors = adapter_tensors(tiny)
    next(iter(tensors.values()))[0, 0] = np.nan
    for folder, status, words in [
        (write_adapter(tmp_path / "nan", tiny, tensors=tensors), 400, "NaN"),
        # Only the first worker refuses this one.
        (write_adapter(tmp_path / "wide", tiny, rank=32), 400, "--max-lora-rank"),
        (tiny, 404, "adapter_config.json"),
        (tmp_path / "absent", 404, "absent"),
    ]:
        response = gateway.post(LOAD, {"lora_name": "a", "lora_path": str(folder)})
        assert (response.status_code, response.json()["success"]) == (status, False)
        assert words in response.json()["error_message"]
        assert adapters_of(gateway)["a"]["workers"] == 2
        trainer.assert_serves(gateway, "a", "a1")


@pytest.mark.parametrize("name", ["", "tiny", "alias", " a", "a\nb", "a" * 257])
def test_a_bad_name_is_refused(gateway, trainer, name):
    response = gateway.post(LOAD, trainer.save("a", "a1") | {"lora_name": name})
    assert response.status_code == 400
    assert "name" in response.json()["error_message"]


def test_each_servers_routes_reply_as_its_own_do(gateway, trainer):
    body = trainer.save("org/é 1", "a1")
    name = {"lora_name": body["lora_name"]}

    loaded = gateway.post("/v1/load_lora_adapter", body)
    assert loaded.status_code == 200 and loaded.headers["content-type"].startswith("text/plain")
    again = gateway.post("/v1/load_lora_adapter", body)
    assert (again.status_code, again.json()["error"]["code"]) == (400, "adapter_exists")
    assert gateway.post("/v1/load_lora_adapter", body | {"load_inplace": True}).status_code == 200

    of_skyrl = gateway.call("/skyrl/v1/load_lora_adapter", body)
    assert of_skyrl.items() >= (name | {"status": "ok"}).items() and of_skyrl["lora_int_id"] > 0
    of_sglang = gateway.call(LOAD, body | {"pinned": False})
    assert of_sglang["success"] and of_sglang["status"] == "ok"
    assert of_sglang["loaded_adapters"] == {body["lora_name"]: body["lora_path"]}
    trainer.assert_serves(gateway, body["lora_name"], "a1")

    assert gateway.post("/v1/unload_lora_adapter", name).status_code == 200
    assert gateway.post("/v1/unload_lora_adapter", name).status_code == 404
    assert gateway.post(UNLOAD, name).status_code == 400
    history = gateway.get("/weight_history").json()["updates"][:2]
    listed = [(each["adapter"], each["weight_version"], each["result"]) for each in history]
    assert listed == [(body["lora_name"], "a1", result) for result in ("unloaded", "loaded")]


def test_trl_is_told_that_it_may_send_adapters(gateway):
    info = gateway.get("/server_info").json()
    config = info["vllm_config"]
    assert config["lora_config"].items() >= {"max_lora_rank": 16, "max_loras": 8}.items()
    assert config["parallel_config"]["data_parallel_size"] == 1 and info["enable_lora"]


def test_a_running_request_finishes_on_an_adapter_that_is_unloaded(gateway, trainer):
    trainer.load(gateway, "a", "a1")
    running = stream_of(gateway, "a", max_tokens=200)
    gateway.call("/pause", mode="keep")
    gateway.call(UNLOAD, {"lora_name": "a"})
    gateway.call("/resume")
    terminal = running.finish().terminal()
    assert terminal["finish_reason"] == "length"
    assert trainer.check(running.tokens(), terminal["weight_versions"]) == ["a1"]


def test_trainers_load_side_by_side(started, gateway, trainer):
    names = ["a", "b", "c", "d"]
    for name in names:
        for step in range(4):
            trainer.save(name, f"{name}{step}")

    def train(name, gateway):
        for step in range(4):
            trainer.load(gateway, name, f"{name}{step}")
            trainer.assert_serves(gateway, name, f"{name}{step}")

    trainer.load(gateway, "fixed", "fixed")
    evaluating = stream_of(gateway, "fixed")
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(train, names, started.gateways * 2))
    assert trainer.check(*ended_spans(gateway, evaluating)) == ["fixed"]


@pytest.mark.alone
def test_a_burst_of_loads_costs_no_readiness_and_each_gets_its_own_result(gateway, trainer, tiny):
    good = trainer.save("a", "a1")
    bad = good | {"lora_path": str(tiny)}
    bodies = [good if number % 10 == 0 else bad for number in range(120)]
    calls = [Call(gateway, LOAD, body | {"lora_name": f"n{at}"}) for at, body in enumerate(bodies)]
    assert gateway.reason() is None
    codes = [call.json().get("error", {}).get("code") for call in calls]
    assert codes == [None if body is good else "not_found" for body in bodies]
    assert not gateway.events("Redis is unreachable")


def test_a_repeated_load_succeeds_twice_and_another_takes_its_place(
    started, gateway, gates, trainer
):
    displaced = held_load(gateway, gates, trainer.save("a", "a1"))
    body = trainer.save("a", "a2")
    repeats = [held_load(each, gates, body) for each in started.gateways]
    assert displaced.response.status == 409
    assert displaced.json()["error"]["code"] == "superseded"
    gates.open("load_adapter")
    assert [call.json()["weight_version"] for call in repeats] == ["a2", "a2"]
    trainer.assert_serves(gateway, "a", "a2")


@pytest.mark.parametrize("is_a_swap", [False, True])
def test_no_earlier_load_brings_an_unloaded_name_back(gateway, gates, trainer, is_a_swap):
    if is_a_swap:
        trainer.load(gateway, "a", "a1")
    earlier = held_load(gateway, gates, trainer.save("a", "a2"))
    gateway.call(UNLOAD, {"lora_name": "a"})
    gates.open("load_adapter")
    assert earlier.json().get("error", {}).get("code") == "superseded"
    assert ask(gateway, "a").status_code == 404


def test_a_request_can_demand_the_default_label_of_the_longest_name(gateway, trainer):
    name = "a" * 256
    body = trainer.save("a", "a1") | {"lora_name": name, "weight_version": None}
    demand = {"model": name, "weight_version": gateway.call(LOAD, body)["weight_version"]}
    assert gateway.post(GENERATE, generate() | demand).status_code == 200


def test_a_load_completes_without_its_caller(gateway, gates, trainer):
    held_load(gateway, gates, trainer.save("a", "a1")).hang_up()
    gates.open("load_adapter")
    wait_for(lambda: adapters_of(gateway))
    trainer.assert_serves(gateway, "a", "a1")


@pytest.mark.parametrize(
    ("stop", "query", "go_on"),
    [
        ("/pause", {"mode": "keep"}, "/resume"),
        ("/sleep", {"level": 1}, "/wake_up"),
        ("/sleep", {"level": 2}, "/wake_up"),
    ],
)
def test_adapters_outlast_a_pause_or_a_sleep_and_load_during_it(
    gateway, trainer, stop, query, go_on
):
    trainer.load(gateway, "kept", "k1")
    shutil.rmtree(trainer.folder_of("kept"))
    trainer.load(gateway, "a", "a1")
    gateway.call(stop, **query)
    trainer.load(gateway, "a", "a2")
    trainer.load(gateway, "b", "b1")
    assert gateway.reason() in ("paused", "sleeping")
    gateway.call(go_on)
    for name, label in {"kept": "k1", "a": "a2", "b": "b1"}.items():
        trainer.assert_serves(gateway, name, label)


def test_an_update_of_the_base_keeps_adapters_and_their_loads(gateway, gates, trainer, checkpoints):
    gateway.call("/start_weight_update")
    trainer.load(gateway, "a", "a1")
    load = held_load(gateway, gates, trainer.save("b", "b1"))
    gateway.call("/update_weights", {"update_info": {"path": str(checkpoints["v1"])}})
    assert "adapters" in gateway.call("/finish_weight_update", {"weight_version": "v1"})["kept"]
    gates.open("load_adapter")
    assert load.json()["success"]
    trainer.assert_serves(gateway, "a", "a1", base="v1")
    trainer.assert_serves(gateway, "b", "b1", base="v1")

    assert "adapters" in gateway.call("/roll_back_weights")["kept"]
    trainer.assert_serves(gateway, "a", "a1")
