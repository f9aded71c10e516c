"""Judges each 503: some fault of that moment must be a reason for it."""

from collections.abc import Iterator

import orjson

from loadtest.chaos.history import Breach, Exchange, History
from loadtest.chaos.stack import GATEWAYS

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
_RESTARTS = {"kill-gateway", "term-gateway"}
_FREEZE = {"freeze-gateway"}
# HAProxy rides out the commit of a rollout or a swap, unless one of these delays it for a lease.
_DELAYS_OF_A_COMMIT = {
    "kill-worker",
    "freeze-worker",
    "restart-redis",
    "restore-redis",
    "failover-redis",
}

# The faults that explain a gateway's 503, by its code. No queue can fill at this load, and some
# worker is always left, so "overloaded" has none and the outage of a worker explains nothing.
_REASONS_BY_CODE = {
    "pausing": _PAUSES,
    "paused": _PAUSES,
    "resuming": _PAUSES,
    "draining": {"term-gateway"},
    "no_workers": _RESTARTS,  # a gateway that was just started has no links yet
    "updating": _RESTARTS,  # the same, while an update is open; an update alone refuses none
    "starting": _RESTARTS,  # the same, in its first lease, once it has learnt the model
}


def check_refusals(history: History, lease: float) -> Iterator[Breach]:
    def explains(kinds: set[str], gateway: str | None, exchange: Exchange) -> bool:
        """A fault of one gateway says nothing of the other."""
        return any(
            fault.kind in kinds
            and (fault.target not in GATEWAYS or fault.target == gateway)
            and fault.felt(lease).overlaps(exchange.period)
            for fault in history.faults
        )

    def is_explained(exchange: Exchange) -> bool:
        is_from_gateway = exchange.detail.startswith("{")
        if is_from_gateway:
            kinds = _REASONS_BY_CODE.get(orjson.loads(exchange.detail)["error"]["code"], set())
            return explains(kinds, exchange.gateway, exchange)
        # HAProxy has found no gateway. Only the clients' listener follows the fleet's readiness.
        kinds = _RESTARTS | _FREEZE
        if not exchange.request.trainer:
            kinds |= _PAUSES | _UPDATES
            if explains(_DELAYS_OF_A_COMMIT, None, exchange):
                kinds |= {"rollout", "adapter-swap"}
        return all(explains(kinds, gateway, exchange) for gateway in GATEWAYS)

    for exchange in history.exchanges:
        if exchange.ending == "refused" and not is_explained(exchange):
            where = f"{exchange.id} on {exchange.gateway}, {exchange.period}"
            yield Breach("no needless 503", f"{where}: {exchange.detail!r}")
