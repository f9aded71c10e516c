"""A run's figures and breaches, for a file and for the terminal."""

from collections import Counter
from collections.abc import Mapping

from loadtest.chaos.history import Breach, History, Json

_EXAMPLES = 5


def summarise(history: History, moves: Mapping[str, int], breaches: list[Breach]) -> Json:
    exchanges = history.exchanges
    outputs = [output for exchange in exchanges for output in exchange.outputs]
    by_promise: dict[str, list[str]] = {}
    for breach in breaches:
        by_promise.setdefault(breach.promise, []).append(breach.detail)
    return {
        "seconds": round(max(probe.period.ended for probe in history.probes)),
        "requests sent": len(exchanges),
        "requests accepted": history.accepted(),
        "endings": dict(Counter(exchange.ending or "open" for exchange in exchanges)),
        "finish reasons": dict(Counter(finish for output in outputs for finish in output.finishes)),
        "tokens checked": sum(len(output.tokens) for output in outputs),
        "requests that changed workers": sum(map(bool, moves.values())),
        "choices that crossed a commit": sum(len(output.spans or ()) > 1 for output in outputs),
        "readiness probes": len(history.probes),
        "probes within a pause or update": sum(
            any(hold.contains(probe.period) for hold in history.holds.values())
            for probe in history.probes
        ),
        "audits": len(history.audits),
        "faults": len(history.faults),
        "faults by kind": dict(sorted(Counter(fault.kind for fault in history.faults).items())),
        "fault log": [
            f"{fault.period.began:.2f} to {fault.period.ended:.2f} s: {fault.kind} {fault.target}".strip()
            for fault in history.faults
        ],
        "breaches": dict(sorted(by_promise.items())),
    }


def show(summary: Json) -> None:
    for name, value in summary.items():
        if isinstance(value, int):
            print(f"{name}: {value:,}")
        elif name not in ("fault log", "breaches"):
            print(f"{name}: {', '.join(f'{key} {count:,}' for key, count in value.items())}")
    for promise, details in summary["breaches"].items():
        print(f"\nBREACH of {promise} ({len(details):,}):", *details[:_EXAMPLES], sep="\n  ")
    print("\nFAILED" if summary["breaches"] else "\nPASSED")
