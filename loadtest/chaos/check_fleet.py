"""Judges the fleet: its readiness against the pauses and updates in force, and its processes' logs."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from loadtest.chaos.history import Breach, History, Period, Probe
from loadtest.chaos.stack import GATEWAYS, Stack


def check_readiness(
    history: History, cut_off: Mapping[str, list[Period]], lease: float
) -> Iterator[Breach]:
    """`cut_off` is when each gateway was without Redis."""

    def may_lag(probe: Probe, hold: Period) -> bool:
        """Without Redis a gateway lags until a link brings the intent, for which it gets one lease awake."""
        start = Period(hold.began, hold.began)
        thaws = [
            fault.period.ended
            for fault in history.faults
            if (fault.kind, fault.target) == ("freeze-gateway", probe.source)
            and fault.period.contains(start)
        ]
        without_redis = any(
            period.overlaps(probe.period) for period in cut_off.get(probe.source, ())
        )
        return without_redis and probe.period.began < max([hold.began, *thaws]) + lease

    ready = [probe for probe in history.probes if probe.ready]
    for name, hold in history.holds.items():
        for probe in ready:
            if hold.contains(probe.period) and not may_lag(probe, hold):
                when = f"{probe.period.began:.2f} s"
                yield Breach("invariant 1", f"at {when}, {probe.source} said ready during {name}")


def check_logs(stack: Stack) -> Iterator[Breach]:
    for _, server in stack.launched:
        if "Traceback" in server.output():
            yield Breach("no crash", f"{server.log.name} has a traceback")
        for earlier, later in pairwise(line["epoch"] for line in server.events("intent")):
            if later < earlier:
                yield Breach(
                    "invariant 3", f"{server.log.name} went from epoch {earlier} to {later}"
                )


def periods_without_redis(stack: Stack, history: History) -> dict[str, list[Period]]:
    periods: dict[str, list[Period]] = {name: [] for name in GATEWAYS}
    for name, server in stack.launched:
        if name in GATEWAYS:
            found = [line["time"] for line in server.events("Redis is reachable again")]
            for line in server.events("Redis is unreachable"):
                until = next((at for at in found if at >= line["time"]), server.log.stat().st_mtime)
                periods[name].append(
                    Period(history.from_wall(line["time"]), history.from_wall(until))
                )
    return periods


def moves_by_request(stack: Stack) -> dict[str, int]:
    return {
        line["request_id"]: line["moves"]
        for _, server in stack.launched
        for line in server.events("request")
    }
