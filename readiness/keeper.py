"""A gateway's copy of what Redis may lose: the history, and under `serve` the state file."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from readiness.changes import Snapshot
from readiness.records import FormatError, Intent, PastUpdate
from readiness.state_file import State, read_state, write_state
from readiness.store import HISTORY_LENGTH, Store

log = logging.getLogger("tidegate.fleet")


class Keeper:
    def __init__(self, store: Store, state_file: Path | None) -> None:
        self.error: str | None = None  # why the state file is out of date
        self._store = store
        self._state_file = state_file
        saved = read_state(state_file) if state_file else None
        self._history = saved.history if saved else ()
        self._history_read_for: object = None
        self._written: object = None

    async def keep(self, fleet: Snapshot) -> None:
        """Raises only if Redis fails."""
        intent = fleet.intent
        # Whatever adds to the history, or loses it, changes one of these.
        of_weights = (intent.weights, intent.outcome, fleet.preparation)
        marks = (*of_weights, intent.adapters_epoch, fleet.recovering_until)
        if marks != self._history_read_for and await self._merge_history():
            self._history_read_for = marks
        if self._state_file:
            await self._write(self._state_file, State(intent, self._history))

    async def _merge_history(self) -> bool:
        """Whether Redis now has every entry that we know."""
        stored = await self._store.read_history()
        is_full = len(stored) >= HISTORY_LENGTH
        lost = [] if is_full else [entry for entry in self._history if entry not in stored]
        if not lost:
            self._history = tuple(stored)
            return True
        merged = sorted([*stored, *lost], key=_ended_at, reverse=True)
        self._history = tuple(merged[:HISTORY_LENGTH])
        return await self._store.restore_history(self._history, stored_length=len(stored))

    async def _write(self, path: Path, state: State) -> None:
        content = (_without_progress(state.intent), state.history)
        if content == self._written:
            return
        try:
            await asyncio.to_thread(write_state, path, state)
        except (OSError, FormatError) as error:
            if not self.error:
                log.error("can't write the state", extra={"fields": {"cause": str(error)}})
            self.error = f"can't write {path}: {error}"
        else:
            self._written = content
            self.error = None


def _ended_at(entry: PastUpdate) -> int:
    return entry.began_at + entry.preparing_ms + entry.updating_ms


def _without_progress(intent: Intent) -> tuple[Intent, int | None]:
    """A restart rolls the open update back, so its parts are not worth a write each.

    Nor is the beginning of a load, which has promised nothing yet.
    """
    update_id = intent.update.id if intent.update else None
    without_loads = replace(intent, adapter_loads=(), adapters_epoch=0, awaited_epoch=0)
    return replace(without_loads, epoch=0, update=None), update_id
