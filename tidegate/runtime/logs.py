"""One line per event. Values go in `extra={"fields": ...}` and are JSON-quoted, so text stays text."""

import logging
import sys
import time
from typing import Any

import orjson


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else None
        level, event = record.levelname.lower(), record.getMessage()
        if self._as_json:
            head = {
                "time": round(record.created, 3),
                "level": level,
                "process": self._process,
                "event": event,
            }
            return _quote({**head, **fields, **({"trace": trace} if trace else {})})
        words = [time.strftime("%H:%M:%S", time.localtime(record.created)), self._process]
        words += [event if level == "info" else f"{level}: {event}"]
        words += [f"{name}={_quote(value)}" for name, value in fields.items() if value is not None]
        return " ".join(words) + (f"\n{trace}" if trace else "")


def _quote(value: object) -> str:
    return orjson.dumps(value, default=str).decode()


def configure_logs(process: str, level: str, format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        _Formatter(process, format == "json" or (format == "auto" and not sys.stderr.isatty()))
    )
    # No line shows where it came from, so don't pay to find that out.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tidegate").setLevel(level.upper())
