"""A gateway with one promise broken on purpose, to show that the checks notice.

Run as a module in place of the gateway's, with the name of a sabotage ahead of the usual arguments.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from gateway.cli.main import main
from gateway.dispatch.link import WorkerLink
from gateway.dispatch.request import LiveRequest
from readiness import rules
from tidegate.protocol.commands import Command, End

_LEAKED_BYTES = 32 << 10


def _drop_aborts() -> None:
    """Clients see their requests end, and the engine is never told."""
    send = WorkerLink.send

    def all_but_aborts(link: WorkerLink, command: Command) -> None:
        if not (isinstance(command, End) and command.reason == "abort"):
            send(link, command)

    patch.object(WorkerLink, "send", all_but_aborts).start()


def _stay_ready() -> None:
    """Pauses and updates happen, and the fleet goes on saying that it is ready."""
    why_unready = rules.why_unready
    patch.object(
        rules,
        "why_unready",
        lambda intent, *rest: why_unready(replace(intent, pause=None, update=None), *rest),
    ).start()


def _leak_memory() -> None:
    """Each request leaves something behind."""
    begin = LiveRequest.begin
    leaked = []

    def begin_and_leak(*arguments: Any, **options: Any) -> None:
        leaked.append(b"x" * _LEAKED_BYTES)
        begin(*arguments, **options)

    patch.object(LiveRequest, "begin", begin_and_leak).start()


SABOTAGES: dict[str, Callable[[], None]] = {
    "aborts": _drop_aborts,
    "withdrawal": _stay_ready,
    "memory": _leak_memory,
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    main()
