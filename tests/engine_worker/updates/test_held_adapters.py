"""What a worker makes live of the adapters that it has prepared, and when it lets them go."""

from engine_worker.updates.held_adapters import HeldAdapters, PreparedAdapter
from readiness.records import AdapterAttempt, AdapterId, AdapterLoad, Intent, Model

LOAD = AdapterLoad(id=5, name="a", source="folder")
ADAPTER = AdapterId("a", 5, "v", "right")
COMMITTED = Intent(model=Model("m", "d"), adapters=(ADAPTER,))


def holding(fingerprint):
    held = HeldAdapters(max_loras=8, max_rank=64)
    held.add(LOAD.id, PreparedAdapter(fingerprint, None, "weights", None))
    return held


def test_a_worker_that_a_load_did_not_wait_for_serves_only_what_the_others_read():
    held = holding("read later")
    assert held.settle(COMMITTED) == []
    assert held.still_wanted(COMMITTED) == [ADAPTER]


def test_its_failure_at_that_load_is_no_attempt_to_catch_up():
    held = HeldAdapters(max_loras=8, max_rank=64)
    held.add_failure(LOAD, AdapterAttempt(LOAD.id, error="the folder has gone"))
    held.settle(COMMITTED)
    report = held.report(COMMITTED)
    assert report.is_starting and not report.attempts


def test_an_adapter_is_kept_only_while_the_intent_has_it_or_its_load():
    held = holding("right")
    assert held.settle(Intent(adapter_loads=(LOAD,))) == []
    assert [adapter.weights for adapter in held.settle(COMMITTED)] == ["weights"]
    held.settle(Intent())
    assert not held.with_fingerprint("right")
