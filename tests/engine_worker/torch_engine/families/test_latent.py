"""Latent attention: what the pool holds, and both ways to attend to it."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels import latent, prefill
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.agreement import AgreesWithTransformers, assert_matches
from tests.engine_worker.torch_engine.driving import (
    boot,
    chunk,
    logprobs,
    prompt,
    reference,
    stage_files,
)
from tests.support.families import save_family

# No two widths are equal, so none can stand in for another.
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 16,
}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SETTINGS = {
    "deepseek_v3": LATENT | EXPERTS | {"rope_parameters": YARN},
    "deepseek_v2": LATENT | EXPERTS | {"q_lora_rank": None, "v_head_dim": 28},
}


@pytest.fixture(scope="module", params=SETTINGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(family), family, **SETTINGS[family])


@pytest.fixture(scope="module")
def engine(folder):
    return boot(folder)


class TestLatentAttention(AgreesWithTransformers):
    pass


def test_the_pool_holds_only_the_latents(engine):
    assert engine.needs.bytes_per_token == 2 * (24 + 8) * 4


@pytest.mark.parametrize("as_a_gpu", [False, True])
def test_a_long_chunk_expands_its_context_a_few_heads_at_a_time(
    folder, engine, monkeypatch, as_a_gpu
):
    monkeypatch.setattr(latent, "_ROWS_TO_EXPAND", 30)
    monkeypatch.setattr(latent, "_EXPANDED_VALUES", 3 * 70 * 20)
    monkeypatch.setattr(prefill.Prefill, "_is_on_cpu", not as_a_gpu)
    tokens = prompt(70)
    spans = [(0, 21), (21, 30), (30, 70)]
    results = [engine.step([chunk(tokens, range(5), *span)])[0] for span in spans]
    assert_matches(folder, tokens, *results)


@pytest.mark.parametrize("layer_has", [{}, {"window": 40, "softcap": 1.5, "has_sinks": True}])
@pytest.mark.parametrize("tokens_per_piece", [16, 512])
def test_decodes_give_what_an_expanded_prefill_gives(monkeypatch, layer_has, tokens_per_piece):
    monkeypatch.setattr(latent, "_TOKENS_PER_PIECE", tokens_per_piece)
    layer = LayerAttention(AttentionShape(4, 1, 32), 0.2, is_latent=True, **layer_has)
    model = SimpleNamespace(
        attention=(layer,), states=(), dtype=torch.float32, device=torch.device("cpu")
    )
    executor = PlainExecutor(model, small_pool(model, blocks=5))
    torch.manual_seed(0)
    queries, latents = torch.randn(70, 4, 12 + 8), torch.randn(70, 1, 24 + 8)
    matrices = torch.randn(4, 12 + 16, 24) / 4
    sinks = torch.linspace(-1, 3, 4) if layer.has_sinks else None

    def attend(spans):
        chunks = [chunk([0] * 70, [3, 0, 4, 1, 2], *span) for span in spans]
        kernels = executor.kernels(Batch.of(chunks))
        return kernels.attend_to_latents(0, queries, latents, matrices, sinks)

    torch.testing.assert_close(attend(pairwise(range(71))), attend([(0, 70)]))


def test_a_decode_expands_nothing_of_its_context(engine):
    def products_of_a_decode(length):
        tokens = prompt(length)
        engine.step([chunk(tokens, range(7), 0, length - 1)])
        with FlopCounterMode(display=False) as counter:
            engine.step([chunk(tokens, range(7), length - 1)])
        return counter.get_total_flops()

    per_token = (products_of_a_decode(110) - products_of_a_decode(10)) / 100
    layers, heads, row_width = 2, 4, 24 + 8
    assert per_token <= layers * heads * 2 * 2 * row_width


def test_a_decode_follows_a_commit(tmp_path, family, folder):
    new = save_family(tmp_path, family, seed=1, **SETTINGS[family])
    engine = boot(folder)
    stage_files(engine, new).commit()
    tokens = prompt(20)
    results = [engine.step([chunk(tokens, [0, 1], *span)])[0] for span in [(0, 19), (19, 20)]]
    assert_matches(new, tokens, *results)


def test_bfloat16_is_near(folder):
    engine = boot(folder, dtype="bfloat16")
    tokens = prompt(40)
    results = [engine.step([chunk(tokens, range(3), *span)])[0] for span in [(0, 9), (9, 40)]]
    assert torch.median((logprobs(*results) - reference(folder, tokens)).abs()) < 0.05
