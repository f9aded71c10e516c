"""Which calls share a preparation, and which workers it waits for."""

from dataclasses import replace

import pytest

from readiness.changes import Snapshot, preparations
from readiness.records import Intent, Model, Report, UpdateProgress

PATHS = ("org/model",)
FLEET = Snapshot(Intent(epoch=1, model=Model("m", "d")), {"w": Report("w", "")}, 5)


@pytest.mark.parametrize("first", [None, "experiment"])
@pytest.mark.parametrize("second", [None, "experiment"])
def test_a_call_joins_only_a_preparation_of_the_revision_that_it_names(first, second):
    pinned = replace(preparations.begin(FLEET, PATHS, first), pinned=True, revision="1" * 40)
    begun = preparations.begin(replace(FLEET, preparation=pinned), PATHS, second)
    assert (begun is pinned) == (first == second)


DONE = {"preparing": UpdateProgress(FLEET.now, fingerprint="f")}
CUT_OFF = {"cut_off": True}
STALE = {"state": "stale", "error": "why"}


@pytest.mark.parametrize(
    ("workers", "complete"),
    [
        ([DONE, {}], False),
        ([DONE, CUT_OFF], True),
        ([DONE, STALE], True),
        ([STALE], True),  # only an update can help it
        ([STALE | {"unreachable": True}], False),  # as every worker is when it has just joined
        ([CUT_OFF, CUT_OFF], False),
        ([DONE | {"role": "prefill"}, CUT_OFF], False),
    ],
)
def test_a_worker_is_left_out_only_if_it_cannot_prepare_and_is_not_needed(workers, complete):
    reports = {str(id): Report(str(id), "", **fields) for id, fields in enumerate(workers)}
    fleet = replace(FLEET, reports=reports)
    assert preparations.is_complete(fleet, preparations.begin(FLEET, PATHS)) == complete
