"""What this release makes of records that another one wrote."""

import json

import pytest

from readiness import rules
from readiness.changes import Snapshot, labels
from readiness.records import (
    Announced,
    BucketPart,
    CheckpointPart,
    ForeignPart,
    Intent,
    ListedPart,
    Model,
    PassthroughPart,
    Report,
    SharedMemoryPart,
    as_json,
    parse_intent,
    parse_part,
    parse_report,
    without_list,
)


def test_a_change_keeps_the_fields_that_it_does_not_know():
    later = json.loads(as_json(Intent(epoch=1, model=Model("m", "d"))))
    later["asleep"] = True
    later["weights"]["template"] = {"hash": 7}
    fleet = Snapshot(parse_intent(later), {}, now=0)
    written = json.loads(as_json(labels.relabel(fleet, "v2")))
    assert written == later | {"epoch": 2, "weights": later["weights"] | {"version": "v2"}}


def test_a_worker_in_an_unknown_state_is_not_serving():
    report = parse_report({"id": "w", "url": "", "state": "asleep", "epoch": 1})
    assert rules.why_unready(Intent(epoch=1, model=Model("m", "d")), [report]) == "stale_weights"


TENSORS = (Announced("w", "float32", (1,)),)
LIST = '"tensors":[{"name":"w","dtype":"float32","shape":[1],"checksum":null}]'
# Each kind, as 2a532b9 stores it whole, and as it stores it in an intent that leaves the list out.
STORED_PARTS = [
    (CheckpointPart("/a"), '{"path":"/a"}', None),
    (BucketPart(), '{"in_buckets":true}', None),
    (ListedPart(TENSORS), f"{{{LIST}}}", "{}"),
    (PassthroughPart("[]", TENSORS), f'{{{LIST},"raw":"[]"}}', '{"raw":"{}"}'),
    (
        ForeignPart("apart", TENSORS, "pp_0", sender=1),
        f'{{{LIST},"layout":"apart","group_name":"pp_0","sender":1}}',
        '{"layout":"apart","group_name":"pp_0","sender":1}',
    ),
    (ForeignPart("flat", needs_no_list=True), '{"layout":"flat","needs_no_list":true}', None),
    (
        SharedMemoryPart("flat", TENSORS, shared="[]"),
        f'{{{LIST},"layout":"flat","shared":"[]"}}',
        '{"layout":"flat"}',
    ),
    (
        SharedMemoryPart("flat", needs_no_list=True, shared="[]"),
        '{"layout":"flat","needs_no_list":true,"shared":"[]"}',
        None,
    ),
]


@pytest.mark.parametrize(("part", "whole", "in_the_intent"), STORED_PARTS)
def test_each_kind_of_part_keeps_its_stored_form(part, whole, in_the_intent):
    assert as_json(part).decode() == whole
    assert parse_part(whole.encode()) == part
    assert as_json(without_list(part)).decode() == (in_the_intent or whole)
    if in_the_intent:
        assert parse_part(in_the_intent.encode()).list_is_stored_apart

    later = json.loads(whole) | {"adapter": "a"}
    assert json.loads(as_json(parse_part(json.dumps(later).encode()))) == later


def test_a_report_opens_with_no_memory_and_with_a_field_that_has_gone():
    report = parse_report({"id": "w", "url": "", "memory": None, "old_gateway": True})
    assert report == Report("w", "")
