"""Lazy lists are encoded as the lists that they stand for, wherever the pieces fall."""

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.lazy_json import LazyList, encode, encode_in_pieces

values = st.recursive(
    st.none() | st.text("[],\0a"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("[]\0"), inner),
)


def lazily(value, items_per_piece):
    if isinstance(value, list):
        return LazyList((lazily(item, items_per_piece) for item in value), items_per_piece)
    if isinstance(value, dict):
        return {key: lazily(item, items_per_piece) for key, item in value.items()}
    return value


@settings(derandomize=True, deadline=None, database=None)
@given(values, st.integers(1, 3))
def test_both_encodings_give_the_plain_values_bytes(value, items_per_piece):
    assert encode(lazily(value, items_per_piece)) == orjson.dumps(value)
    assert b"".join(encode_in_pieces(lazily(value, items_per_piece))) == orjson.dumps(value)
