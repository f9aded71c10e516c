"""oneDNN's products, which the other tests' matrices are too small to take."""

import pytest
import torch
from torch import nn

from engine_worker.torch_engine.families.from_transformers import products
from tests.engine_worker.torch_engine.agreement import assert_matches
from tests.engine_worker.torch_engine.driving import boot, chunk, prompt, stage_files
from tests.support.families import save_family

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def row_counts(monkeypatch):
    """Of the products that oneDNN is given, whatever the processor and the matrix."""
    assert products._product_works()
    counts = set()
    usual = products._product
    monkeypatch.setattr(products, "_is_amd", lambda: True)
    monkeypatch.setattr(products, "_LEAST_VALUES", 0)
    monkeypatch.setattr(
        products, "_product", lambda rows, *others: counts.add(len(rows)) or usual(rows, *others)
    )
    return counts


@torch.inference_mode()
def test_any_number_of_rows_is_padded_to_one_of_a_few(row_counts):
    linear = nn.Linear(24, 40)
    inputs = [torch.randn(1, 24, count).mT for count in [*range(50), 1050, 1536]]
    expected = list(map(linear, inputs))
    products.use_faster_products([linear])
    torch.testing.assert_close(list(map(linear, inputs)), expected)
    assert row_counts - {0} == {1, 2, 4, 8, 16, 32, 48, 64, 512}


def test_a_model_takes_them_and_follows_a_commit(tmp_path, row_counts):
    old, new = (save_family(tmp_path / str(seed), "qwen3_5_text", seed) for seed in range(2))
    engine = boot(old)
    stage_files(engine, new).commit()
    tokens = prompt(20)
    assert_matches(new, tokens, *engine.step([chunk(tokens, [0, 1])]))
    assert 32 in row_counts
