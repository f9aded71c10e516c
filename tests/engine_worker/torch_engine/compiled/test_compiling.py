import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
import torch
import xxhash

from engine_worker.engines.interface import StartupError
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.compiled import check, compiling, kernels
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import VARIANTS, boot, chunk, logprobs, prompt

HERE = Path(__file__).parent
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}


def digest_of_logits(folder):
    digest = xxhash.xxh3_64()
    for name in ("llama-tied-biased", "llama-odd-heads", "qwen2", "qwen3"):
        engine = boot(write_checkpoint(folder / name, **VARIANTS[name]))
        with torch.inference_mode():
            hidden = engine._executor.run(Batch.of([chunk(prompt(150), range(10))]))
            digest.update(engine._model.logits(hidden).numpy())
    return digest.hexdigest()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for AVX2")
def test_avx2_passes_the_same_tests_with_the_same_logits_and_arm_compiles(tmp_path):
    if expected := os.environ.get("DIGEST_OF_LOGITS"):  # this is the run on AVX2
        assert digest_of_logits(tmp_path) == expected
        return
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "DIGEST_OF_LOGITS": digest_of_logits(tmp_path)}
    tests = [HERE, HERE.parent / "deterministic" / "test_engine.py"]
    program = [sys.executable, "-m", f"{__package__}.other_processors"]
    done = subprocess.run(
        [*program, "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}", *tests],
        env=os.environ | AVX2 | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def compile_and_run():
    """Whether the function came from a cache."""

    def double(number):
        number[0] *= 2

    code = compiling.compile_for_c(double, numba.int64)
    number = np.ctypeslib.as_ctypes(np.array([21]))
    code.ctypes(number)
    assert number[0] == 42
    return bool(code.cache_hits)


def test_a_cache_is_used_until_the_source_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compile_and_run(), compile_and_run()] == [False, True]
    monkeypatch.setattr(compiling, "_digest", lambda: "another")
    assert not compile_and_run()


DAMAGES = {
    "cut short": lambda data: data[:4],
    # Numba reads this without complaint, as it would a page of zeros in the machine code.
    "one more byte": lambda data: data + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("suffix", ["nbc", "nbi", "checksum"])
def test_a_damaged_cache_is_replaced(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_and_run()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [compile_and_run(), compile_and_run()] == [False, True]


def test_it_compiles_where_no_folder_can_be_written_to(monkeypatch):
    # Permissions wouldn't stop root.
    monkeypatch.setattr(os, "makedirs", mock.Mock(side_effect=OSError("Read-only file system")))
    assert [compile_and_run(), compile_and_run()] == [False, False]


@pytest.fixture
def without_avx2(monkeypatch):
    monkeypatch.setattr(compiling, "IS_X86", True)
    monkeypatch.setattr(compiling, "FEATURES", {"fma", "f16c"})


def test_an_old_processor_takes_the_plain_path(tiny, request):
    step = [chunk(prompt(20), [0, 1])]
    expected = logprobs(*boot(tiny).step(step))
    request.getfixturevalue("without_avx2")
    engine = boot(tiny)
    assert engine.status().path == "plain"
    assert "lacks avx2" in engine.status().fallbacks["compiling"]
    torch.testing.assert_close(logprobs(*engine.step(step)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("demand", ["deterministic", "require_fast_paths"])
def test_an_old_processor_meets_no_demand(tiny, without_avx2, demand):
    with pytest.raises(StartupError, match=f"--{demand.replace('_', '-')} .* lacks avx2"):
        boot(tiny, **{demand: True})


@pytest.mark.parametrize(("kernel", "cause"), [("PRODUCT", "product"), ("ATTENTION", "attention")])
def test_a_wrong_kernel_is_not_used(tiny, monkeypatch, kernel, cause):
    monkeypatch.setattr(getattr(kernels, kernel), "run", lambda task, **_: task.out.values.zero_())
    monkeypatch.setattr(check, "check_kernels", check.check_kernels.__wrapped__)
    status = boot(tiny).status()
    assert status.path == "plain" and cause in status.fallbacks["compiling"]
