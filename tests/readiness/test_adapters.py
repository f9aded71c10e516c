"""The limit on a fleet's adapters, and what becomes of them when two pasts meet."""

from dataclasses import replace

import pytest

from readiness.changes import Snapshot, adapters, recovery, updates
from readiness.records import AdapterId, AdapterLoad, AdapterReport, Intent, Model, Report
from readiness.refusals import Impossible

MODEL = Model("m", "d")
WORKERS = {"w": Report("w", "", adapters=AdapterReport(8, 64))}


def intent_with(epoch, **generations):
    loaded = tuple(AdapterId(name, id, f"v{id}", f"f{id}") for name, id in generations.items())
    return Intent(epoch=epoch, model=MODEL, adapters=loaded, adapters_epoch=epoch)


def begin(intent, name):
    load = AdapterLoad(name=name, source="folder")
    return adapters.begin_load(Snapshot(intent, WORKERS, 0), load, 1000, may_replace=True)


def test_open_loads_count_towards_the_limit_and_a_name_in_use_does_not():
    all_but_one = {f"a{id}": id for id in range(1, adapters.MOST_ADAPTERS)}
    full = begin(intent_with(1000, **all_but_one), "last")
    with pytest.raises(Impossible, match="256 adapters"):
        begin(full, "more")
    assert len(begin(begin(full, "a1"), "last").adapter_loads) == 2


def test_a_change_on_top_of_the_past_brings_no_older_generation_back():
    known = intent_with(20, a=18, b=5)
    old_load = AdapterLoad(id=10, name="a", source="folder")
    fork = replace(intent_with(30, a=4, b=5, c=29), adapter_loads=(old_load,))
    assert recovery.is_behind(fork, known)

    restored = recovery.restore(Snapshot(fork, {}, 40), known)
    assert restored.adapters == intent_with(0, a=18, b=5, c=29).adapters
    assert not restored.adapter_loads
    assert not recovery.undoes(restored, known) and not recovery.undoes(restored, fork)


def test_another_model_cannot_claim_a_fleet_that_has_loaded_adapters():
    fleet = Snapshot(intent_with(5, a=4), {}, 9)
    assert updates.claim_fleet(fleet, Model("m", "other"), "other").model == MODEL
