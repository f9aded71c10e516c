"""A training step in SGLang's calls is committed as one, over real torch groups."""

import pytest
import torch.distributed as dist

from loadtest.harness.waiting import wait_for
from tests.support.calls import Call, stream
from tests.support.packing import listing
from tests.support.settings import FOR_TRAINERS
from tests.support.sglang_trainer import Stage
from tests.support.weights import NORM, assert_holds, new_weights, with_nan, write_odd_checkpoint
from tidegate.runtime.threads import start_thread

SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}

pytestmark = pytest.mark.usefixtures("resumed_afterwards")


@pytest.fixture(scope="module")
def started(module_fleet):
    module_fleet.model = write_odd_checkpoint(module_fleet.folder / "model")
    return module_fleet.start(workers=2, gateways=2, **FOR_TRAINERS)


@pytest.fixture(scope="module")
def formed_stages(started):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield [Stage(started.gateways[stage], f"slime-pp_{stage}") for stage in range(2)]
        dist.destroy_process_group()


@pytest.fixture
def stages(started, formed_stages):
    """A group takes seconds to form, so only one that an earlier test has broken is formed anew."""
    groups = started.intent()["named_groups"]
    whole = {group["protocol"]["name"] for group in groups if not group["broken"]}
    for number, stage in enumerate(formed_stages):
        if stage.name not in whole:
            stage.close()
            formed_stages[number] = Stage(started.gateways[number], stage.name)
    return formed_stages


def buckets_of(weights):
    items = list(weights.items())
    return [dict(items[start::4]) for start in range(4)]


def send_step(stages, weights, **fields):
    buckets = enumerate(buckets_of(weights))
    return [stages[number % 2].send(bucket, **fields).json() for number, bucket in buckets]


@pytest.mark.parametrize("load_format", [None, "flattened_bucket"])
def test_the_buckets_of_two_groups_are_committed_as_generation_continues(
    started, stages, load_format
):
    before = started.intent()["weights"]
    weights = new_weights(started, 1 if load_format else 2)
    started.gateway.call("/pause_generation", {})
    assert started.gateway.get("/flush_cache").status_code == 200
    replies = send_step(stages, weights, weight_version=str(load_format), load_format=load_format)
    assert all(reply["success"] for reply in replies)
    assert started.intent()["weights"] == before
    started.gateway.call("/continue_generation", {})
    assert started.ready_key()
    assert_holds(started, weights, str(load_format))
    assert started.gateway.get("/model_info").json()["weight_version"] == str(load_format)


def test_a_step_between_begin_and_end_takes_the_label_that_is_given_meanwhile(started, stages):
    weights = new_weights(started, 3)
    before = started.intent()["weights"]
    started.gateway.call("/begin_weight_update", {"selector": "all"})
    # The stages of a pipeline may send at the same time.
    pairs = zip(stages, [buckets_of(weights)[:2], buckets_of(weights)[2:]], strict=True)
    sending = [start_thread(lambda pair=pair: list(map(pair[0].send, pair[1]))) for pair in pairs]
    assert all(reply.json()["success"] for each in sending for reply in each.result())
    started.gateway.call("/update_weight_version", {"new_version": "7"})
    assert started.intent()["weights"] == before
    assert started.gateway.call("/end_weight_update", {})["success"]
    assert_holds(started, weights, "7")


@pytest.mark.parametrize("spoiled_bucket", ["first", "last"])
def test_a_bucket_with_a_nan_rolls_the_whole_step_back(started, stages, spoiled_bucket):
    good = new_weights(started, 4)
    started.gateway.call("/pause_generation", {})
    send_step(stages, good, weight_version="good")
    started.gateway.call("/continue_generation", {})

    spoiled = with_nan(new_weights(started, 5))
    buckets = sorted(buckets_of(spoiled), key=lambda bucket: NORM in bucket)
    started.gateway.call("/pause_generation", {})
    ordered = buckets if spoiled_bucket == "last" else buckets[::-1]
    replies = [stages[0].send(bucket, weight_version="bad") for bucket in ordered]
    (refused,) = [reply for reply in replies if not reply.json()["success"]]
    assert refused.status_code == 400 and f"{NORM} holds NaN" in refused.json()["message"]
    continued = started.gateway.post("/continue_generation", {})
    assert continued.status_code == 400 and "rolled back" in continued.json()["message"]
    assert started.ready_key()
    assert_holds(started, good, "good")

    started.gateway.call("/pause_generation", {})
    send_step(stages, new_weights(started, 5), weight_version="next")
    started.gateway.call("/continue_generation", {})
    assert_holds(started, new_weights(started, 5), "next")


