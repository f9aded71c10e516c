"""Prompts with images get transformers' answers, however their steps fall."""

import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.torch_engine.families.from_transformers import image_rows, image_store
from engine_worker.torch_engine.families.from_transformers.image_comparison import ImageTrial
from loadtest.harness.checkpoints import edited_checkpoint
from tests.engine_worker.checkpoints.folders import edit_json, load
from tests.engine_worker.torch_engine.agreement import TOLERANCE
from tests.engine_worker.torch_engine.driving import chunk, prompt, reference, stage
from tests.engine_worker.torch_engine.families.test_updates import update
from tests.engine_worker.torch_engine.seeing import GREEDY, TWO_IMAGES, Served
from tests.support.vision import (
    VISION_FAMILIES,
    picture,
    save_vision_family,
    tiny_vision_model,
)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    known = {}

    def serve(family):
        if family not in known:
            known[family] = Served(
                save_vision_family(tmp_path_factory.mktemp(family), family), family
            )
        known[family].restart()
        return known[family]

    return serve


@pytest.fixture(params=VISION_FAMILIES)
def served(request, serve):
    return serve(request.param)


@pytest.fixture
def qwen(serve):
    return serve("qwen3_5")


def test_every_row_of_a_prompt_with_two_images_is_scored_as_transformers_scores_it(served):
    served.restart(step_tokens=23)
    assert served.errors_of_scores(TWO_IMAGES).max() < TOLERANCE


def test_a_model_of_16_bits_takes_images(serve):
    served = Served(serve("qwen3_5").folder, "qwen3_5", dtype="bfloat16")
    assert served.errors_of_scores(TWO_IMAGES).mean() < 0.04


def test_prompts_with_images_share_steps(served):
    prompts = [TWO_IMAGES, TWO_IMAGES[::-1], ()]
    submitted = [served.submit(files) for files in prompts]
    for sequences, files in zip(submitted, prompts, strict=True):
        served.check(sequences, files)


def test_tiny_and_thin_images_are_taken_but_not_a_line(served):
    files = (picture(0, 1, 1), picture(0, 3, 3), picture(0, 150, 1))
    assert served.errors_of_scores(files).max() < TOLERANCE
    with pytest.raises(ValueError, match="one side is over 200 times the other"):
        served.loaded.image_text(1, 60_000)


def test_an_image_is_encoded_once_for_all_choices_and_chunks(served):
    served.restart(step_tokens=5)
    with served.counting_encodes() as encode:
        served.check(served.submit(TWO_IMAGES, choices=3), TWO_IMAGES)
    assert encode.call_count == 2


def test_a_preempted_sequence_goes_on_as_it_would_have(served):
    (sequence,) = served.submit(TWO_IMAGES)
    while sequence.output_len < 3:
        served.step()
    served.scheduler.drop_all_kv()
    served.engine.images.forget()
    served.check([sequence], TWO_IMAGES)


def test_an_image_whose_blocks_are_cached_is_not_encoded(served):
    served.submit(TWO_IMAGES)
    served.finish()
    served.engine.images.forget()
    with served.counting_encodes() as encode:
        (again,) = served.submit(TWO_IMAGES)
        served.check([again], TWO_IMAGES)
    assert again.cached_tokens >= again.images[-1].end
    assert not encode.called


def test_two_images_of_one_size_share_no_kv(served):
    served.submit(TWO_IMAGES)
    served.finish()
    files = (TWO_IMAGES[0], picture(2, 24, 56))
    (other,) = served.submit(files)
    served.check([other], files)
    assert other.cached_tokens <= other.images[1].start


@pytest.mark.parametrize("staging", ["host", "device"])
def test_an_image_is_encoded_again_after_an_update(tmp_path, staging):
    old, new = (save_vision_family(tmp_path / str(seed), "qwen3_5", seed) for seed in range(2))
    served = Served(old, "qwen3_5", staging=staging, dtype="float32")
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)
    update(served.loaded, tiny_vision_model("qwen3_5", seed=1).state_dict().items())
    served.scheduler.clear_cache()
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES, new)


def test_an_update_that_was_prepared_before_another_brings_its_own_tower(tmp_path):
    served = Served(save_vision_family(tmp_path, "qwen3_5"), "qwen3_5")
    as_booted = stage(served.engine, tiny_vision_model("qwen3_5").state_dict())
    update(served.loaded, tiny_vision_model("qwen3_5", seed=1).state_dict().items())
    served.submit(TWO_IMAGES)
    served.finish()
    as_booted.commit()
    served.scheduler.clear_cache()
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)


def test_features_that_the_text_goes_into_outlast_no_update(tmp_path, monkeypatch):
    from transformers import Idefics3Model

    merge = Idefics3Model.inputs_merger

    def add_to_the_text(model, **arguments):
        return merge(model, **arguments) + arguments["inputs_embeds"]

    served = Served(save_vision_family(tmp_path, "idefics3"), "idefics3")
    assert served.engine._parameters.for_images == served.tower.tensors
    monkeypatch.setattr(Idefics3Model, "inputs_merger", add_to_the_text)
    with torch.inference_mode():
        ImageTrial.run(served.engine.images, served.engine._model.vocab_size)
    (sequence,) = served.submit(TWO_IMAGES)
    served.finish()
    assert served.engine.images.is_encoded(sequence.images[0])
    tensors = tiny_vision_model("idefics3", seed=1).state_dict().items()
    update(served.loaded, [each for each in tensors if each[0] not in served.tower.tensors])
    assert not served.engine.images.is_encoded(sequence.images[0])


