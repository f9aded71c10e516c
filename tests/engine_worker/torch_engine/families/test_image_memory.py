"""The start-up on CUDA that reserves memory for images, run on the CPU with a made-up memory."""

from unittest import mock

import pytest
import torch

from engine_worker.torch_engine import cuda_startup
from engine_worker.torch_engine.families.from_transformers import image_memory
from engine_worker.torch_engine.parameters.arena import SpareMemory
from tests.engine_worker.torch_engine.seeing import Served
from tests.support.vision import save_vision_family


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save_vision_family(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")
    return Served(folder, "qwen3_vl", max_num_seqs=2, max_num_batched_tokens=16).engine


class Gpu:
    """Each token of an image takes a byte, which stays taken until the cache is emptied."""

    def __init__(self, engine, monkeypatch):
        self.engine = engine
        self.size = 1 << 20
        self.taken = 0
        self.events = []
        self._encode = engine.images.tower.encode
        monkeypatch.setattr(engine.images.tower, "encode", self.encode)
        monkeypatch.setattr(image_memory, "_LONGEST_SIDE", 256)
        monkeypatch.setattr(image_memory, "_SHORTEST_SIDE", 16)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(self, "taken", 0))
        self.largest = engine.images.layout(256, 256).tokens

    def encode(self, image):
        tokens = self.engine.images.layout_of(image).tokens
        if tokens > self.size:
            raise torch.OutOfMemoryError
        self.taken = max(self.taken, tokens)
        self.events.append("image")
        return self._encode(image)

    def spare(self, *arguments):
        return SpareMemory(self.size - self.taken, 0, self.size, 1)

    def reserve(self, context=512):
        self.engine._model.reserve_image_memory(
            context, lambda: self.events.append("steps"), self.spare
        )
        assert self.engine._model.images
        assert self.events[-1] == "steps"


@pytest.fixture
def gpu(engine, monkeypatch):
    return Gpu(engine, monkeypatch)


def test_the_pool_gets_what_the_largest_image_leaves(gpu, engine, monkeypatch, caplog):
    monkeypatch.setattr(cuda_startup, "choose_path", lambda *_: cuda_startup.PLAIN)
    monkeypatch.setattr(cuda_startup, "check_model", mock.Mock())
    monkeypatch.setattr(cuda_startup, "reserve_arena", mock.Mock())
    monkeypatch.setattr(cuda_startup, "device_spare_memory", gpu.spare)
    monkeypatch.setattr(cuda_startup, "_pool_budget", lambda *_: gpu.spare().total)
    setup = cuda_startup.start_on_cuda(engine._model, mock.Mock(), engine._options, 16, mock.Mock())
    assert setup.budget == gpu.size - gpu.largest
    assert not engine.images._features
    assert "may fail" not in caplog.text


def test_no_memory_is_reserved_for_an_image_that_no_prompt_can_hold(gpu, monkeypatch):
    monkeypatch.setattr(image_memory, "_LONGEST_SIDE", 64)
    whole = gpu.engine.images.layout(64, 64).tokens
    gpu.reserve(context=whole // 4)
    assert 0 < gpu.taken < whole


@pytest.mark.parametrize("share", [0.9, 1.5])
def test_an_image_that_takes_too_much_gives_way_to_a_smaller_one(gpu, caplog, share):
    gpu.size = int(gpu.largest * share)
    gpu.reserve()
    assert 0 < gpu.taken <= (gpu.size + 1) // 2
    assert "images of up to" in caplog.records[-1].fields["reserved_for"]


def test_the_steps_keep_their_memory_if_no_image_fits(gpu, caplog):
    gpu.size = 0
    gpu.reserve()
    assert caplog.records[-1].fields["reserved_for"] == "no image"