def test_the_rest_of_a_step_that_was_rolled_back_commits_nothing(started, stages):
    before = started.intent()["weights"]
    spoiled, *rest = sorted(
        buckets_of(with_nan(new_weights(started, 6))), key=lambda b: NORM not in b
    )
    started.gateway.call("/pause_generation", {})
    assert stages[0].send(spoiled).status_code == 400
    relabel = started.gateway.post("/update_weight_version", {"new_version": "lost"})
    assert relabel.status_code == 409 and "holds NaN" in relabel.text
    stages[0].send(rest[0]).raise_for_status()
    ended = started.gateway.post("/finish_weight_update", {"partial": True})
    assert "tensors are missing" in ended.text and f"{NORM} holds NaN" in ended.text
    started.gateway.post("/continue_generation", {})
    assert started.intent()["weights"] == before


@pytest.mark.parametrize(
    ("first", "fields", "words"),
    [
        ("/reset_prefix_cache", {}, "/pause_generation"),
        ("/release_kv_cache_memory", {}, "/pause_generation"),
        ("/begin_weight_update", {"load_format": "x"}, "load_format"),
    ],
)
def test_a_bucket_that_is_refused_unread_breaks_its_group(started, stages, first, fields, words):
    """Its broadcasts would be taken for those of the next bucket."""
    bucket = buckets_of(new_weights(started, 6))[0]
    body = listing(bucket, "dtypes") | {"group_name": stages[0].name}
    path = "/update_weights_from_distributed"
    started.gateway.call(first)
    assert words in started.gateway.post(path, body | fields).json()["message"]
    started.gateway.call("/wake_up")
    assert started.ready_key()

    started.gateway.call("/pause_generation", {})
    refused = started.gateway.post(path, body).json()["message"]
    assert "refused unread" in refused and "/init_weights_update_group" in refused


def test_a_trainer_that_starts_over_leaves_no_half_step_behind(started, stages):
    started.gateway.call("/pause_generation", {})
    stages[1].send(buckets_of(new_weights(started, 7))[0])
    stages[1].close()
    stages[1] = Stage(started.gateway, stages[1].name)
    started.gateway.call("/pause_generation", {})
    send_step(stages, new_weights(started, 8), weight_version="again")
    started.gateway.call("/continue_generation", {})
    assert_holds(started, new_weights(started, 8), "again")

    started.gateway.call("/destroy_weights_update_group", {"group_name": stages[1].name})
    assert len(started.intent()["named_groups"]) == 1


def requests_on(fleet):
    (load,) = fleet.gateway.get("/v1/loads", params={"include": "core"}).json()["loads"]
    return load["num_reqs"]


def test_an_abort_pause_ends_running_requests_and_holds_new_ones(started):
    running = stream(started.gateway).read_tokens(1)
    started.gateway.call("/pause_generation", {})
    assert running.finish().terminal()["finish_reason"] == "abort"
    assert not started.ready_key()
    waiting = Call(started.gateway, "/generate", SHORT)
    wait_for(lambda: requests_on(started) == 1)
    update = {"model_path": str(started.model), "weight_version": "9", "abort_all_requests": True}
    assert started.gateway.call("/update_weights_from_disk", update)["success"]
    started.gateway.call("/continue_generation", {})
    assert waiting.json()["meta_info"]["weight_versions"] == [
        {"version": "9", "start": 0, "end": 4}
    ]


@pytest.mark.parametrize(("mode", "recomputes"), [("retract", True), ("in_place", False)])
def test_the_other_pauses_keep_running_requests(started, mode, recomputes):
    with stream(started.gateway).read_tokens(1):
        started.gateway.call("/pause_generation", {"mode": mode})
        assert requests_on(started) == 1
        assert (started.total("kv_blocks_used") == 0) == recomputes
        generated = started.total("generated_tokens")
        started.gateway.call("/continue_generation", {})
        wait_for(lambda: started.total("generated_tokens") > generated)
    started.wait_clean()


def test_requests_are_aborted_by_id_or_all_at_once(started):
    endless = SHORT | {"sampling_params": {"max_new_tokens": 30_000, "ignore_eos": True}}
    first, second = (Call(started.gateway, "/generate", endless | {"rid": id}) for id in "ab")
    wait_for(lambda: requests_on(started) == 2)
    assert started.gateway.post("/abort_request", {}).status_code == 400
    started.gateways[1].call("/abort_request", {"rid": "a"})
    assert first.json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert requests_on(started) == 1
    started.gateways[1].call("/abort_request", {"abort_all": True})
    assert second.json()["meta_info"]["id"] == "b"
    assert requests_on(started) == 0
