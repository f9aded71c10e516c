import math

import pytest
import torch

from engine_worker.checkpoints.config import EMBEDDING, read_config
from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.engine import TorchEngine
from engine_worker.torch_engine.sampling.penalties import Penalties
from engine_worker.torch_engine.sampling.sampler import NOT_FINITE
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import (
    boot,
    boot_on_path,
    chunk,
    logprobs,
    prompt,
    stage,
    tensors_of,
)

BLOCK_BYTES = 2 * 16 * 4 * 16 * 4  # layers, slots, key and value heads, head_dim, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "--device 'tpu'"),
        ({"device": "cuda:x"}, "--device 'cuda:x'"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"dtype": "int8"}, "--dtype 'int8'"),
        ({"kv_cache_memory": 100}, "less than one block"),
        ({"kv_cache_memory": 2**60}, "no memory"),
    ],
)
def test_bad_options_are_startup_errors(folder, options, message):
    with pytest.raises(StartupError, match=message):
        boot(folder, **options)


@pytest.mark.parametrize(("memory", "blocks"), [(None, 3 * 7), (5 * BLOCK_BYTES + 1, 5)])
def test_the_pool_is_as_large_as_asked_or_as_can_be_used(folder, memory, blocks):
    options = EngineOptions(
        max_model_len=100, max_num_seqs=3, device="cpu", kv_cache_memory=memory, threads=1
    )
    engine = TorchEngine(read_config(folder), options)
    stage(engine, tensors_of(folder)).commit()
    assert engine.start().blocks == blocks


@pytest.mark.parametrize(("overlap", "overlaps"), [("auto", False), ("on", True), ("off", False)])
@pytest.mark.parametrize("memory", [None, BLOCK_BYTES])
def test_the_cpu_overlaps_steps_only_if_asked(folder, overlap, overlaps, memory):
    assert boot(folder, overlap=overlap, kv_cache_memory=memory).overlaps == overlaps


def lose_the_tokens(batch, tokens):
    pass


def fail_to_carry(batch, tokens):
    if batch.carried:
        raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("fault", "warning"), [(lose_the_tokens, "other results"), (fail_to_carry, "planted")]
)
def test_steps_take_turns_if_overlapping_them_goes_wrong(
    folder, monkeypatch, caplog, fault, warning
):
    monkeypatch.setattr(Batch, "carry_into", fault)
    assert not boot(folder, overlap="on").overlaps
    assert warning in caplog.text


def test_steps_take_turns_if_a_penalty_misses_the_token_in_flight(folder, monkeypatch):
    assert boot(folder, overlap="on").overlaps
    monkeypatch.setattr(Penalties, "_carried", lambda *_: None)
    assert not boot(folder, overlap="on").overlaps


@pytest.mark.parametrize("path", ["compiled", "plain"])
def test_nans_stay_in_their_own_sequence_and_out_of_recycled_blocks(folder, path):
    engine, clean = boot_on_path(folder, path), boot_on_path(folder, path)
    embeddings = engine._parameters.live[EMBEDDING]
    of_token_0 = embeddings.panels[0, :, 0] if path == "compiled" else embeddings[0]
    of_token_0[:] = math.nan  # staging would refuse it
    first, second = ([token or 1 for token in prompt(length)] for length in (18, 29))
    steps = [
        [chunk(first, [0, 1], 0, 17), chunk(second, [2, 3], 0, 28), chunk([0] * 20, [4, 5], 0, 19)],
        [chunk(first, [0, 1], 17), chunk(second, [2, 3], 28), chunk([0] * 20, [4, 5], 19)],
    ]
    assert engine.step([chunk([0] * 96, range(6))])[0].error == NOT_FINITE
    for chunks in steps:
        *results, poisoned = engine.step(chunks)
        assert poisoned.error == NOT_FINITE
        torch.testing.assert_close(logprobs(*results), logprobs(*clean.step(chunks)[:2]))
