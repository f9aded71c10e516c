"""Weight updates as a transaction, on the simulated engine, whose every token shows its weights."""

import json
import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine_worker.checkpoints.config import FINAL_NORM
from loadtest.harness.checkpoints import edited_checkpoint
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream

PROMPT = (5, 6, 7)
UP = "model.layers.1.mlp.up_proj.weight"
FROM_DISK = "/update_weights_from_disk"


def from_disk(path, version=None):
    return {"model_path": str(path), "weight_version": version}


def part(path):
    return {"update_info": {"path": str(path)}}


def assert_serves(fleet, version, checkpoints, gateway=None):
    """Every live worker has the label, and samples with the weights that it stands for."""
    gateway = gateway or fleet.gateway
    assert fleet.ready_key() and gateway.reason() is None
    workers = gateway.status()["workers"]
    assert {(worker["state"], worker["weight_version"]) for worker in workers} == {
        ("serving", version)
    }
    for _ in workers:  # idle workers take turns
        choice = complete(gateway)
        assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 8}]
        assert choice["token_ids"] == expected_tokens(
            PROMPT, choice["weight_versions"], checkpoints
        )


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(workers=2, gateways=2, max_num_seqs=1)


@pytest.fixture
def shared(started, checkpoints):
    assert started.gateway.call(FROM_DISK, from_disk(checkpoints["v1"], "v1")) == {
        "success": True,
        "message": "the update is committed",
        "weight_version": "v1",
        "kept": ["chat_template", "end_tokens", "sampling_defaults"],
    }
    yield started
    started.wait_clean()


def test_stream_crosses_an_unpaused_update_with_exact_labels(shared, checkpoints):
    body = {
        "prompt": PROMPT,
        "max_tokens": 30_000,
        "temperature": 0,
        "stream": True,
        "return_token_ids": True,
    }
    call = Call(
        shared.gateway, "/v1/completions", body | {"return_weight_versions": True}
    ).read_tokens(5)
    shared.gateways[1].call(FROM_DISK, from_disk(checkpoints["v2"], "v2"))
    while call.read_event()["system_fingerprint"] != "v2":
        pass
    shared.gateway.call("/abort_requests")
    spans = call.finish().terminal()["weight_versions"]
    assert [span["version"] for span in spans] == ["v1", "v2"]
    assert call.tokens() == expected_tokens(PROMPT, spans, checkpoints)
    by_chunk = [
        event["system_fingerprint"]
        for event in call.events
        for _ in event["choices"][0]["token_ids"]
    ]
    assert by_chunk == [
        span["version"] for span in spans for _ in range(span["start"], span["end"])
    ]
    assert_serves(shared, "v2", checkpoints)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_pause_update_resume_with_running_and_queued_requests(shared, checkpoints, mode):
    gateway = shared.gateway
    gateway.call("/pause", mode="keep")
    calls = [stream(gateway, max_tokens=100) for _ in range(12)]
    wait_for(lambda: shared.total("waiting") == 12)
    gateway.call("/resume")
    gateway.call("/pause", mode=mode)
    gateway.call(FROM_DISK, from_disk(checkpoints["v2"], "v2"))
    assert gateway.reason() == "paused" and not shared.ready_key()
    gateway.call("/resume")
    for call in calls:
        assert call.finish().tokens() == expected_tokens(
            PROMPT, call.terminal()["weight_versions"], checkpoints
        )
    reasons = {call.terminal()["finish_reason"] for call in calls}
    versions = {span["version"] for call in calls for span in call.terminal()["weight_versions"]}
    assert ("abort" in reasons, "v2" in versions) == (mode == "abort", mode == "keep")


def test_two_updates_and_a_resume_at_once(shared, checkpoints):
    shared.gateway.call("/pause", mode="keep")
    with shared.workers[0].frozen(), ThreadPoolExecutor() as pool:  # keeps the winner's update open
        updates = [Call(g, FROM_DISK, from_disk(checkpoints["v2"], "v2")) for g in shared.gateways]
        resume = Call(shared.gateway, "/resume")
        statuses = [pool.submit(lambda call=call: call.response.status) for call in updates]
        wait_for(lambda: any(status.done() for status in statuses))
        shared.workers[0].signal(signal.SIGCONT)
    assert sorted(status.result() for status in statuses) == [200, 409]
    assert resume.json() == {"status": "resumed"}
    assert_serves(shared, "v2", checkpoints)


