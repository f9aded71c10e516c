"""/status, the history and `serve`'s banner, laid out for a terminal.

rich would read a version such as "[b]v1" as markup, so every string is wrapped in Text.
"""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from gateway.callers import Keys
from readiness.changes import Snapshot
from readiness.changes.adapters import why_lost
from readiness.records import Intent
from readiness.rules import WAYS_OUT_OF_STALE, can_decode

# Each column's heading, and its key in a worker's entry.
_TEXT_COLUMNS = {
    "worker": "id",
    "role": "role",
    "state": "state",
    "version": "weight_version",
    "path": "path",
}
_NUMBER_COLUMNS = {
    "running": "running",
    "waiting": "waiting",
    "blocks": "kv_blocks_used",
    "prefilled": "prefilled_tokens",
    "generated": "generated_tokens",
}
_HISTORY_COLUMNS = ("version", "tensors", "from", "by", "preparing", "updating", "result")


def table_console() -> Console:
    console = Console()
    if not console.is_terminal:
        # rich would assume 80 columns, and fold the rows that a script wants to read whole.
        console.width = 200
    return console


def status_table(status: dict[str, Any]) -> Group:
    notes = _fleet_lines(status) + _preparation_lines(status) + progress_lines(status)
    notes += _adapter_lines(status)
    for worker in status["workers"]:
        if worker["error"]:
            notes.append(f"{worker['id']}: {worker['error']}")
        for feature, cause in worker.get("engine", {}).get("fallbacks", {}).items():
            notes.append(f"{worker['id']} runs without {feature}: {cause}")
    if status["reason"] == "stale_weights":
        notes.append(WAYS_OUT_OF_STALE)
    note_lines = [Text(_printable(note)) for note in notes]
    tables = [_worker_table(status["workers"])]
    if status.get("adapters"):
        tables.append(_adapter_table(status["adapters"]))
    return Group(_headline(status), *tables, *note_lines)


def progress_lines(status: dict[str, Any]) -> list[str]:
    lines = []
    for worker in status["workers"]:
        for verb in ("prepared", "staged"):
            if progress := worker[verb]:
                count = f"{progress['tensors']} of {progress['total']} tensors"
                line = f"{worker['id']}: {verb} {count}"
                lines.append(f"{line}, ready" if progress["done"] else line)
    return lines


def history_table(updates: list[dict[str, Any]]) -> Group:
    has_adapters = any(update.get("adapter") for update in updates)
    table = _table("began", *(["adapter"] if has_adapters else []), *_HISTORY_COLUMNS)
    causes = []
    for update in updates:
        source = _source(update["sources"], update["revision"]) or "a push"
        cells = [
            update["began_at"],
            *([update.get("adapter")] if has_adapters else []),
            update["weight_version"],
            (update.get("fingerprint") or "-")[:8],
            None if update["result"] == "unloaded" else source,
            update.get("sent_by"),
            f"{update['preparing_seconds']:.2f} s",
            f"{update['updating_seconds']:.2f} s",
            update["result"] + (" (rollback)" if update["rollback"] else ""),
        ]
        table.add_row(*(Text(_printable(cell)) for cell in cells))
        if update["message"]:
            causes.append(Text(_printable(f"{update['began_at']}: {update['message']}")))
    return Group(table, *causes)


def _fleet_lines(status: dict[str, Any]) -> list[str]:
    """A gateway of 2a532b9 gives none of these."""
    lines = []
    if "weight_sources" in status:
        source = _source(status["weight_sources"], status["weight_revision"])
        lines.append(f"the weights are from {source or 'a push, and only in memory'}")
    if status.get("paused_at"):
        since = datetime.fromtimestamp(status["paused_at"], UTC).isoformat(timespec="seconds")
        lines.append(f"paused by {status['paused_by'] or 'an unnamed caller'} at {since}")
    if status.get("keys_error"):
        lines.append(f"the last good keys are still in force; keys file: {status['keys_error']}")
    if status.get("state_error"):
        lines.append(f"a restart would undo changes: {status['state_error']}")
    return lines


