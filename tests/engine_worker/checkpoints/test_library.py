"""A worker that computes nothing reads its files with transformers, and still loads no torch."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from loadtest.harness.processes import Process
from tests.engine_worker.backends.vllm.servers import Vllm
from tests.engine_worker.checkpoints.folders import with_config


@pytest.fixture(autouse=True)
def _started_afresh(monkeypatch):
    """The fork server has imports of its own."""
    monkeypatch.setattr(Process, "launch", subprocess.Popen)


def assert_no_torch_after_an_update(fleet, update):
    fleet.gateway.call("/update_weights_from_disk", {"model_path": str(update)})
    for server in (fleet.gateway, *fleet.workers):
        libraries = Path(f"/proc/{server.pid}/maps").read_text()
        assert "tokenizers" in libraries
        assert "libtorch" not in libraries
        assert all(map(json.loads, server.output().splitlines()))


def test_a_gateway_and_a_simulated_worker_load_no_torch(fleet, checkpoints):
    assert_no_torch_after_an_update(fleet.start(), checkpoints["v1"])


@pytest.mark.slow
def test_a_sidecar_loads_no_torch_even_for_a_family_that_is_not_native(fleet, tmp_path):
    family = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    fleet.model = with_config(fleet.model, tmp_path / "model", **family)
    update = with_config(fleet.model, tmp_path / "update", unsloth_version="2025.3.19")
    with contextlib.closing(Vllm(fleet.model, tmp_path / "vllm.log")) as vllm:
        fleet.start(engine="vllm", upstream=vllm.url, spool_dir=tmp_path / "spool")
        assert_no_torch_after_an_update(fleet, update)