def test_steps_of_an_update_and_their_repeats(shared, checkpoints):
    first, other = shared.gateways
    refused = first.post("/update_weights", part(checkpoints["v2"]))
    assert (refused.status_code, refused.headers["x-should-retry"]) == (409, "false")
    superseded = first.call("/start_weight_update")["update_id"]
    id = other.call("/start_weight_update")["update_id"]
    assert id > superseded
    assert (
        first.post("/update_weights", part(checkpoints["v2"]) | {"update_id": id + 1}).status_code
        == 409
    )
    other.call("/update_weights", part(checkpoints["v2"]) | {"update_id": id})
    assert first.post("/start_weight_update").status_code == 409
    first.call("/resume")
    assert other.reason() == "updating" and not shared.ready_key()
    assert complete(first)["weight_versions"][0]["version"] == "v1"
    version = first.call("/finish_weight_update")["weight_version"]
    assert other.call("/finish_weight_update")["weight_version"] == version != "v1"
    assert (
        other.post("/finish_weight_update", {"weight_version": "someone else's"}).status_code == 409
    )
    assert other.get("/weight_info").json() == {"weight_version": version}
    assert first.call("/update_weight_version", {"new_version": "v2"}) == {
        "success": True,
        "new_version": "v2",
    }
    assert_serves(shared, "v2", checkpoints)
    first.call("/cancel_weight_update")  # so the fleet forgets the start that was superseded


def test_finish_after_a_trainers_failure_rolls_back_unless_partial(shared, checkpoints, tmp_path):
    gateway = shared.gateway
    half = edited_checkpoint(checkpoints["v2"], tmp_path / "half", lambda tensors: tensors.pop(UP))
    gateway.call("/start_weight_update")
    gateway.call("/update_weights", part(half))
    refused = gateway.post("/finish_weight_update")
    assert refused.status_code == 400 and UP in refused.text
    assert gateway.post("/finish_weight_update").status_code == 409
    assert_serves(shared, "v1", checkpoints)
    gateway.call("/start_weight_update")
    gateway.call("/update_weights", part(half))
    gateway.call("/finish_weight_update", {"weight_version": "v2", "partial": True})
    assert_serves(shared, "v2", checkpoints)


def _rewrite(name, change):
    def spoil(source, folder):
        shutil.copytree(source, folder)
        (folder / name).write_bytes(change((folder / name).read_bytes()))

    return spoil


def _edit(change):
    return lambda source, folder: edited_checkpoint(source, folder, change)


def _only_pickle(source, folder):
    folder.mkdir()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))


def _odd_name(source, folder):
    folder.mkdir()
    (folder / os.fsdecode(b"caf\xe9.safetensors")).write_bytes(b"junk")


BAD_CHECKPOINTS = {
    "a name that is not UTF-8": (_odd_name, ".safetensors"),
    "truncated": (_rewrite("model.safetensors", lambda data: data[:-100]), "model.safetensors"),
    "a pickle by another name": (
        _rewrite("model.safetensors", lambda _: pickle.dumps({})),
        "model.safetensors",
    ),
    "only a pickle": (_only_pickle, "no .safetensors"),
    "absent": (lambda source, folder: None, "not a folder"),
    "another RoPE base": (
        _rewrite(
            "config.json", lambda text: json.dumps(json.loads(text) | {"rope_theta": 5}).encode()
        ),
        "rope_theta",
    ),
    "a missing tensor": (_edit(lambda tensors: tensors.pop(UP)), UP),
    "an unknown tensor": (
        _edit(lambda tensors: tensors.update(stranger=tensors[FINAL_NORM])),
        "stranger",
    ),
    "a wrong shape": (_edit(lambda tensors: tensors.update({UP: tensors[UP].T.copy()})), UP),
    "integers": (_edit(lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)})), UP),
    "a NaN": (_edit(lambda tensors: tensors[UP].put(-1, np.nan)), UP),
    "an infinity": (_edit(lambda tensors: tensors[UP].put(0, -np.inf)), UP),
}


