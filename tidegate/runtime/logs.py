"""One line per event.

Values go in `extra={"fields": ...}`. They are quoted as JSON, so no text can forge a line.
"""

import logging
import sys
import time
from typing import Any

import orjson


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else None
        level = record.levelname.lower()
        event = record.getMessage()
        if self._as_json:
            entry = {
                "time": round(record.created, 3),
                "level": level,
                "process": self._process,
                "event": event,
                **fields,
            }
            if trace:
                entry["trace"] = trace
            return _quote(entry)

        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        headline = event if level == "info" else f"{level}: {event}"
        values = [f"{name}={_quote(value)}" for name, value in fields.items() if value is not None]
        line = " ".join([clock, self._process, headline, *values])
        return f"{line}\n{trace}" if trace else line


def _quote(value: object) -> str:
    return orjson.dumps(value, default=str).decode()


def configure_logs(process: str, level: str, format: str) -> None:
    as_json = format == "json" or (format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process, as_json))
    # By default, logging looks up the thread, process and source line of every record. Our lines
    # show none of them, so that work is turned off.
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
    logging._srcfile = None
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tidegate").setLevel(level.upper())
