"""A run's figures and breaches, for a file and for the terminal."""

from collections import Counter

from loadtest.chaos.check_memory import long_lived
from loadtest.chaos.history import Breach, Exchange, Fault, History, Json

_EXAMPLES_SHOWN = 5
_LISTS = ("fault log", "own stalls", "failed pushes", "memory in MiB", "breaches")


def summarise(history: History, tokens_checked: int, breaches: list[Breach]) -> Json:
    outputs = []
    for exchange in history.exchanges:
        outputs += exchange.outputs
    finish_reasons: Counter[str] = Counter()
    for output in outputs:
        finish_reasons.update(output.finishes)
    endings = Counter(exchange.ending or "open" for exchange in history.exchanges)
    fault_kinds = Counter(fault.kind for fault in history.faults)
    return {
        "seconds": round(history.duration()),
        "requests sent": len(history.exchanges),
        "requests accepted": history.accepted(),
        "endings": dict(endings),
        "hostile requests": dict(history.hostile_endings),
        "finish reasons": dict(finish_reasons),
        "tokens received": sum(len(output.tokens) for output in outputs),
        "tokens checked": tokens_checked,
        "requests that changed workers": sum(each.moves > 0 for each in history.exchanges),
        "requests that changed queues": sum(each.requeues > 0 for each in history.exchanges),
        "choices that crossed a commit": sum(len(output.spans or ()) > 1 for output in outputs),
        "tokens of adapters": sum(map(_tokens_of_adapter, history.exchanges)),
        "readiness probes": len(history.probes),
        "probes within a pause or update": _probes_while_unready(history),
        "audits": len(history.audits),
        "processes checked for growth": len(long_lived(history)),
        "faults": len(history.faults),
        "faults by kind": dict(sorted(fault_kinds.items())),
        "fault log": [_describe(fault) for fault in history.faults],
        "own stalls": [str(stall) for stall in history.own_stalls],
        "failed pushes": history.failed_pushes,
        "memory in MiB": history.memory,
        "breaches": _details_by_promise(breaches),
    }


def _tokens_of_adapter(exchange: Exchange) -> int:
    return sum(len(output.tokens) for output in exchange.outputs) if exchange.request.adapter else 0


def _probes_while_unready(history: History) -> int:
    count = 0
    for probe in history.probes:
        if any(period.contains(probe.period) for period in history.unready_periods.values()):
            count += 1
    return count


def _describe(fault: Fault) -> str:
    return f"{fault.period}: {fault.kind} {fault.target}".strip()


def _details_by_promise(breaches: list[Breach]) -> dict[str, list[str]]:
    details: dict[str, list[str]] = {}
    for breach in breaches:
        details.setdefault(breach.promise, []).append(breach.detail)
    return dict(sorted(details.items()))


def show(summary: Json) -> None:
    for name, value in summary.items():
        if isinstance(value, int):
            print(f"{name}: {value:,}")
        elif name not in _LISTS:
            counts = ", ".join(f"{key} {count:,}" for key, count in value.items())
            print(f"{name}: {counts}")
    for promise, details in summary["breaches"].items():
        print(f"\nBREACH of {promise} ({len(details):,}):")
        for detail in details[:_EXAMPLES_SHOWN]:
            print(f"  {detail}")
    print("\nFAILED" if summary["breaches"] else "\nPASSED")