@pytest.mark.parametrize("fault", BAD_CHECKPOINTS)
def test_bad_checkpoint_is_named_and_rolled_back(shared, checkpoints, tmp_path, fault):
    spoil, named = BAD_CHECKPOINTS[fault]
    spoil(checkpoints["v2"], tmp_path / "bad")
    refused = shared.gateway.post(FROM_DISK, from_disk(tmp_path / "bad", "v2"))
    message = refused.json()["error"]["message"]
    assert refused.status_code == 400 and named in message
    assert any(worker["id"] in message for worker in shared.gateway.status()["workers"])
    assert_serves(shared, "v1", checkpoints)


@pytest.mark.parametrize("how", ["update", "reset"])
def test_cached_prefixes_do_not_survive(shared, checkpoints, how):
    def cached():
        return shared.gateway.call(GENERATE, generate([9] * 70))["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert (cached(), cached()) == (0, 64)
    shared.gateway.call(
        *(
            (FROM_DISK, from_disk(checkpoints["v2"]))
            if how == "update"
            else ("/reset_prefix_cache",)
        )
    )
    assert (cached(), cached()) == (0, 64)


def test_one_worker_failing_to_stage_rolls_back_both(fleet, checkpoints, tmp_path):
    fleet.add_worker(weights_root=tmp_path)
    fleet.add_worker()
    fleet.add_gateway()
    fleet.wait_ready(2)
    (tmp_path / "escape").symlink_to(checkpoints["v1"])
    for path in (checkpoints["v1"], tmp_path / "escape"):
        refused = fleet.gateway.post(FROM_DISK, from_disk(path))
        assert refused.status_code == 400 and "outside --weights-root" in refused.text
        assert_serves(fleet, "default", checkpoints)


@pytest.mark.parametrize("departure", ["hangs up", "loses its gateway"])
@pytest.mark.slow
def test_update_ends_whole_whoever_leaves_at_whichever_phase(fleet, gates, checkpoints, departure):
    fleet.add_worker(**gates.settings)
    fleet.add_worker()
    watcher = fleet.add_gateway()
    callers = [fleet.add_gateway(update_timeout=3) for _ in range(4)]
    fleet.wait_ready(2)

    def leave(caller):
        if departure == "loses its gateway":
            caller.kill()

    # Before anyone has asked for a commit, the deadline rolls back.
    callers[0].call("/start_weight_update")
    callers[0].call("/update_weights", part(checkpoints["v1"]))
    leave(callers[0])
    wait_for(lambda: fleet.ready_key())
    assert fleet.intent()["outcome"]["result"] == "timed_out"
    assert_serves(fleet, "default", checkpoints)

    for caller, phase, version in zip(
        callers[1:], ("lend", "prepare", "commit"), ("v1", "v2", "v1"), strict=True
    ):
        arrivals = gates.arrivals(phase)
        gates.shut(phase)
        with Call(caller, FROM_DISK, from_disk(checkpoints[version], version)):
            wait_for(lambda: gates.arrivals(phase) > arrivals)  # noqa: B023
            leave(caller)
        hold(lambda: not fleet.ready_key() and watcher.reason() == "updating", 0.3)
        gates.open(phase)
        wait_for(lambda: fleet.ready_key())
        assert_serves(fleet, version, checkpoints)


@pytest.mark.slow
def test_hung_staging_keeps_the_lease_and_can_be_cancelled(fleet, gates, checkpoints):
    fleet.common["lease"] = 1
    fleet.start(**gates.settings)
    gates.shut("lend")
    update = Call(fleet.gateway, FROM_DISK, from_disk(checkpoints["v1"], "v1"))
    wait_for(lambda: fleet.gateway.reason() == "updating")
    hold(lambda: fleet.workers[0].get("/live").is_success and complete(fleet.gateway), 3)
    assert fleet.intent()["update"]
    fleet.gateway.call("/cancel_weight_update")
    assert update.response.status == 409
    assert_serves(fleet, "default", checkpoints)


def test_start_needs_a_member(fleet):
    assert fleet.add_gateway().post("/start_weight_update").status_code == 503


def test_late_worker_catches_up_from_a_peer_then_the_source_or_says_why_not(
    fleet, checkpoints, tmp_path
):
    fleet.common["lease"] = 1
    fleet.start()
    gateway = fleet.gateway
    source = shutil.copytree(checkpoints["v1"], tmp_path / "source")
    gateway.call(FROM_DISK, from_disk(source, "v1"))

    def replace_all_workers():
        for worker in fleet.workers:
            worker.kill()
        wait_for(lambda: not gateway.status()["workers"])
        return fleet.add_worker()

    late = fleet.add_worker()
    fleet.wait_ready(2)
    assert late.events("caught up")[0]["peer"]
    assert_serves(fleet, "v1", checkpoints)

    alone = replace_all_workers()
    fleet.wait_ready(1)
    assert alone.events("caught up")[0]["peer"] is None
    assert_serves(fleet, "v1", checkpoints)

    shutil.copy(checkpoints["v2"] / "model.safetensors", source)
    stale = replace_all_workers()
    (worker,) = wait_for(lambda: [w for w in gateway.status()["workers"] if w["error"]])
    assert (stale.get("/ready").status_code, stale.get("/live").status_code) == (503, 200)
    assert worker["state"] == "stale" and "has changed since" in worker["error"]
    assert (
        gateway.reason() == "stale_weights"
        and gateway.post(GENERATE, generate()).status_code == 503
    )
    assert (stale.stats()["generated_tokens"], gateway.get("/get_world_size").json()) == (
        0,
        {"world_size": 1},
    )
    gateway.call(FROM_DISK, from_disk(checkpoints["v2"], "v2"))
    assert_serves(fleet, "v2", checkpoints)


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [["v2"], ["v1", "v2"]])
def test_stored_sources_that_overlap_give_the_later_ones_tensors(fleet, checkpoints, earlier):
    """Commit c9fa9be took such updates, and stored their sources."""
    fleet.common["lease"] = 1
    fleet.start().gateway.call(FROM_DISK, from_disk(checkpoints["v1"], "v1"))
    fleet.gateways.pop().close()
    fleet.workers.pop().close()
    intent = fleet.intent()
    intent["weights"]["sources"][:0] = [str(checkpoints[name]) for name in earlier]
    fleet.redis.client.hset("tidegate:default:state", "intent", json.dumps(intent))
    fleet.start()
    assert_serves(fleet, "v1", checkpoints)


def test_worker_that_slept_through_a_commit_catches_up(fleet, checkpoints):
    fleet.common["lease"] = 1
    fleet.start(workers=2)
    calls = [stream(fleet.gateway).read_tokens(1) for _ in range(2)]
    with fleet.workers[0].frozen():
        fleet.gateway.call(FROM_DISK, from_disk(checkpoints["v1"], "v1"))
    fleet.wait_ready(2)
    fleet.gateway.call("/abort_requests")
    for call in calls:
        spans = call.finish().terminal()["weight_versions"]
        assert [span["version"] for span in spans] == ["default", "v1"]
        assert call.tokens() == expected_tokens(PROMPT, spans, checkpoints)
    assert_serves(fleet, "v1", checkpoints)


@pytest.mark.slow
def test_worker_with_other_boot_weights_takes_the_fleets(fleet, checkpoints):
    fleet.start(engine="torch")
    before = complete(fleet.gateway, logprobs=0)
    fleet.add_worker(checkpoints["v1"], engine="torch")
    fleet.wait_ready(2)
    assert [complete(fleet.gateway, logprobs=0) for _ in range(2)] == [before] * 2
    assert fleet.workers[1].stats()["generated_tokens"] == 8
