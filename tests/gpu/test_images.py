"""Images on a GPU."""

import pytest
import torch

from engine_worker.backends.step_thread import change_memory
from readiness.records import MemoryState
from tests.engine_worker.torch_engine.seeing import TWO_IMAGES, Served
from tests.gpu.test_engine import TOLERANCES
from tests.support.vision import save_vision_family

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """A tower begins with one, which cuDNN would compute in TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "idefics3"])
def test_a_prompt_with_images_is_scored_as_transformers_scores_it(tmp_path, family):
    served = Served(save_vision_family(tmp_path, family), family, device="cuda")
    served.restart(step_tokens=23)
    errors = served.errors_of_scores(TWO_IMAGES)
    largest, mean = TOLERANCES["auto"]
    assert errors.max() < largest
    assert errors.mean() < mean


def test_graphs_decode_at_the_positions_after_an_image_and_after_a_sleep(tmp_path):
    folder = save_vision_family(tmp_path, "qwen3_vl")
    served = Served(folder, "qwen3_vl", device="cuda", dtype="float32")
    assert served.engine.path == "graphs"
    served.check(served.submit(TWO_IMAGES, choices=2), TWO_IMAGES)
    for memory in (MemoryState.WEIGHTS_ON_HOST, MemoryState.AWAKE):
        assert change_memory(served.engine, memory) is None
    served.restart()
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)
