"""One line per event.

Values go in `extra={"fields": ...}`. They are quoted as JSON, so no text can forge a line.
"""

import logging
import sys
import time
from contextvars import ContextVar
from typing import Any

import orjson

from tidegate.runtime.episode_ids import without_episode_ids
from tidegate.runtime.stderr import stderr

# Set for the tasks that follow one of several fleets.
logged_fleet: ContextVar[str | None] = ContextVar("logged_fleet", default=None)


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool, own_fields: dict[str, Any]) -> None:
        super().__init__()
        self._process = process
        self._own_fields = own_fields
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        if fleet := logged_fleet.get():
            fields = {"fleet": fleet, **fields}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        level = record.levelname.lower()
        return self.line(record.created, level, record.getMessage(), fields, trace)

    def line(
        self, at: float, level: str, event: str, fields: dict[str, Any], trace: str | None = None
    ) -> str:
        if self._own_fields:
            fields = self._own_fields | fields
        if self._as_json:
            entry = {
                "time": round(at, 3),
                "level": level,
                "process": self._process,
                "event": event,
                **fields,
            }
            if trace:
                entry["trace"] = trace
            return without_episode_ids(_quote(entry))

        clock = time.strftime("%H:%M:%S", time.localtime(at))
        headline = event if level == "info" else f"{level}: {event}"
        values = [f"{name}={_quote(value)}" for name, value in fields.items() if value is not None]
        line = " ".join([clock, self._process, headline, *values])
        return without_episode_ids(f"{line}\n{trace}" if trace else line)


class _Handler(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        """Skips the base class's lock and filters. The writer has a lock of its own."""
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception as error:
            # A value that can't be shown must not fail the work that logged it.
            line = self.format(_warning("can't format a log line", of=record.msg, cause=error))
        stderr.write(line)

    def flush(self) -> None:
        """The logging module calls this when the interpreter exits."""
        stderr.flush()

    def report_drops(self, lines: int) -> None:
        self.emit(_warning("dropped log lines", lines=lines))


_handler = _Handler()


def _warning(event: str, **values: object) -> logging.LogRecord:
    fields = {name: each if isinstance(each, int) else repr(each) for name, each in values.items()}
    return logging.makeLogRecord({"levelname": "WARNING", "msg": event, "fields": fields})


def _quote(value: object) -> str:
    return orjson.dumps(value, default=str).decode()


def log_often(logger: logging.Logger, event: str, fields: dict[str, Any]) -> None:
    """The same line as `logger.info` gives, at half the cost. It is for one line per request."""
    if not logger.isEnabledFor(logging.INFO):
        return
    if isinstance(_handler.formatter, _Formatter):
        try:
            stderr.write(_handler.formatter.line(time.time(), "info", event, fields))
            return
        except orjson.JSONEncodeError:
            pass  # the usual way reports it
    logger.info(event, extra={"fields": fields})


def configure_logs(process: str, level: str, format: str, **own_fields: object) -> None:
    """Those of `own_fields` that are not None go on every line."""
    own_fields = {name: value for name, value in own_fields.items() if value is not None}
    as_json = format == "json" or (format == "auto" and not sys.stderr.isatty())
    _handler.setFormatter(_Formatter(process, as_json, own_fields))
    stderr.on_recovery = _handler.report_drops
    # Python would write a library's warnings to standard error itself, and wait for the reader.
    logging.captureWarnings(True)
    # By default, logging looks up the thread, process and source line of every record. Our lines
    # show none of them, so that work is turned off.
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
    logging._srcfile = None
    logging.basicConfig(handlers=[_handler], level=logging.WARNING, force=True)
    logging.getLogger("tidegate").setLevel(level.upper())
