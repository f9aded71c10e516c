"""Judges the fleet: its readiness during pauses and updates, and its processes' logs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from loadtest.chaos.history import Breach, History, Period, Probe
from loadtest.chaos.logs import lives_of
from loadtest.harness.processes import Server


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
    for fault in history.faults_of("freeze-gateway", gateway):
        freeze = fault.period
        if freeze.began <= since <= freeze.ended:
            awake_at = max(awake_at, freeze.ended)
    return awake_at


def check_logs(history: History, launched: list[tuple[str, Server]]) -> Iterator[Breach]:
    """`launched` has every server that ran, with its name."""
    restarts: Counter[str] = Counter()
    for name, server in launched:
        log = server.log.name
        if "Traceback" in server.output():
            yield Breach("no crash", f"{log} has a traceback")
        for life in lives_of(server):
            restarts[name] += life.was_restarted
            epochs = [record["epoch"] for record in life.events("intent")]
            for earlier, later in pairwise(epochs):
                if later < earlier:
                    yield Breach("invariant 3", f"{log} went from epoch {earlier} to {later}")

    # A supervisor hides the exit of a child from everything but its log.
    for name, count in restarts.items():
        kills = len(history.faults_of("kill-gateway-child", name))
        if count > kills:
            yield Breach("no crash", f"{name} restarted {count} children after {kills} kills")