def _preparation_lines(status: dict[str, Any]) -> list[str]:
    preparation = status["preparation"]
    if not preparation:
        return []
    source = _source(preparation["sources"], preparation["revision"])
    facts = [f"preparation of {source}", preparation["state"], preparation["message"]]
    return [": ".join(filter(None, facts))]


def _source(paths: list[str], revision: str | None) -> str:
    joined = ", ".join(paths)
    return f"{joined}@{revision[:12]}" if revision else joined


def _headline(status: dict[str, Any]) -> Text:
    if status["ready"]:
        verdict = ("ready", "bold green")
    else:
        verdict = (f"not ready: {status['reason']}", "bold red")
    facts = [f"model {status['model'] or '-'}", f"weights {_printable(status['weight_version'])}"]
    if status["pause"]:
        facts.append(f"pause {status['pause']}")
    if not status["redis_up"]:
        facts.append("Redis is down")
    return Text.assemble(verdict, "  ", "  ".join(facts))


def _worker_table(workers: list[dict[str, Any]]) -> Table:
    table = _table(*_TEXT_COLUMNS)
    for heading in _NUMBER_COLUMNS:
        table.add_column(heading, justify="right")
    keys = [*_TEXT_COLUMNS.values(), *_NUMBER_COLUMNS.values()]
    for worker in workers:
        engine = worker.get("engine", {})
        entry = worker | {"path": engine.get("path") or engine.get("name")}
        cells = [Text(_printable(entry[key])) for key in keys]
        table.add_row(*cells)
    return table


def _adapter_table(adapters: list[dict[str, Any]]) -> Table:
    table = _table("adapter", "version", "from", "workers")
    for adapter in adapters:
        source = _source([adapter["source"] or "a push"], adapter["revision"])
        cells = [adapter["name"], adapter["weight_version"], source, adapter["workers"]]
        table.add_row(*(Text(_printable(cell)) for cell in cells))
    return table


def _adapter_lines(status: dict[str, Any]) -> list[str]:
    errors = [each["error"] for each in status.get("adapters", ()) if each["error"]]
    loads = [
        f"loading the adapter {load['name']} from {load['source'] or 'a push'}"
        for load in status.get("adapter_loads", ())
    ]
    return errors + loads


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def banner(url: str, model: str, fleet: Snapshot, keys: Keys, restored_from: Path | None) -> str:
    """What `tidegate serve` prints once its fleet is up."""
    lines = [f"Serving {model} at {url}/v1"]
    if keys.open_to_the_network:
        may = "use the model" if keys.has_admin else "use the model and control the fleet"
        lines.append(f"Anyone who can reach this port may {may}.")
    if restored_from:
        lines.append(f"This goes on from the state in {restored_from}; --fresh starts from MODEL.")
    lines += _banner_notes(fleet)
    shown = "\n".join(map(_printable, lines))
    return f"\n{shown}\n\n  {_curl(url, has_key=keys.guards_inference)}\n"


def _banner_notes(fleet: Snapshot) -> list[str]:
    """Whatever sets the fleet apart from a new one."""
    intent = fleet.intent
    weights = intent.weights
    notes = []
    if weights.generation or weights.sources or weights.version != Intent().weights.version:
        source = ", ".join(weights.sources_or_boot) or "a push"
        notes.append(f"Its weights are {weights.version}, from {source}.")
    if intent.previous_weights and intent.previous_weights.sources_or_boot:
        notes.append(f"`tidegate rollback` returns to {intent.previous_weights.version}.")
    for adapter in intent.adapters:
        lost = why_lost(adapter, fleet.reports.values())
        notes.append(lost or f"It has the adapter {adapter.name}, as {adapter.version}.")
    if intent.sleep:
        notes.append("It is NOT READY: it sleeps until POST /wake_up.")
    elif intent.pause:
        notes.append("It is NOT READY: it is paused until `tidegate resume`.")
    # A worker that only waits for its first link counts as stale too.
    reports = fleet.reports.values()
    causes = {report.error for report in reports if report.error}
    if causes and not any(can_decode(report) or report.unreachable for report in reports):
        notes.append(f"It is NOT READY (stale_weights): {min(causes)}.")
        notes.append(WAYS_OUT_OF_STALE)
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


def _printable(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
