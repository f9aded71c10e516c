"""A fleet's intent and history on disk, for a Redis that keeps nothing itself."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

import orjson

from readiness.records import (
    FormatError,
    Intent,
    PastUpdate,
    as_json,
    parse_intent,
    parse_past_update,
)

FORMAT = 1


@dataclass(frozen=True, slots=True)
class State:
    intent: Intent
    history: tuple[PastUpdate, ...]  # the newest first

    @property
    def is_untouched(self) -> bool:
        """Whether a fleet that started from nothing would be the same."""
        weights = self.intent.weights
        is_as_booted = not weights.sources and weights.version == Intent().weights.version
        return is_as_booted and not (self.intent.pause or self.intent.update or self.history)


def read_state(path: Path) -> State | None:
    """None if there is no such file. Raises FormatError or OSError."""
    try:
        stored = orjson.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise FormatError(f"{path} has format {stored['format']}; this release reads {FORMAT}")
        history = [parse_past_update(orjson.dumps(entry)) for entry in stored["history"]]
        return State(parse_intent(stored["intent"]), tuple(history))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} is damaged") from error


def write_state(path: Path, state: State) -> None:
    """Returns once it, or a later state, is on the disk. Raises FormatError or OSError."""
    if state.is_untouched and not path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # each of a gateway's processes writes
        stored = read_state(path)
        if not stored or stored.intent.epoch <= state.intent.epoch:
            replace_file(path, _encode(state))


def _encode(state: State) -> bytes:
    return orjson.dumps(
        {
            "format": FORMAT,
            "intent": orjson.Fragment(as_json(state.intent)),
            "history": [orjson.Fragment(as_json(entry)) for entry in state.history],
        }
    )


def replace_file(path: Path, content: bytes) -> None:
    """A crash at any point leaves the old file or the new one."""
    new = path.with_suffix(".new")
    with new.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
