"""What an operator is told on a node whose driver is too old for torch's CUDA."""

import pytest
import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import StartupError
from engine_worker.torch_engine import device

PROPRIETARY = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Jan 16 2024\n"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\n"


@pytest.mark.parametrize("line", [PROPRIETARY, OPEN])
@pytest.mark.parametrize(
    ("driver", "cuda", "is_too_old"),
    [("535.161.07", "13.0", True), ("535.161.07", "12.6", False), ("580.65", "13.0", False)],
)
def test_an_old_driver_is_named(tmp_path, monkeypatch, caplog, line, driver, cuda, is_too_old):
    (tmp_path / "version").write_text(line.format(driver) + "GCC version:  gcc version 12.3.0\n")
    monkeypatch.setattr(device, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    advice = f"driver is {driver}, but this torch is built for CUDA 13, which needs 580"

    with pytest.raises(StartupError, match="finds 0 CUDA devices") as caught:
        device.choose_device("cuda")
    assert (advice in str(caught.value)) == is_too_old
    assert device.choose_device("auto").type == "cpu"
    fallbacks = Fallbacks()
    device.note_unusable_gpu("auto", fallbacks)
    assert (advice in caplog.text) == is_too_old
    assert (advice in fallbacks.causes.get("device", "")) == is_too_old
