from tidegate.runtime.recent import Recent


def test_the_value_unused_for_longest_gives_way():
    recent = Recent(5, len)
    recent.keep("a", "xx")
    recent.keep("b", "yy")
    assert recent.keep("a", "other") == recent.get("a") == "xx"
    recent.keep("c", "zz")
    assert [recent.get(key) for key in "abc"] == ["xx", None, "zz"]
    assert recent.keep("d", "too long") == "too long"
    assert recent.get("d") is None
