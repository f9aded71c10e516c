"""How many tokens published shapes hold on a GPU and on a small machine. No weights are needed."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from engine_worker.engines.interface import EngineOptions, StartupError
from engine_worker.torch_engine import budget
from engine_worker.torch_engine.device import GIB
from engine_worker.torch_engine.families.from_transformers.attention_probe import probe_attention
from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention, StateShape
from engine_worker.torch_engine.pool import memory_needs
from tests.support.families import tiny_config, tiny_model

OPTIONS = EngineOptions(max_model_len=262_144)
# The 31B model has these six layers ten times over.
GEMMA_4_ATTENTION = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
GEMMA_4_WIDTHS = {"hidden_size": 5376, "intermediate_size": 21_504, "vocab_size": 262_144}


def described(attention, states=(), dtype=torch.bfloat16, device="cuda"):
    return SimpleNamespace(
        attention=attention, states=states, dtype=dtype, device=torch.device(device)
    )


def qwen3_5(state_heads, periods, kv_heads, **options):
    """Three gated delta nets to one layer of attention."""
    attention = (LayerAttention(AttentionShape(8, kv_heads, 256), 1.0),) * periods
    states = (StateShape((state_heads, 128, 128), torch.float32),) * 3 * periods
    return described(attention, states, **options)


def budget_on_80_gib(monkeypatch, model, weight_bytes):
    used = weight_bytes + 4 * GIB  # for the largest step
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 * GIB - used, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: used)
    return budget.device_budget(model, OPTIONS)


@torch.inference_mode()
def test_gemma_4_31b_on_80_gib(monkeypatch):
    narrow = tiny_model("gemma4_text", hidden_size=4, **GEMMA_4_ATTENTION)
    model = described(probe_attention(narrow.model, torch.device("cpu")) * 10)
    config = tiny_config("gemma4_text", **GEMMA_4_ATTENTION | GEMMA_4_WIDTHS)
    shapes = EmptyModel(json.loads(config.to_json_string())).tensor_shapes()
    weights = sum(
        math.prod(shape) * (10 if ".layers." in name else 1) for name, shape in shapes.items()
    )
    assert round(weights / 1e9) == 31
    spare = budget_on_80_gib(monkeypatch, model, 2 * weights)

    # If each of the 60 layers took the most heads and the widest, and kept every block:
    assert round(spare / (60 * 2 * 16 * 512 * 2), -2) == 5100
    plan = budget.plan_pool(model, OPTIONS, spare)
    assert plan.size(memory_needs(model, OPTIONS.max_model_len)) <= spare
    assert plan.longest_context > 105_000
    assert plan.tokens_that_fit(16_384) > 73_000
    assert plan.tokens_that_fit(512) > 11_000


def test_a_27b_recurrent_model_on_80_gib_has_a_whole_context_and_a_batch(monkeypatch):
    model = qwen3_5(state_heads=48, periods=16, kv_heads=4)
    plan = budget.plan_pool(model, OPTIONS, budget_on_80_gib(monkeypatch, model, 50 * GIB))
    assert plan.longest_context > 250_000
    assert plan.most_running(OPTIONS.max_num_seqs) >= 57


def test_a_small_recurrent_model_on_a_machine_of_4_gib(monkeypatch):
    monkeypatch.setattr(budget, "host_memory", lambda: 4 * GIB)
    model = qwen3_5(state_heads=16, periods=6, kv_heads=2, dtype=torch.float32, device="cpu")
    plan = budget.plan_pool(model, OPTIONS, budget.host_budget(model, OPTIONS))
    assert plan.size(memory_needs(model, OPTIONS.max_model_len)) <= GIB
    assert plan.longest_context > 40_000
    assert plan.most_running(OPTIONS.max_num_seqs) >= 28


def test_the_plain_path_leaves_space_for_four_copies_of_the_largest_layer():
    narrow, wide = (LayerAttention(AttentionShape(8, heads, 128), 1.0) for heads in (1, 4))
    model = described((narrow,) * 12 + (wide,))
    assert budget.less_gathered_copies(model, OPTIONS, 2 * GIB) == GIB


def test_too_small_a_pool_is_told_the_least_that_works():
    model = qwen3_5(state_heads=16, periods=6, kv_heads=2)
    with pytest.raises(StartupError, match="recurrent states; --kv-cache-memory must be") as error:
        budget.plan_pool(model, OPTIONS, 1 << 20)
    least = int(str(error.value).split()[-1])
    assert budget.plan_pool(model, OPTIONS, least).longest_context == 16
