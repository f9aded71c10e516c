"""What is recorded beside the ids: choices, masks, routed experts, adapters and images."""

import base64

import numpy as np
import openai
import pytest

from engine_worker.engines.simulated import routed_experts, salt_of
from tests.support.adapter_loads import Trainer
from tests.support.episodes import Episode
from tests.support.images import asking, picture
from tests.support.scripted_model import QUESTION

pytestmark = pytest.mark.slow

NEXT = {"role": "user", "content": "And then?"}


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(
        gateway={"return_sampling_mask": True},
        module="tests.support.sighted_worker",
        logprobs_mode="processed_logprobs",
        enable_return_routed_experts=True,
        enable_lora=True,
    )


def ask(fleet, episode, *messages, **fields):
    body = {"messages": messages, "max_tokens": 6, **fields}
    choices = fleet.gateway.call(f"{episode.path}/v1/chat/completions", body)["choices"]
    return [choice["message"] for choice in choices]


def test_each_choice_is_a_branch_that_a_call_can_go_on_from(started):
    episode = Episode(started)
    first, *others = ask(started, episode, QUESTION, n=3, seed=1)
    assert first not in others
    ask(started, episode, QUESTION, first, NEXT)
    found = [[call.get("choice") for call in each["calls"]] for each in episode.trajectories()]
    assert found == [[1], [2], [0, None]]


def test_one_prompt_with_other_seeds_or_from_an_sdk_that_is_not_retrying_counts_each_time(started):
    episode = Episode(started)
    for seed in range(2):
        ask(started, episode, QUESTION, seed=seed)
    with openai.OpenAI(base_url=episode.base_url, api_key="made-up") as agent:
        for _ in range(2):
            agent.chat.completions.create(model="tiny", messages=[NEXT], max_tokens=6)
    assert len(episode.trajectories()) == 4


def test_masks_and_routed_experts_line_up_with_the_tokens_of_every_turn(started):
    episode = Episode(started, sampling={"top_k": 5})
    (first,) = ask(started, episode, QUESTION)
    ask(started, episode, QUESTION, first, NEXT)
    (trajectory,) = episode.trajectories()
    tokens = trajectory["token_ids"]
    masks = zip(tokens, trajectory["sampling_masks"], strict=True)
    assert [int(token in (mask or ())) for token, mask in masks] == trajectory["loss_mask"]
    assert sum(trajectory["loss_mask"]) == 12

    experts = trajectory["routed_experts"]
    rows = np.frombuffer(base64.b64decode(experts["data"]), experts["dtype"])
    boot_salt = salt_of(np.ones(64, "<f4").tobytes())
    assert np.array_equal(rows.reshape(experts["shape"]), routed_experts(boot_salt, 2, tokens[:-1]))


def test_the_trainers_adapter_answers_whatever_model_the_agent_names(started, tmp_path):
    trainer = Trainer(tmp_path, started.model)
    trainer.load(started.gateway, "policy", "a1")
    episode = Episode(started, model="policy")
    (first,) = ask(started, episode, QUESTION, model="tiny")
    trainer.load(started.gateway, "policy", "a2")
    ask(started, episode, QUESTION, first, NEXT, model="gpt-9")
    (trajectory,) = episode.trajectories()
    assert [span["version"] for span in trajectory["weight_versions"]] == ["a1", "a2"]


def test_an_agent_is_shown_only_the_model_that_its_trainer_has_fixed(started, tmp_path):
    trainer = Trainer(tmp_path, started.model)
    for name in ("mine", "theirs"):
        trainer.load(started.gateway, name, name)
    listed = started.gateway.get(f"{Episode(started, model='mine').path}/v1/models").json()
    assert [each["id"] for each in listed["data"]] == ["mine"]


def test_images_go_on_with_their_conversation_and_another_image_is_an_edit(started):
    episode = Episode(started)
    red, blue, green = (asking(picture(colour))[0] for colour in ("red", "blue", "green"))
    (first,) = ask(started, episode, red)
    ask(started, episode, red, first, blue)
    ask(started, episode, green, first, blue)
    went_on, edited = episode.trajectories()
    assert (len(went_on["calls"]), len(edited["calls"])) == (2, 1)
    images = [image for call in went_on["calls"] for image in call["images"]]
    assert len({image["digest"] for image in images}) == 2
    places = [place for image in images for place in range(image["start"], image["end"])]
    assert places == [place for place, token in enumerate(went_on["token_ids"]) if token == 0]
