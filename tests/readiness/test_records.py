"""What this release makes of records that a later one wrote."""

import json

from readiness import changes, rules
from readiness.records import Intent, Model, as_json, parse_intent, parse_report


def test_a_change_keeps_the_fields_that_it_does_not_know():
    later = json.loads(as_json(Intent(epoch=1, model=Model("m", "d"))))
    later["asleep"] = True
    later["weights"]["template"] = {"hash": 7}
    fleet = changes.Snapshot(parse_intent(later), {}, now=0)
    written = json.loads(as_json(changes.relabel(fleet, "v2")))
    assert written == later | {"epoch": 2, "weights": later["weights"] | {"version": "v2"}}


def test_a_worker_in_an_unknown_state_is_not_serving():
    report = parse_report({"id": "w", "url": "", "state": "asleep", "epoch": 1})
    assert rules.why_unready(Intent(epoch=1, model=Model("m", "d")), [report]) == "stale_weights"
