"""A gateway with one promise broken on purpose, to show that the checks notice.

Run as a module in place of the gateway's, with the name of a sabotage ahead of the usual arguments.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

from gateway.api.fleet import Fleet
from gateway.cli.main import main
from gateway.dispatch.link import WorkerLink
from readiness import rules
from readiness.records import Intent
from tidegate.protocol.commands import Command, End

_LEAKED_BYTES = 2 << 20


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
    """Each change of the intent leaves something behind. Every round has at least one."""
    on_intent = Fleet.on_intent
    leaked = []

    def leak_on_intent(fleet: Fleet, intent: Intent) -> None:
        leaked.append(b"x" * _LEAKED_BYTES)
        on_intent(fleet, intent)

    patch.object(Fleet, "on_intent", leak_on_intent).start()


SABOTAGES: dict[str, Callable[[], None]] = {
    "aborts": _drop_aborts,
    "withdrawal": _stay_ready,
    "memory": _leak_memory,
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop(1)]()
    main()
