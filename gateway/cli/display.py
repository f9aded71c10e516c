"""/status, the routes and the history, laid out for a terminal.

rich would read a version such as "[b]v1" as markup, so every string is wrapped in Text.
"""

from datetime import UTC, datetime
from typing import Any

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from readiness.rules import WAYS_OUT_OF_STALE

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
    fleets = _several_fleets(status) if "fleets" in status else _fleet_table(status)
    routes = status.get("routes")
    return Group(fleets, Text(), routes_table(routes)) if routes else fleets


def routes_table(routes: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("route", "model", "share", "state"):
        table.add_column(heading, overflow="fold")
    for each in routes:
        for side in sorted(each["sides"], key=lambda side: -side["share"]):
            share = f"{100 * side['share']:g}%"
            cells = (each["name"], side["model"], share, side["state"].replace("_", " "))
            table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _several_fleets(status: dict[str, Any]) -> Group:
    parts: list[Text | Group] = []
    for name, fleet in status["fleets"].items():
        parts += [Text(), Text(f"fleet {printable(name)}", style="bold"), _fleet_table(fleet)]
    for name, fleets in status["conflicts"].items():
        conflict = f"{name!r} is claimed by the fleets {' and '.join(fleets)}"
        parts += [Text(), Text(printable(conflict), style="bold red")]
    return Group(*parts[1:])


def _fleet_table(status: dict[str, Any]) -> Group:
    notes = _fleet_lines(status) + _preparation_lines(status) + progress_lines(status)
    notes += _adapter_lines(status)
    for worker in status["workers"]:
        if worker["error"]:
            notes.append(f"{worker['id']}: {worker['error']}")
        for feature, cause in worker.get("engine", {}).get("fallbacks", {}).items():
            notes.append(f"{worker['id']} runs without {feature}: {cause}")
    if status["reason"] == "stale_weights":
        notes.append(WAYS_OUT_OF_STALE)
    note_lines = [Text(printable(note)) for note in notes]
    tables = [_worker_table(status["workers"])]
    if status.get("adapters"):
        tables.append(_adapter_table(status["adapters"]))
    return Group(_headline(status), *tables, *note_lines)


def progress_lines(status: dict[str, Any]) -> list[str]:
    lines = []
    for worker in status.get("workers", ()):  # several fleets' status has none of its own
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
        table.add_row(*(Text(printable(cell)) for cell in cells))
        if update["message"]:
            causes.append(Text(printable(f"{update['began_at']}: {update['message']}")))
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
    if status.get("redis_error"):
        lines.append(f"Redis: {status['redis_error']}")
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
    facts = [f"model {status['model'] or '-'}", f"weights {printable(status['weight_version'])}"]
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
        cells = [Text(printable(entry[key])) for key in keys]
        table.add_row(*cells)
    return table


def _adapter_table(adapters: list[dict[str, Any]]) -> Table:
    table = _table("adapter", "version", "from", "workers")
    for adapter in adapters:
        source = _source([adapter["source"] or "a push"], adapter["revision"])
        cells = [adapter["name"], adapter["weight_version"], source, adapter["workers"]]
        table.add_row(*(Text(printable(cell)) for cell in cells))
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


def printable(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
