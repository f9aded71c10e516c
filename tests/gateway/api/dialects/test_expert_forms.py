"""Each form has the type that its readers demand, however many experts a model has."""

import numpy as np
import orjson
import pytest

from gateway.api.dialects.expert_forms import in_form
from gateway.text.events import Finish
from gateway.text.experts import RoutedExperts
from gateway.text.lazy_json import encode, encode_in_pieces
from tests.support.routed_experts import read_packed, read_sglangs, read_vllms
from tidegate.protocol.experts import ExpertShape

SHAPE = ExpertShape(layers=5, top_k=7, experts=512)


@pytest.mark.parametrize(
    ("form", "largest", "dtype"),
    [
        ("vllm", 255, "uint16"),
        ("sglang", 511, "int32"),
        ("skyrl", 255, "uint8"),
        ("skyrl", 256, "int16"),
        ("prime-rl", 255, "uint8"),
        ("prime-rl", 256, "uint16"),
    ],
)
def test_wide_ids_arrive_in_the_forms_own_type(form, largest, dtype):
    rows = np.random.default_rng(0).integers(0, 200, (5000, 5, 7)).astype(SHAPE.dtype)
    rows[-1, -1, -1] = largest
    experts = RoutedExperts(SHAPE, start=3, end=3)
    experts.begin_with([rows[:1].tobytes(), rows[1:11].tobytes()])
    experts.add(14, rows[11:].tobytes())
    finish = Finish("length", None, False, [], routed_experts=experts)

    whole = encode(in_form(form, finish))
    assert b"".join(encode_in_pieces(in_form(form, finish))) == whole
    readers = {"vllm": read_vllms, "sglang": lambda text: read_sglangs(text, 5, 7)}
    found = readers.get(form, read_packed)(orjson.loads(whole))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, rows)
