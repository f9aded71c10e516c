import importlib.util

import pytest

from tests.engine_worker.torch_engine.test_cuda_path_on_the_cpu import run_interpreted


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_engine_and_its_kernels_under_tritons_interpreter():
    assert " passed" in run_interpreted("test_deterministic.py")
