"""Models with recurrent layers on a GPU, on their fast kernels if those are installed."""

from dataclasses import replace

import pytest
import torch

from tests.engine_worker.torch_engine.driving import boot, chunk, logprobs, prompt, reference
from tests.gpu.test_engine import TOLERANCES
from tests.support.families import save_family

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]

# By slot, where each prompt is cut: chunked prefills beside decodes, then decodes alone.
CUTS = {4: [0, 150, 198, 199, 200], 0: [0, 6, 7, 8, 9], 2: [0, 1, 68, 69, 70]}


def in_slot(slot, start, end, **copies):
    tokens = prompt(CUTS[slot][-1])
    return replace(chunk(tokens, range(slot, 70, 5), start, end), slot=slot, **copies)


@pytest.mark.parametrize("family", ["qwen3_5", "granitemoehybrid", "lfm2", "jamba"])
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_logprobs_match_transformers(tmp_path, family, dtype):
    # Rounding may change which experts are chosen, unless each row uses them all.
    folder = save_family(tmp_path, family, num_experts_per_tok=4)
    engine = boot(folder, device="cuda", dtype=dtype)
    assert engine.path == "kernels"
    steps = [
        engine.step([in_slot(slot, *cuts[step : step + 2]) for slot, cuts in CUTS.items()])
        for step in range(4)
    ]
    # The fast kernels multiply float32 in TF32, which has float16's precision.
    largest, mean = TOLERANCES["float16" if dtype == "float32" else dtype]
    for cuts, results in zip(CUTS.values(), zip(*steps, strict=True), strict=True):
        error = (logprobs(*results) - reference(folder, prompt(cuts[-1]))).abs()
        assert error.max() < largest
        assert error.mean() < mean


def test_a_state_is_saved_handed_over_and_restored(tmp_path):
    engine = boot(save_family(tmp_path, "qwen3_5_text"), device="cuda")
    engine.step([in_slot(4, 0, 160, save=1)])
    expected = logprobs(*engine.step([in_slot(4, 160, 200)]))
    engine.write_state(3, bytearray(engine.read_state(1)))
    found = logprobs(*engine.step([in_slot(4, 160, 200, restore=3)]))
    torch.testing.assert_close(found, expected)
