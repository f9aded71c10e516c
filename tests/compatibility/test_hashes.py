"""Two hashes are part of the stored format: a model's digest, and its weights' fingerprint.

A worker with another digest exits, and an update with two fingerprints is rolled back.
"""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine_worker.backends.digest import model_digest, sidecar_form
from engine_worker.backends.stepped.architecture import read_architecture
from engine_worker.backends.vllm.spool import index_checkpoint
from engine_worker.checkpoints.config import ARCHITECTURES, parse_config, read_raw_config
from engine_worker.checkpoints.tokenizer import read_text_settings
from loadtest.harness.waiting import wait_for
from tests.compatibility.golden_hashes import CHECKPOINTS, write_files
from tidegate.runtime.worker_settings import WorkerSettings

# Computed by 2a532b9's code. No later code may write this file.
GOLDEN_DIGESTS = json.loads(Path(__file__).with_name("golden_hashes.json").read_text())

# The digest covers this file's very text, so no library may write it.
TOKENIZER = (
    '{"version": "1.0", "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}}'
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 32},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_scaling": YARN, "rms_norm_eps": 1e-5},
}


def write_fixed_checkpoint(folder, family):
    """The same bytes with any release of any library."""
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 128,
        "rope_theta": 5000.0,
        **FAMILIES[family],
    }
    tensors = {}
    for name, shape in parse_config(config).tensor_shapes().items():
        values = (np.arange(math.prod(shape)) + len(name)) % 17 / 64
        tensors[name] = values.reshape(shape).astype("<f2" if "mlp" in name else "<f4")
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(TOKENIZER)
    return folder


@pytest.mark.parametrize(
    ("engine", "family", "digest", "fingerprint"),
    [
        ("torch", "llama", "69e6277a5853727f", "b3bb824603136483e1d5931d1c99457e"),
        ("torch", "mistral", "34f179dcdc315a75", "46e8706c177a9dd8fe84c21f9f5c522e"),
        ("torch", "qwen2", "b4183aabebcc7925", "e39171e517a3c299219818bef851aeb2"),
        ("torch", "qwen3", "8ae29b6f844a567a", "02190fd6098803da91f6e74b20d7f8cf"),
        ("simulated", "llama", "48669a0da192fa60", "ea7338211d6ea5d5fbbf1b554bc9bade"),
    ],
)
def test_a_worker_records_the_released_hashes(fleet, engine, family, digest, fingerprint):
    checkpoint = write_fixed_checkpoint(fleet.folder / "model", family)
    fleet.add_worker(checkpoint, engine=engine, device="cpu", kv_cache_memory="1MiB")
    intent = wait_for(fleet.intent, 120, fleet.logs)
    assert (intent["model"]["digest"], intent["weights"]["fingerprint"]) == (digest, fingerprint)


def test_the_vllm_sidecar_gives_boot_files_the_released_fingerprint(tmp_path):
    _, fingerprint = index_checkpoint(write_fixed_checkpoint(tmp_path / "model", "llama"))
    assert fingerprint == "63b652965618724908ca4f2512963767"


def digest_of(folder, worker):
    tokenizer_json = read_text_settings(folder).files.tokenizer_json
    if worker == "vllm":
        return model_digest(sidecar_form(read_raw_config(folder)), tokenizer_json, "vllm")
    settings = WorkerSettings(
        engine="simulated" if worker == "simulated" else "torch",
        model_impl="transformers" if worker == "transformers" else "auto",
    )
    architecture = read_architecture(folder, settings, untie=worker == "untied")
    return model_digest(architecture.for_digest, tokenizer_json, settings.engine)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_kind_of_worker_gives_a_checkpoint_its_released_digest(tmp_path, name):
    write_files(tmp_path, CHECKPOINTS[name])
    golden = GOLDEN_DIGESTS[name]
    assert {worker: digest_of(tmp_path, worker) for worker in golden} == golden
