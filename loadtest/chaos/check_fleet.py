"""Judges the fleet: its readiness during pauses and updates, and its processes' logs."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from loadtest.chaos.history import Breach, History, Period, Probe
from loadtest.chaos.stack import GATEWAYS, Stack


def check_readiness(
    history: History, without_redis: Mapping[str, list[Period]], lease: float
) -> Iterator[Breach]:
    """Nothing may say "ready" during a pause or an update. `without_redis` is by gateway."""

    def may_lag(probe: Probe, unready: Period) -> bool:
        # A gateway without Redis hears of a pause or an update only when a link brings the intent.
        # It gets one lease for that, counted from when it was first awake to hear it.
        outages = without_redis.get(probe.source, [])
        if not any(outage.overlaps(probe.period) for outage in outages):
            return False
        awake_at = _first_awake(history, probe.source, since=unready.began)
        return probe.period.began < awake_at + lease

    ready_probes = [probe for probe in history.probes if probe.ready]
    for cause, unready in history.unready_periods.items():
        for probe in ready_probes:
            if unready.contains(probe.period) and not may_lag(probe, unready):
                detail = f"at {probe.period.began:.2f} s, {probe.source} said ready during {cause}"
                yield Breach("invariant 1", detail)


def _first_awake(history: History, gateway: str, since: float) -> float:
    """`since` itself, or if the gateway was frozen then, the end of that freeze."""
    awake_at = since
    for freeze in history.fault_periods("freeze-gateway", gateway):
        if freeze.began <= since <= freeze.ended:
            awake_at = max(awake_at, freeze.ended)
    return awake_at


def check_logs(stack: Stack) -> Iterator[Breach]:
    for _, server in stack.launched:
        log = server.log.name
        if "Traceback" in server.output():
            yield Breach("no crash", f"{log} has a traceback")
        epochs = [record["epoch"] for record in server.events("intent")]
        for earlier, later in pairwise(epochs):
            if later < earlier:
                yield Breach("invariant 3", f"{log} went from epoch {earlier} to {later}")


def periods_without_redis(stack: Stack, history: History) -> dict[str, list[Period]]:
    """When each gateway could not reach Redis, by its own logs."""
    periods: dict[str, list[Period]] = {name: [] for name in GATEWAYS}
    for name, server in stack.launched:
        if name not in GATEWAYS:
            continue
        failures = server.events("Redis is unreachable") + server.events("Redis is unusable")
        losses = [record["time"] for record in failures]
        recoveries = [record["time"] for record in server.events("Redis is reachable again")]
        for lost_at in losses:
            later = [recovered_at for recovered_at in recoveries if recovered_at >= lost_at]
            # A gateway may end before Redis is back. Its outage then lasts as long as its log.
            until = later[0] if later else server.log.stat().st_mtime
            outage = Period(history.from_wall_clock(lost_at), history.from_wall_clock(until))
            periods[name].append(outage)
    return periods


def moves_by_request(stack: Stack) -> dict[str, int]:
    """How often each request changed workers, by its id."""
    moves = {}
    for _, server in stack.launched:
        for record in server.events("request"):
            moves[record["request_id"]] = record["moves"]
    return moves
