"""Taking a worker out of routing, and putting it back."""

from readiness.changes.snapshot import Snapshot
from readiness.records import Intent
from readiness.refusals import Conflict, UnknownWorker


def drain_worker(fleet: Snapshot, worker: str) -> Intent:
    _check_member(fleet, worker)
    if worker in fleet.intent.drained:
        return fleet.intent
    if _is_last_decoder(fleet, worker):
        raise Conflict(f"worker {worker} is the last that serves; pause the fleet instead")
    still_there = [id for id in fleet.intent.drained if id in fleet.reports]
    return fleet.changed(drained=(*still_there, worker))


def undrain_worker(fleet: Snapshot, worker: str) -> Intent:
    if worker not in fleet.intent.drained:
        _check_member(fleet, worker)
        return fleet.intent
    return fleet.changed(drained=tuple(id for id in fleet.intent.drained if id != worker))


def _is_last_decoder(fleet: Snapshot, worker: str) -> bool:
    """A stale worker counts while none serves, as after a sleep: it will once it has weights."""
    in_routing = [
        report
        for id, report in fleet.reports.items()
        if report.role != "prefill"
        and report.state != "draining"
        and id not in fleet.intent.drained
    ]
    serving = [report for report in in_routing if report.state == "serving"]
    return [report.id for report in serving or in_routing] == [worker]


def _check_member(fleet: Snapshot, worker: str) -> None:
    if worker not in fleet.reports:
        raise UnknownWorker(f"the fleet has no worker {worker!r}; `tidegate status` lists them")
