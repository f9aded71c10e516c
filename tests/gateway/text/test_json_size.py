"""A JSON text's values are counted exactly, whatever its strings hold."""

import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from gateway.text import json_size

texts = st.text('{}[]"\\:, aé', max_size=6)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
)


def counts(value):
    """Its containers and its strings."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    items = [*value, *value.values()] if isinstance(value, dict) else value
    below = [counts(item) for item in items]
    return 1 + sum(each[0] for each in below), sum(each[1] for each in below)


@given(values, st.integers(1, 9))
def test_the_limits_are_exact(value, chunk):
    def excess(containers, strings):
        limits = {"MOST_CONTAINERS": containers, "MOST_STRINGS": strings, "_CHUNK_BYTES": chunk}
        with patch.multiple(json_size, **limits):
            return json_size.excess_of(json.dumps(value).encode())

    containers, strings = counts(value)
    assert excess(containers, strings) is None
    assert "objects and arrays" in excess(containers - 1, strings)
    assert "strings and keys" in excess(containers, strings - 1)
