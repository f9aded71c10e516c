"""What `tidegate serve` prints once its fleet is up."""

import shlex
from pathlib import Path

import orjson

from gateway.callers import Keys
from gateway.cli.tables import printable
from readiness import rules
from readiness.changes import Snapshot
from readiness.records import Intent


def banner(url: str, model: str, fleet: Snapshot, keys: Keys, restored_from: Path | None) -> str:
    lines = [f"Serving {model} at {url}/v1"]
    if keys.open_to_the_network:
        may = "use the model" if keys.has_admin else "use the model and control the fleet"
        lines.append(f"Anyone who can reach this port may {may}.")
    if restored_from:
        lines.append(f"This goes on from the state in {restored_from}; --fresh starts from MODEL.")
    lines += _notes(fleet)
    shown = "\n".join(map(printable, lines))
    return f"\n{shown}\n\n  {_curl(url, has_key=keys.guards_inference)}\n"


def _notes(fleet: Snapshot) -> list[str]:
    """Whatever sets the fleet apart from a new one."""
    intent = fleet.intent
    weights = intent.weights
    notes = []
    if weights.generation or weights.sources or weights.version != Intent().weights.version:
        source = ", ".join(weights.sources_or_boot) or "a push"
        notes.append(f"Its weights are {weights.version}, from {source}.")
    if intent.previous_weights and intent.previous_weights.sources_or_boot:
        notes.append(f"`tidegate rollback` returns to {intent.previous_weights.version}.")
    if intent.sleep:
        notes.append("It is NOT READY: it sleeps until POST /wake_up.")
    elif intent.pause:
        notes.append("It is NOT READY: it is paused until `tidegate resume`.")
    # A worker that only waits for its first link counts as stale too.
    reports = fleet.reports.values()
    causes = {report.error for report in reports if report.error}
    if causes and not any(rules.can_decode(report) or report.unreachable for report in reports):
        notes.append(f"It is NOT READY (stale_weights): {min(causes)}.")
        notes.append(rules.WAYS_OUT_OF_STALE)
    return notes


def _curl(url: str, *, has_key: bool) -> str:
    body = {
        "messages": [{"role": "user", "content": "Why are there tides?"}],
        "max_tokens": 64,
        "stream": True,
    }
    curl = f"curl -N {url}/v1/chat/completions -H 'Content-Type: application/json'"
    if has_key:
        curl += ' -H "Authorization: Bearer $TIDEGATE_API_KEY"'
    return f"{curl} -d {shlex.quote(orjson.dumps(body).decode())}"
