"""What a CUDA graph needs of a family's code, as far as the CPU can show it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.pool import small_pool
from tests.engine_worker.torch_engine.driving import boot, chunk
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
    model = boot(folder, dtype="bfloat16")._model
    pool = small_pool(model, blocks=2)
    batch = Batch.of([chunk([5, 6], [block], start=1) for block in range(2)])
    tokens = torch.from_numpy(batch.tokens)
    kernels = PlainExecutor(model, pool).kernels(batch)
    with torch.inference_mode(), Operators() as operators:
        model.logits(model.forward(tokens, None, kernels))
    return operators.names


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_decode_has_no_operator_that_would_wait_for_a_gpu(tmp_path, family):
    names = operators_of_a_decode(save_family(tmp_path, family))
    assert not names & WAITING
    assert ("_grouped_mm" in names) == ("num_experts_per_tok" in MAIN_FAMILIES[family])


def test_dynamic_rope_has_one(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    assert operators_of_a_decode(save_family(tmp_path, "granite", rope_parameters=rope)) & WAITING
