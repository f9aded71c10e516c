"""Long operators are cut into short ones with the same results."""

import pytest
import torch
import torch.nn.functional as F

from engine_worker.torch_engine.families.from_transformers import piecewise
from engine_worker.torch_engine.families.from_transformers.piecewise import Piecewise
from tidegate.runtime.threads import start_thread

_draws = torch.Generator().manual_seed(0)
QUERY, KEY, VALUE = torch.randn(3, 2, 4, 10, 8, generator=_draws)
SCORES = torch.randn(2, 4, 10, 10, generator=_draws)
ATTEND = F.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("operator", "arguments", "options", "cuts"),
    [
        (F.linear, (QUERY, KEY[0, 0], SCORES[0, 0, 0]), {}, 20),
        (ATTEND, (QUERY, KEY, VALUE), {"scale": 0.3}, 6),
        (ATTEND, (QUERY, KEY, VALUE, SCORES), {}, 6),
        (ATTEND, (QUERY, KEY, VALUE), {"attn_mask": SCORES[:, :1, :1] > -1}, 6),
        (ATTEND, (QUERY, KEY, VALUE), {"attn_mask": SCORES[0, 0] > -1}, 6),
        (ATTEND, (QUERY, KEY[:, :2], VALUE[:, :2]), {"enable_gqa": True}, 6),
        (ATTEND, (QUERY, KEY, VALUE), {"is_causal": True}, 0),
    ],
)
def test_an_operator_in_pieces_gives_its_own_result(
    monkeypatch, operator, arguments, options, cuts
):
    monkeypatch.setattr(piecewise, "_MOST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(piecewise, "_FEWEST_ROWS", 4)
    work = Piecewise(lambda: operator(*arguments, **options))
    stops = 0
    while (found := work.advance(lambda: True)) is None:
        stops += 1
    assert stops == cuts
    torch.testing.assert_close(found, operator(*arguments, **options))


def test_work_is_abandoned_although_its_way_out_calls_torch():
    def with_no_gradient():
        with torch.no_grad():
            for _ in range(100):
                torch.zeros(1)

    work = Piecewise(with_no_gradient)
    for _ in range(50):
        work.advance(lambda: True)
    start_thread(work.abandon).result(timeout=10)