def test_an_update_with_some_of_the_tower_is_refused(qwen):
    tensors = tiny_vision_model("qwen3_5", seed=1).state_dict()
    del tensors["model.visual.pos_embed.weight"]
    with pytest.raises(WeightsError, match=r"1 of \d+ tensors are missing: model.visual.pos_embed"):
        update(qwen.loaded, tensors.items())
    qwen.check(qwen.submit(TWO_IMAGES), TWO_IMAGES)


def test_features_are_bounded_and_go_at_a_sleep(qwen, monkeypatch):
    monkeypatch.setattr(image_store, "FEATURE_BYTES", 1)
    monkeypatch.setattr(image_store, "_PREPARED_BYTES", 1)
    sequences = qwen.submit(TWO_IMAGES)
    assert [bool(image.pixels) for image in sequences[0].images] == [True, False]
    qwen.check(sequences, TWO_IMAGES)
    assert len(qwen.engine.images._features) == 1
    assert not qwen.engine.images._prepared
    qwen.engine.release_pool()
    assert not qwen.engine.images._features
    qwen.engine.restore_pool()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file": TWO_IMAGES[1][:100]}, "it is damaged or cut short"),
        ({"width": 300, "height": 1}, "can't take an image of 300 x 1 pixels"),
        ({"width": 16, "height": 16}, "tokens, but the model gives it 4"),
    ],
)
def test_a_bad_image_is_refused_by_its_number(qwen, change, cause):
    sequences, (first, second) = qwen.hold(TWO_IMAGES)
    refusal = qwen.prepare(sequences, (first, replace(second, **change)))
    assert refusal.code == "invalid"
    assert refusal.message.startswith("image 2 of the prompt")
    assert cause in refusal.message


def test_no_image_is_prepared_once_its_caller_has_left(qwen):
    (sequence,), images = qwen.hold(TWO_IMAGES)

    def leave(image):
        qwen.scheduler.finish(sequence.id)

    with mock.patch.object(qwen.engine.images, "prepare", side_effect=leave) as prepare:
        qwen.prepare([sequence], images)
    assert prepare.call_count == 1


def test_a_step_is_not_stuck_while_its_tower_gets_further(qwen):
    backend = qwen.loaded.make_backend(mock.Mock())
    backend._thread._busy_since = qwen.tower.worked_at = time.monotonic() - 3600
    assert backend.stuck
    (sequence,) = qwen.submit(TWO_IMAGES)
    qwen.engine.images.features(sequence.images[0])
    assert not backend.stuck


def assert_serves_text(loaded, folder):
    tokens = prompt(20)
    (result,) = loaded.weight_holder.step([chunk(tokens, [0, 1], sampling=GREEDY)])
    assert result.score[0] == pytest.approx(
        float(reference(folder, tokens)[-1].max()), abs=TOLERANCE
    )


def _without_the_tower(tensors):
    for name in [name for name in tensors if "visual" in name]:
        del tensors[name]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_without_the_tower, "has no vision tower"),
        (lambda tensors: tensors.pop("model.visual.pos_embed.weight"), "tensors are missing"),
        (lambda tensors: tensors["model.visual.pos_embed.weight"].fill(torch.inf), "pos_embed"),
    ],
)
def test_a_checkpoint_with_a_faulty_tower_serves_its_text(qwen, tmp_path, edit, cause):
    loaded = load(edited_checkpoint(qwen.folder, tmp_path / "edited", edit))
    assert not loaded.card.images
    assert cause in loaded.card.no_images
    assert_serves_text(loaded, qwen.folder)


def test_a_processor_that_does_not_fit_its_model_costs_only_the_images(tmp_path):
    folder = save_vision_family(tmp_path, "gemma3")
    edit_json(folder / "processor_config.json", image_seq_length=7)
    loaded = load(folder)
    assert not loaded.card.images
    assert "failed its check" in loaded.card.no_images
    assert_serves_text(loaded, folder)


def test_the_check_at_start_up_notices_wrong_positions(serve, monkeypatch):
    folder = serve("qwen3_vl").folder
    monkeypatch.setattr(image_rows, "_positions", lambda batch, overlaps: batch.positions[None])
    assert "differ from transformers'" in load(folder).card.no_images


def test_the_text_alone_has_the_same_digest_and_fingerprint(qwen):
    whole, text = qwen.loaded, load(qwen.folder, language_model_only=True)
    assert (text.card.digest, text.boot.fingerprint) == (whole.card.digest, whole.boot.fingerprint)
    assert text.spec.shapes.keys() == whole.spec.shapes.keys() - whole.spec.vision
    assert "--language-model-only" in text.card.no_images
