"""/status, laid out for a terminal.

rich would read a version such as "[b]v1" as markup, so every string is wrapped in Text.
"""

from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

# Each column's heading, and its key in a worker's entry.
_TEXT_COLUMNS = {"worker": "id", "role": "role", "state": "state", "version": "weight_version"}
_NUMBER_COLUMNS = {
    "running": "running",
    "waiting": "waiting",
    "blocks": "kv_blocks_used",
    "prefilled": "prefilled_tokens",
    "generated": "generated_tokens",
}


def status_table(status: dict[str, Any]) -> Group:
    notes = progress_lines(status)
    for worker in status["workers"]:
        if worker["error"]:
            notes.append(f"{worker['id']}: {worker['error']}")
    note_lines = [Text(_printable(note)) for note in notes]
    return Group(_headline(status), _worker_table(status["workers"]), *note_lines)


def progress_lines(status: dict[str, Any]) -> list[str]:
    lines = []
    for worker in status["workers"]:
        staged = worker["staged"]
        if not staged:
            continue
        line = f"{worker['id']}: staged {staged['tensors']} of {staged['total']} tensors"
        if staged["done"]:
            line += ", ready"
        lines.append(line)
    return lines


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
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in _TEXT_COLUMNS:
        table.add_column(heading, overflow="fold")
    for heading in _NUMBER_COLUMNS:
        table.add_column(heading, justify="right")
    keys = [*_TEXT_COLUMNS.values(), *_NUMBER_COLUMNS.values()]
    for worker in workers:
        cells = [Text(_printable(worker[key])) for key in keys]
        table.add_row(*cells)
    return table


def _printable(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
