"""What a CUDA graph needs of a family's code, as far as the CPU can show it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.engines.interface import EngineOptions
from engine_worker.torch_engine import cuda_startup
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import boot, boot_on_path, chunk
from tests.support.families import MAIN_FAMILIES, save_family

# These read a value on the host, make a tensor from one, or have a shape that depends on values.
WAITING = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "lift_fresh",
    "nonzero",
    "_unique2",
    "bincount",
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **named or {})


def operators_of_a_decode(folder):
    return decode(boot(folder, dtype="bfloat16")._model, rows=2)[0]


def decode(model, rows):
    """Its operators and its logits."""
    pool = small_pool(model, blocks=rows)
    batch = Batch.of([chunk([5, 6 + block], [block], start=1) for block in range(rows)])
    tokens = torch.from_numpy(batch.tokens)
    kernels = PlainExecutor(model, pool).kernels(batch)
    with torch.inference_mode(), Operators() as operators:
        logits = model.logits(model.forward(tokens, None, kernels))
    return operators.names, logits


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_decode_has_no_operator_that_would_wait_for_a_gpu(tmp_path, family):
    names = operators_of_a_decode(save_family(tmp_path, family))
    assert not names & WAITING
    assert ("_grouped_mm" in names) == ("num_experts_per_tok" in MAIN_FAMILIES[family])


def test_nor_has_one_that_records_its_experts(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")
    engine = boot(folder, dtype="bfloat16", enable_return_routed_experts=True)
    with torch.inference_mode():
        engine._recorder._fixed.zero_()
    assert not decode(engine._model, rows=2)[0] & WAITING
    assert engine._recorder._fixed[:2].any(2).all()


def test_dynamic_rope_has_one(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    assert operators_of_a_decode(save_family(tmp_path, "granite", rope_parameters=rope)) & WAITING


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_batched_experts_serve_a_few_rows_with_the_same_results(tmp_path, family):
    model = boot_on_path(save_family(tmp_path, family), "plain")._model
    _, expected = decode(model, rows=16)
    model.batch_experts_of_few_rows(most_bytes=1 << 30)
    names, found = decode(model, rows=16)
    assert not names & {*WAITING, "_grouped_mm"}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert "_grouped_mm" in decode(model, rows=17)[0]


@pytest.mark.parametrize(("rows_that_fit", "most_rows"), [(100, 16), (7, 4), (1, 1), (0, 0)])
def test_graphs_hold_as_many_rows_as_have_room_for_their_experts(
    tmp_path, monkeypatch, rows_that_fit, most_rows
):
    """As on a GPU whose grouped product waits."""
    graphs = pytest.importorskip("engine_worker.torch_engine.kernels.cuda.graphs")
    engine = boot_on_path(save_family(tmp_path, "qwen3_moe"), "plain")
    config = engine._model._decoder.config
    row_bytes = (
        config.num_experts_per_tok * 3 * config.hidden_size * config.moe_intermediate_size * 4
    )
    gpu_bytes = 64 * rows_that_fit * row_bytes
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, gpu_bytes))
    monkeypatch.setattr(
        graphs, "waits_for_the_gpu", lambda model, rows: "_grouped_mm" in decode(model, rows)[0]
    )
    fallbacks = Fallbacks()
    options = EngineOptions(max_model_len=16, max_num_seqs=256)
    plan = cuda_startup._plan_graphs(engine._model, options, fallbacks)
    assert plan.most_rows == most_rows
    assert plan.extra_bytes >= 2 * most_rows * row_bytes
    assert ("graphs" in fallbacks.causes) == (most_rows == 0)
