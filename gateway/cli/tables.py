"""/status, laid out for a terminal. Everything goes through Text, so that no label is read as markup."""

from typing import Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

_WORDS = {"worker": "id", "role": "role", "state": "state", "version": "weight_version"}
_NUMBERS = {
    "running": "running",
    "waiting": "waiting",
    "blocks": "kv_blocks_used",
    "prefilled": "prefilled_tokens",
    "generated": "generated_tokens",
}


def status_table(status: dict[str, Any]) -> Group:
    verdict = (
        ("ready", "bold green")
        if status["ready"]
        else (f"not ready: {status['reason']}", "bold red")
    )
    facts = [f"model {status['model'] or '-'}", f"weights {_printable(status['weight_version'])}"]
    facts += [f"pause {status['pause']}"] if status["pause"] else []
    facts += [] if status["redis_up"] else ["Redis is down"]
    columns = [Column(name, overflow="fold") for name in _WORDS] + [
        Column(name, justify="right") for name in _NUMBERS
    ]
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for worker in status["workers"]:
        table.add_row(
            *(Text(_printable(worker[key])) for key in [*_WORDS.values(), *_NUMBERS.values()])
        )
    errors = [
        f"{worker['id']}: {worker['error']}" for worker in status["workers"] if worker["error"]
    ]
    notes = [Text(_printable(line)) for line in progress_lines(status) + errors]
    return Group(Text.assemble(verdict, "  ", "  ".join(facts)), table, *notes)


def progress_lines(status: dict[str, Any]) -> list[str]:
    return [
        f"{worker['id']}: staged {staged['tensors']} of {staged['total']} tensors"
        + (", ready" if staged["done"] else "")
        for worker in status["workers"]
        if (staged := worker["staged"])
    ]


def _printable(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)
