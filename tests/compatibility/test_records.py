"""`helm upgrade` and `helm rollback` hand each release the records that the other one stored."""

import dataclasses
import json
from pathlib import Path

import pytest

from loadtest.harness.processes import RedisServer
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from readiness.records import Report, as_json, parse_intent, parse_report
from tests.readiness.test_records import STORED_PARTS
from tests.support.calls import complete

# Format 1. A release that gains a field adds it here, and never edits what is there.
GOLDEN_PATH = Path(__file__).with_name("golden_records.json")
GOLDEN = json.loads(GOLDEN_PATH.read_text())
BOTH_WAYS = pytest.mark.parametrize(("writer", "reader"), [("old", "new"), ("new", "old")])

# Stores the golden records if it is given their path, and prints what Redis then holds.
USE_STORE = """
import asyncio, json, sys, redis.asyncio
from readiness.records import as_json, parse_intent, parse_report
from readiness.rules import Write
from readiness.store import Store

async def main(url, path=None):
    store = Store(redis.asyncio.from_url(url, protocol=2), "f")
    if path:
        golden = json.load(open(path, encoding="utf-8"))
        assert await store.write(Write("", parse_intent(golden["intent"]), recovering_until=77))
        revision = (await store.read()).revision
        report = parse_report(golden["report"])
        write = Write(revision, report=report, lease_until=2**45, may_join=True, ready_until=2**44)
        assert await store.write(write)
    fleet = await store.read()
    records = {"intent": fleet.intent, "report": fleet.reports["w1"]}
    print(json.dumps({
        **{name: json.loads(as_json(record)) for name, record in records.items()},
        "times": [fleet.leases, fleet.ready_until, fleet.recovering_until],
    }))

asyncio.run(main(*sys.argv[1:]))
"""

# What a release makes of a report.
READ_REPORT = """
import json, sys
from readiness.records import parse_report

report = parse_report(json.loads(sys.argv[1]))
print(json.dumps([report.update_format, report.can_prepare, report.can_drain, bool(report.memory)]))
"""

# How a release stores each of some parts, whole and in an intent that leaves the list out.
STORE_PARTS = """
import json, sys
from readiness.records import as_json, parse_part

pairs = [(part, part.placeholder()) for part in map(parse_part, sys.argv[1:])]
print(json.dumps([[as_json(form).decode() for form in forms] for forms in pairs]))
"""


def fields_left_at_default(record):
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if value == field.default:
            yield f"{type(record).__name__}.{field.name}"
        for item in value if isinstance(value, tuple) else [value]:
            if dataclasses.is_dataclass(item):
                yield from fields_left_at_default(item)


def holds(record, expected):
    """Whether `record` has every field of `expected`, with its value. It may have more."""
    if isinstance(expected, dict):
        return all(
            name in record and holds(record[name], value) for name, value in expected.items()
        )
    if isinstance(expected, list):
        return len(record) == len(expected) and all(map(holds, record, expected))
    return record == expected


def test_golden_records_set_every_field():
    assert list(fields_left_at_default(parse_intent(GOLDEN["intent"]))) == ["Intent.format"]
    constants = ["Report.update_format", "Report.can_drain", "Report.can_prepare"]
    assert list(fields_left_at_default(parse_report(GOLDEN["report"]))) == constants


def test_the_last_releases_own_golden_records_survive_a_rewrite(release):
    golden = json.loads((release.source / "tests/compatibility" / GOLDEN_PATH.name).read_text())
    assert holds(json.loads(as_json(parse_intent(golden["intent"]))), golden["intent"])
    assert holds(json.loads(as_json(parse_report(golden["report"]))), golden["report"])


def test_the_last_release_takes_any_worker_for_one_that_can_do_all_that_it_asks(release):
    stored = as_json(Report("w", "")).decode()
    assert release.evaluate(READ_REPORT, stored) == [2, True, True, True]


def test_the_last_release_stores_each_kind_of_part_as_this_one_does(release):
    expected = [[whole, short or whole] for _, whole, short in STORED_PARTS]
    assert release.evaluate(STORE_PARTS, *(whole for whole, _ in expected)) == expected


@BOTH_WAYS
def test_stored_records_open_whole(versions, tmp_path, writer, reader):
    server = RedisServer(tmp_path)
    try:
        written = versions[writer].evaluate(USE_STORE, server.url, GOLDEN_PATH)
        read = versions[reader].evaluate(USE_STORE, server.url)
    finally:
        server.kill()
    assert read == written
    assert read == GOLDEN | {"times": [{"w1": 2**45}, 2**44, 77]}


@BOTH_WAYS
def test_a_pause_and_an_update_outlast_the_replacement_of_every_process(
    versions, fleet, checkpoints, writer, reader
):
    fleet.common["lease"] = 1.5
    environment = versions[writer].environment
    fleet.start(environment=environment, gateway={"environment": environment})
    update = {"model_path": str(checkpoints["v1"]), "weight_version": "v1"}
    fleet.gateway.call("/update_weights_from_disk", update)
    fleet.gateway.call("/pause", mode="keep")
    fleet.gateway.kill()
    fleet.workers[0].kill()

    fleet.common["fresh_redis"] = False
    worker = fleet.add_worker(environment=versions[reader].environment)
    gateway = fleet.add_gateway(environment=versions[reader].environment)
    wait_for(
        lambda: worker.get("/ready").is_success and gateway.reason() == "paused",
        describe=fleet.logs,
    )
    gateway.call("/resume")
    fleet.wait_ready(1)
    spans = [{"version": "v1", "start": 0, "end": 8}]
    choice = complete(gateway)
    assert choice["weight_versions"] == spans
    assert choice["token_ids"] == expected_tokens([5, 6, 7], spans, checkpoints)
