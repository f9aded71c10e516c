"""Real workers with a vision tower: moves, updates, peers, saves, sleep, and a real model."""

import functools
import os
import shutil
from pathlib import Path

import matplotlib.cbook
import openai
import PIL.Image
import pytest

from engine_worker.checkpoints.files import (
    CONFIG_FILES,
    PROCESSOR_FILES,
    TENSOR_FILES,
    TEXT_FILES,
    locate,
)
from loadtest.harness.waiting import wait_for
from tests.engine_worker.checkpoints.folders import edit_json
from tests.support.calls import Call
from tests.support.images import saved
from tests.support.vision import (
    chat_inputs,
    chat_messages,
    gemma_of_two_seeds,
    greedy_reference,
    picture,
    save_vision_family,
    tiny_vision_model,
)
from tidegate import FleetError, TrainerClient

TORCH = {"engine": "torch", "device": "cpu", "max_model_len": 512}
CHAT = "/v1/chat/completions"
TURN = (picture(0, 48, 32), picture(1, 24, 56), "What do these two pictures have in common?")
GREEDY = {"temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}


def body(count, parts=TURN):
    return GREEDY | {"messages": chat_messages(*parts), "max_tokens": count}


def assert_sees_as(fleet, folder):
    reply = fleet.gateway.call(CHAT, body(4))
    inputs = chat_inputs(folder, *TURN)
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    tokens, logprobs = greedy_reference(folder, inputs, 4)
    (choice,) = reply["choices"]
    assert choice["token_ids"] == tokens
    found = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert found == pytest.approx(logprobs, abs=1e-4)


def stop(worker):
    worker.popen.terminate()
    worker.popen.wait()


def replace_the_workers(fleet):
    """By one that has no peer."""
    for worker in fleet.workers:
        stop(worker)
    fleet.add_worker(**TORCH)
    fleet.wait_ready(1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.partial(gemma_of_two_seeds, tmp_path_factory.mktemp("gemma3"))


def update(fleet, folder, **fields):
    return fleet.gateway.call("/update_weights_from_disk", {"model_path": str(folder), **fields})


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_hand_off_and_a_failover_change_no_token(fleet, tmp_path, family):
    fleet.model = save_vision_family(tmp_path / "model", family)
    fleet.start(role="decode", max_num_batched_tokens=24, **TORCH)
    prefill = fleet.add_worker(role="prefill", **TORCH)
    fleet.wait_ready(2)
    assert_sees_as(fleet, fleet.model)
    assert prefill.stats()["prefilled_tokens"] > fleet.workers[0].stats()["prefilled_tokens"]

    with Call(fleet.gateway, CHAT, body(250) | {"stream": True}) as call:
        call.read_event()
        fleet.gateway.call("/pause", mode="keep")
        spare = fleet.add_worker(role="decode", **TORCH)
        wait_for(lambda: fleet.gateway.metric("tidegate_workers", state="serving") == 3)
        fleet.workers[0].kill()
        fleet.gateway.call("/resume")
        call.finish()
    scored = [choice["logprobs"]["content"] for choice in call.choices() if choice["logprobs"]]
    _, logprobs = greedy_reference(fleet.model, chat_inputs(fleet.model, *TURN), 250)
    found = [each["logprob"] for content in scored for each in content]
    assert found == pytest.approx(logprobs, abs=1e-4), call.events[-1]
    assert spare.stats()["generated_tokens"] > 0


def test_a_pushed_tower_reaches_peers_and_saves(fleet, folders, tmp_path):
    fleet.model = folders(0, 0)
    fleet.start(**TORCH)
    assert_sees_as(fleet, fleet.model)
    trained = tiny_vision_model("gemma3", seed=1)
    with TrainerClient(fleet.gateway.url) as client:
        client.push(trained, "whole")
        assert_sees_as(fleet, folders(1, 1))
        some = tiny_vision_model("gemma3", seed=2).state_dict()
        del some["model.multi_modal_projector.mm_input_projection_weight"]
        with pytest.raises(FleetError, match=r"tensors are missing: model.multi_modal_projector"):
            client.push(some, "some")

        first = fleet.workers[0]
        fleet.add_worker(**TORCH)
        fleet.add_worker(language_model_only=True, **TORCH)
        fleet.wait_ready(3)
        stop(first)
        assert_sees_as(fleet, folders(1, 1))
        client.save(tmp_path / "saved")
    assert_sees_as(fleet, tmp_path / "saved")
    replace_the_workers(fleet)
    assert_sees_as(fleet, folders(1, 1))


def test_an_update_of_the_text_keeps_the_tower(fleet, folders):
    fleet.model = folders(0, 0)
    fleet.start(**TORCH)
    assert "vision_tower" not in update(fleet, folders(1, 1))["kept"]
    assert "vision_tower" in update(fleet, folders(2, None))["kept"]
    assert_sees_as(fleet, folders(2, 1))

    update(fleet, folders(0, 0))
    fleet.gateway.call("/roll_back_weights")
    assert_sees_as(fleet, folders(2, 1))
    replace_the_workers(fleet)
    assert_sees_as(fleet, folders(2, 1))

    fleet.gateway.call("/sleep", level=2)
    fleet.gateway.call("/wake_up", tags="weights")
    update(fleet, folders(0, None))
    fleet.gateway.call("/wake_up")
    assert_sees_as(fleet, folders(0, 1))

    fleet.gateway.call("/sleep", level=2)
    fleet.gateway.call("/wake_up", tags="weights")
    fleet.gateway.call("/roll_out_weights", {"model_path": str(folders(2, None))})
    fleet.gateway.call("/wake_up")
    assert_sees_as(fleet, folders(2, 1))


def test_weights_that_differ_only_in_their_tower_are_other_weights(fleet, folders, tmp_path):
    fleet.model = folders(0, 0)
    fleet.start(**TORCH)
    fleet.model = folders(0, 1)
    first, _ = fleet.workers[0], fleet.add_worker(**TORCH)
    fleet.wait_ready(2)
    stop(first)
    assert_sees_as(fleet, folders(0, 0))

    path = Path(shutil.copytree(folders(1, 1), tmp_path / "latest"))
    with TrainerClient(fleet.gateway.url) as client:
        client.rollout(str(path), "first")
        shutil.copytree(folders(1, 2), path, dirs_exist_ok=True)
        with pytest.raises(FleetError, match="already names other weights"):
            client.rollout(str(path), "first")
        client.rollout(str(path))
    assert_sees_as(fleet, folders(1, 2))


def test_a_fleet_of_the_text_alone_refuses_images_until_a_worker_has_the_tower(fleet, folders):
    fleet.model = folders(0, 0)
    fleet.start(language_model_only=True, **TORCH)
    refusal = fleet.gateway.http.post(CHAT, json=body(4))
    assert refusal.status_code == 400
    assert "--language-model-only" in refusal.text
    update(fleet, folders(1, 1))

    fleet.add_worker(**TORCH)
    fleet.wait_ready(2)
    assert_sees_as(fleet, folders(1, 1))


def in_one_tile(published, folder):
    """Its own sizes cut any picture into 5 to 17 tiles, each of which takes a CPU seconds."""
    settings = folder / "preprocessor_config.json"
    shutil.copytree(published, folder, copy_function=os.symlink)
    settings.unlink()  # or the edit would reach the hub's cache
    shutil.copyfile(published / settings.name, settings)
    edit_json(settings, size={"longest_edge": 512})
    return folder


def test_a_real_model_describes_a_real_picture(fleet, tmp_path):
    files = [*CONFIG_FILES, *TEXT_FILES, *TENSOR_FILES, PROCESSOR_FILES]
    published = locate("HuggingFaceTB/SmolVLM-256M-Instruct", files, None)
    folder = fleet.model = in_one_tile(published, tmp_path / "model")
    # The US Navy's portrait of Grace Hopper, in the public domain, comes with matplotlib.
    portrait = PIL.Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    turn = (saved(portrait), "Describe what this person is wearing.")
    fleet.start(**TORCH)
    client = openai.OpenAI(base_url=f"{fleet.gateway.url}/v1", api_key="none")
    reply = client.chat.completions.create(
        model="tiny",
        messages=chat_messages(*turn),
        temperature=0,
        max_tokens=12,
        extra_body={"return_token_ids": True},
    )

    inputs = chat_inputs(folder, *turn)
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    (choice,) = reply.choices
    assert "military" in choice.message.content
    assert choice.token_ids == greedy_reference(folder, inputs, len(choice.token_ids))[0]
