"""How a split's users are divided, and how copies of the table meet."""

import itertools

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.api.splits.file import read_table, write_table
from gateway.api.splits.table import SLOTS, SplitTable, parse_table
from readiness.records import FormatError

weights = st.dictionaries(
    st.sampled_from("abcd"), st.sampled_from([0, 1e-9, 0.3, 5, 20, 95, 1e9]), min_size=1
).filter(lambda each: any(each.values()))


def owners(table):
    """Each slot's side."""
    found = [
        (slot, side.model)
        for side in table.live["r"].sides
        for start, end in side.slots
        for slot in range(start, end)
    ]
    assert sorted(slot for slot, _ in found) == list(range(SLOTS))
    return dict(found)


def shares(table):
    return {side.model: side.share for side in table.live["r"].sides}


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(weights, min_size=2, max_size=4))
def test_users_move_only_from_sides_that_shrink_to_sides_that_grow(changes):
    table = SplitTable().with_weights("r", changes[0], now=1)
    for wanted in changes[1:]:
        before, table = table, table.with_weights("r", wanted, now=1)
        old, new = shares(before), shares(table)
        for model, weight in wanted.items():
            assert new[model] == pytest.approx(weight / sum(wanted.values()), abs=4 / SLOTS)
            assert (new[model] > 0) == (weight > 0)
        had = owners(before)
        for left, joined in {(had[slot], model) for slot, model in owners(table).items()}:
            if left != joined:
                assert new.get(left, 0) < old[left]
                assert new[joined] > old.get(joined, 0)


@pytest.mark.parametrize("new", ["a", "z"])
def test_the_way_back_leaves_the_first_users_on_the_canary(new):
    table = first = SplitTable().with_weights("r", {"old": 95, new: 5}, now=1)
    for share in (20, 100, 50, 5):
        table = table.with_weights("r", {new: share, "old": 100 - share}, now=1)
    assert owners(table) == owners(first)


def test_copies_agree_in_whatever_order_they_meet_and_a_deletion_lasts():
    made = SplitTable().with_weights("gone", {"a": 1}, now=100)
    # The last has a clock that is behind.
    copies = [
        made,
        made.with_weights("tie", {"a": 1}, now=200),
        made.with_weights("tie", {"b": 1}, now=200),
        made.with_weights("gone", {}, now=50),
    ]
    results = set()
    for order in itertools.permutations(copies):
        table = SplitTable()
        for copy in order:
            table = table.merged(parse_table(copy.encoded, "a copy"))
        assert list(table.live) == ["tie"]
        results.add(table.digest)
    assert len(results) == 1


def test_the_stored_form_stays_readable_and_keeps_a_later_releases_fields():
    side = {"model": "a", "weight": 1, "slots": [[0, 10000]]}
    routes = [
        {"name": "chat", "epoch": 5, "sides": [side], "later": True},
        {"name": "deleted", "epoch": 6, "sides": []},
    ]
    table = parse_table(orjson.dumps({"format": 1, "routes": routes}), "Redis")
    assert list(table.live) == ["chat"]
    changed = table.with_weights("other", {"a": 1}, now=7)
    other = {"name": "other", "epoch": 7, "sides": [side]}
    assert orjson.loads(changed.encoded) == {"format": 1, "routes": [*routes, other]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"format": 2}', "has format 2"), (b"", "is damaged"), (b'{"format": 1}', "is damaged")],
)
def test_a_file_that_cant_be_read_is_named_and_not_written_over(tmp_path, content, cause):
    path = tmp_path / "state.routes.json"
    path.write_bytes(content)
    with pytest.raises(FormatError, match=f"{path} {cause}"):
        write_table(path, SplitTable().with_weights("r", {"a": 1}, now=1))
    assert path.read_bytes() == content


def test_a_process_that_is_behind_undoes_nothing_in_the_file(tmp_path):
    path = tmp_path / "state.routes.json"
    made = SplitTable().with_weights("r", {"a": 1}, now=1)
    write_table(path, made.with_weights("r", {}, now=2))
    write_table(path, made)
    assert not read_table(path).live
