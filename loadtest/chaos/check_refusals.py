"""Judges each 503: some fault of that moment must be a reason for it."""

from collections.abc import Iterator

import orjson

from loadtest.chaos.history import Breach, Exchange, History

_PAUSES = {"pause-abort", "pause-wait", "pause-keep", "pause-and-leave", "update-paused"}
_UPDATES = {
    "update",
    "update-in-steps",
    "update-and-leave",
    "update-cancelled",
    "update-bad",
    "update-two-trainers",
    "update-push",
    "update-push-killed",
}
# A killed child is not among these, since its sibling takes every new request.
_GATEWAY_OUTAGES = {"kill-gateway", "term-gateway", "freeze-gateway"}

# The faults that explain a gateway's 503, by its code. No queue can fill at this load, and some
# worker is always left, so "overloaded" has none and the outage of a worker explains nothing.
_REASONS_BY_CODE = {
    "pausing": _PAUSES,
    "paused": _PAUSES,
    "resuming": _PAUSES,
    "draining": {"term-gateway"},
    "no_workers": _GATEWAY_OUTAGES,  # a gateway that was just started or thawed has no links yet
    "updating": _GATEWAY_OUTAGES,  # the same, while an update is open; an update alone refuses none
}


def check_refusals(history: History, lease: float) -> Iterator[Breach]:
    for exchange in history.exchanges:
        if exchange.ending != "refused":
            continue
        reasons = _possible_reasons(exchange)
        faults = (fault for fault in history.faults if fault.kind in reasons)
        if not any(fault.felt(lease).overlaps(exchange.period) for fault in faults):
            where = f"{exchange.id} on {exchange.gateway}, {exchange.period}"
            yield Breach("no needless 503", f"{where}: {exchange.detail!r}")


def _possible_reasons(exchange: Exchange) -> set[str]:
    is_from_gateway = exchange.detail.startswith("{")
    if is_from_gateway:
        code = orjson.loads(exchange.detail)["error"]["code"]
        return _REASONS_BY_CODE.get(code, set())
    # HAProxy has found no gateway. Only the clients' listener follows the fleet's readiness.
    if exchange.request.trainer:
        return _GATEWAY_OUTAGES
    return _GATEWAY_OUTAGES | _PAUSES | _UPDATES
