import operator

import pytest
import torch
import torch.nn.functional as F

from engine_worker.torch_engine.compiled.matrices import PanelMatrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (64, 7), (130, 72), (200, 513)])
def test_a_product_is_right_and_a_row_has_the_same_bits_in_any_company(dtype, shape, threads):
    weight, bias, rows = random(*shape).to(dtype), random(shape[0]), random(140, shape[1], seed=1)
    matrix = PanelMatrix.taking(weight.clone())
    threads(1)
    whole = F.linear(rows, matrix, bias)
    expected = F.linear(rows.double(), weight.double(), bias.double())
    torch.testing.assert_close(whole.double(), expected, atol=2e-4, rtol=0)
    threads(3)
    for count in (0, 1, 2, 3, 4, 5, 6, 7, 67, 139):
        assert F.linear(rows[1 : 1 + count], matrix, bias).equal(whole[1 : 1 + count])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_is_widened_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    weight = values[values.isfinite()][:, None]
    matrix = PanelMatrix.taking(weight.clone())
    assert F.linear(torch.ones(1), matrix).equal(weight[:, 0].float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_other_torch_code_sees_a_float32_matrix(dtype):
    weight = random(70, 9).to(dtype)
    matrix = PanelMatrix.taking(weight.clone())
    numbers = torch.tensor([[69, 0], [64, 15]])
    assert (matrix.shape, matrix.dtype, len(matrix)) == ((70, 9), torch.float32, 70)
    assert F.embedding(numbers, matrix).equal(weight.float()[numbers])
    assert F.linear(random(2, 3, 9), weight=matrix).shape == (2, 3, 70)
    assert "in_float32" not in vars(matrix)

    assert matrix.T.equal(weight.float().T)
    assert torch.cat([matrix, matrix])[70:].equal(weight.float())
    assert matrix.as_given().dtype == dtype and matrix.as_given().equal(weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_expert_multiplies_its_own_rows(dtype, threads):
    threads(2)
    weights, rows = random(5, 70, 40).to(dtype), random(80, 40)
    stack = PanelMatrix.taking(weights.clone())
    ends = torch.tensor([0, 3, 3, 79, 80], dtype=torch.int32)
    product = F.grouped_mm(rows, stack.transpose(-2, -1), offs=ends)
    assert "in_float32" not in vars(stack)
    torch.testing.assert_close(product, F.grouped_mm(rows, weights.float().mT, offs=ends))
    assert stack.transpose(-2, -1)[3].equal(weights[3].float().T)
    assert stack.as_given().equal(weights)


WRITES = {
    "div_": lambda matrix: matrix.div_(2),
    "*=": lambda matrix: operator.imul(matrix, 2),
    "item": lambda matrix: operator.setitem(matrix, 0, 1),
    "data": lambda matrix: setattr(matrix, "data", random(70, 9)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_refused_and_not_lost(write):
    with pytest.raises(RuntimeError, match="can't change a matrix"):
        write(PanelMatrix.taking(random(70, 9)))


def test_wrong_shapes_raise_and_read_no_other_memory():
    matrix = PanelMatrix.taking(random(70, 9))
    with pytest.raises(ValueError, match=r"\(2, 8\) by \(70, 9\)"):
        F.linear(random(2, 8), matrix)
    with pytest.raises(ValueError, match="can't multiply"):
        F.linear(random(2, 9), matrix, random(69))
    for number in (-1, 70):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([number]), matrix)
