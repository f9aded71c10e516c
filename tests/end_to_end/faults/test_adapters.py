"""Adapters outlast workers, folders and Redis. One that doesn't is missed, and says so."""

import shutil

import pytest

from loadtest.harness.waiting import wait_for
from tests.support.adapter_loads import LOAD, UNLOAD, Trainer, adapters_of, ask
from tests.support.calls import Call, complete
from tests.support.hub import serving_hub


@pytest.fixture
def trainer(fleet, tmp_path, tiny):
    fleet.common["lease"] = 1.5
    return Trainer(tmp_path, tiny)


def add_ready_worker(fleet, **settings):
    worker = fleet.add_worker(enable_lora=True, **settings)
    wait_for(lambda: worker.get("/ready").is_success, describe=fleet.logs)
    return worker


def test_a_late_worker_is_ready_only_once_it_has_a_peers_adapters(fleet, gates, trainer):
    fleet.common["worker_key"] = "secret"
    gateway = fleet.start(enable_lora=True).gateway
    trainer.load(gateway, "a", "a1")
    trainer.save("a", "a2")

    gates.shut("load_adapter")
    late = fleet.add_worker(enable_lora=True, **gates.settings)
    wait_for(lambda: gates.arrivals("load_adapter"))
    wait_for(lambda: [each["state"] for each in gateway.status()["workers"]] == ["serving"] * 2)
    assert late.get("/ready").status_code == 503
    gates.open("load_adapter")
    wait_for(lambda: late.get("/ready").is_success)

    fleet.workers[0].kill()
    trainer.assert_serves(gateway, "a", "a1")


def test_a_load_outlasts_a_death_a_newcomer_and_the_loss_of_redis(fleet, gates, trainer):
    doomed = fleet.add_worker(enable_lora=True, **gates.settings)
    add_ready_worker(fleet)
    gateway = fleet.add_gateway()
    fleet.wait_ready(2)
    trainer.load(gateway, "a", "a1")
    trainer.load(gateway, "gone", "g1")
    gateway.call(UNLOAD, {"lora_name": "gone"})

    gates.shut("load_adapter")
    load = Call(gateway, LOAD, trainer.save("b", "b1"))
    wait_for(lambda: gates.arrivals("load_adapter") == 3)
    add_ready_worker(fleet)
    fleet.redis.client.flushall()
    doomed.kill()

    assert load.json()["success"]
    fleet.wait_ready(2)
    newcomer = fleet.add_gateway()
    fleet.wait_ready(2)
    assert {name: each["workers"] for name, each in adapters_of(newcomer).items()} == {
        "a": 2,
        "b": 2,
    }
    trainer.assert_serves(newcomer, "a", "a1")
    trainer.assert_serves(newcomer, "b", "b1")
    history = newcomer.get("/weight_history").json()["updates"]
    assert [each["adapter"] for each in history] == ["b", "gone", "gone", "a"]


def test_without_a_peer_only_an_unchanged_folder_brings_an_adapter_back(fleet, gates, trainer):
    gateway = fleet.start(enable_lora=True).gateway
    for name in ("intact", "rewritten", "deleted"):
        trainer.load(gateway, name, name)
    trainer.save("rewritten", "other")
    shutil.rmtree(trainer.folder_of("deleted"))
    fleet.workers[0].kill()
    wait_for(lambda: not gateway.status()["workers"])
    gates.shut("load_adapter")
    fleet.add_worker(enable_lora=True, **gates.settings)
    wait_for(lambda: gateway.metric("tidegate_workers", state="serving"))
    assert gateway.reason() == "starting" and not fleet.ready_key()
    gates.open("load_adapter")
    fleet.wait_ready(1)

    trainer.assert_serves(gateway, "intact", "intact")
    assert complete(gateway)["finish_reason"] == "length"
    assert gateway.metric("tidegate_adapters", state="lost") == 2
    for name, cause in {"rewritten": "holds another adapter", "deleted": "not a folder"}.items():
        described = adapters_of(gateway)[name]
        assert described["workers"] == 0 and cause in described["error"]
        refusal = ask(gateway, name)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "adapter_lost")
        assert described["source"] not in refusal.text

    # A restarted trainer needs no `load_inplace`, and a folder that comes back is found.
    assert gateway.post("/v1/load_lora_adapter", trainer.save("rewritten", "other")).is_success
    trainer.assert_serves(gateway, "rewritten", "other")
    trainer.save("deleted", "deleted")
    wait_for(lambda: adapters_of(gateway)["deleted"]["workers"])
    trainer.assert_serves(gateway, "deleted", "deleted")


def test_a_worker_that_cant_hold_a_peers_adapter_is_not_ready_to_replace_it(fleet, trainer):
    gateway = fleet.start(enable_lora=True).gateway
    trainer.load(gateway, "a", "a1")
    narrow = fleet.add_worker(enable_lora=True, max_lora_rank=1)
    (warning,) = wait_for(lambda: narrow.events("can't get an adapter"))
    assert "--max-lora-rank" in warning["cause"]
    assert narrow.get("/ready").status_code == 503
    for _ in range(4):
        trainer.assert_serves(gateway, "a", "a1")


def test_a_worker_that_hangs_times_a_load_out(fleet, gates, trainer):
    gateway = fleet.start(
        enable_lora=True, gateway={"update_timeout": 0.3}, **gates.settings
    ).gateway
    gates.shut("load_adapter")
    response = gateway.post(LOAD, trainer.save("a", "a1"))
    assert (response.status_code, response.json()["error"]["code"]) == (409, "timed_out")
    assert gateway.reason() is None and not adapters_of(gateway)


def test_an_adapter_from_the_hub_comes_back_at_its_own_commit(fleet, trainer, tmp_path):
    commits = {}
    for digit in "12":
        commits[digit * 40] = trainer.folder_of(trainer.save(digit, digit)["lora_name"])
    branch = ["1" * 40]
    with serving_hub(commits, iter(lambda: branch[0], None)) as url:

        def add_worker():
            cache = str(tmp_path / f"cache-{len(fleet.workers)}")
            return add_ready_worker(fleet, environment={"HF_ENDPOINT": url, "HF_HUB_CACHE": cache})

        first = add_worker()
        gateway = fleet.add_gateway()
        fleet.wait_ready(1)
        gateway.call(LOAD, {"lora_name": "a", "lora_path": "org/adapter"})
        assert adapters_of(gateway)["a"]["revision"] == "1" * 40
        branch[0] = "2" * 40
        first.kill()
        add_worker()
    trainer.assert_serves(gateway, "a", "1")


# --lora-modules


def test_a_bad_module_stops_its_workers_start(fleet, tiny):
    worker = fleet.add_worker(enable_lora=True, lora_modules=f"sql={tiny}")
    assert worker.popen.wait(30) == 2
    assert "--lora-modules sql: there is no adapter" in worker.output()


def test_a_restart_follows_lora_modules_unless_a_call_has_said_otherwise(fleet, trainer):
    def flag(**labels):
        return [
            f"{name}={trainer.save(name, label)['lora_path']}" for name, label in labels.items()
        ]

    first = flag(same="s1", changed="c1", removed="r1", swapped="w1", unloaded="u1")
    gateway = fleet.start(enable_lora=True, lora_modules=first).gateway
    assert [each["workers"] for each in adapters_of(gateway).values()] == [1] * 5
    trainer.assert_serves(gateway, "removed", "r1")
    gateway.call(LOAD, trainer.save("elsewhere", "w2") | {"lora_name": "swapped"})
    gateway.call(UNLOAD, {"lora_name": "unloaded"})

    fleet.workers[0].kill()
    wait_for(lambda: not gateway.status()["workers"])
    second = flag(same="s1", changed="c2", swapped="w1", unloaded="u1")
    worker = add_ready_worker(fleet, lora_modules=second)
    fleet.wait_ready(1)
    for name, label in {"same": "s1", "changed": "c2", "swapped": "w2"}.items():
        trainer.assert_serves(gateway, name, label)
    assert [ask(gateway, name).status_code for name in ("removed", "unloaded")] == [404, 404]
    warnings = worker.events(
        "not taken from --lora-modules, since a call has replaced or unloaded it"
    )
    assert [(each["adapter"], each.get("serving")) for each in warnings] == [
        ("swapped", "w2"),
        ("unloaded", None),
    ]


def test_a_rolling_update_can_bring_the_first_adapters(fleet, trainer):
    gateway = fleet.start().gateway
    body = trainer.save("a", "a1")
    add_ready_worker(fleet, lora_modules=f"a={body['lora_path']}")
    for _ in range(4):
        trainer.assert_serves(gateway, "a", "a1")

    refusal = gateway.post(LOAD, trainer.save("b", "b1"))
    assert refusal.status_code == 400 and "--enable-lora" in refusal.text
    assert gateway.get("/server_info").json()["vllm_config"]["lora_config"] is None
    fleet.workers[0].popen.terminate()
    wait_for(lambda: len(gateway.status()["workers"]) == 1)
    trainer.load(gateway, "b", "b1")
