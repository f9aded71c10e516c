"""A setting is declared once, as a dataclass field. Its flag, variable and help all come from that."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Parser = Callable[[str], Any]


def setting(default: T, help: str | None, parse: Parser = str, *, choices: Sequence[str] = ()) -> T:
    """A field with a flag. Without `help` it is internal, for `tidegate serve` to give its children."""
    return dataclasses.field(
        default=default, metadata={"help": help, "parse": parse, "choices": choices}
    )


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Parser:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise ValueError(
            f"expected {'a whole number' if kind is int else 'a number'} {bounds}, not {text!r}"
        )

    return parse


def size(text: str) -> int:
    """Bytes, from 1048576, 1Mi, 1MiB, 1M or 1MB; the last two are powers of ten."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"expected a size such as 512MiB or 2GB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"expected true or false, not {text!r}")
    return text.lower() in ("1", "true", "yes", "on")


def _fleet_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", text):
        raise ValueError(f"a fleet's name has letters, digits, '.', '_' and '-' only, not {text!r}")
    return text


count = number(int, 1)
seconds = number(float, 0)
timeout = number(float, 0.05)


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    """What gateways and workers have in common."""

    host: str = setting("127.0.0.1", "address to listen on")
    redis: str | None = setting(
        None, "Redis URL: redis://, rediss://, unix:// or redis+sentinel://"
    )
    redis_password: str | None = setting(None, "Redis password, where the URL has none")
    fleet: str = setting("default", "name of the fleet within Redis", _fleet_name)
    lease: float = setting(
        5.0, "seconds of silence after which a process counts as gone", number(float, 0.2)
    )
    worker_key: str | None = setting(None, "key that gateways and workers show to workers")
    insecure: bool = setting(
        False, "allow control and worker routes without a key beyond loopback", switch
    )
    drain_timeout: float = setting(
        300.0, "seconds that requests get to finish after SIGTERM", seconds
    )
    log_level: str = setting(
        "info", "least level to log", choices=("debug", "info", "warning", "error")
    )
    log_format: str = setting(
        "auto", "auto is text on a terminal, else JSON", choices=("auto", "json", "text")
    )
    listen_fd: int | None = setting(None, None, count)
    fresh_redis: bool = setting(False, None, switch)


def variable(name: str) -> str:
    return f"TIDEGATE_{name.upper()}"


def add_flags(parser: argparse.ArgumentParser, *classes: Any) -> None:
    """Give `parser` a flag for each setting. Where classes share a name, the first one's holds."""
    fields = {field.name: field for cls in reversed(classes) for field in dataclasses.fields(cls)}
    for name, field in fields.items():
        help = field.metadata["help"]
        if help and field.default is not None and field.default is not False:
            help += f" (default: {field.default})"
        choices = field.metadata["choices"]
        shape: dict[str, Any] = {"metavar": "|".join(choices) or name.rpartition("_")[2].upper()}
        if field.metadata["parse"] is switch:
            shape = {"action": "store_const", "const": "true"}
        parser.add_argument(f"--{name.replace('_', '-')}", help=help or argparse.SUPPRESS, **shape)


def read_settings(cls: type[T], parser: argparse.ArgumentParser, flags: argparse.Namespace) -> T:
    """A flag wins over its variable, and an empty variable counts as unset."""
    values = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        source, text = f"--{field.name.replace('_', '-')}", getattr(flags, field.name, None)
        if text is None:
            source, text = variable(field.name), os.environ.get(variable(field.name)) or None
        if text is None:
            continue
        choices = field.metadata["choices"]
        if choices and text not in choices:
            parser.error(f"{source}: expected one of {', '.join(choices)}, not {text!r}")
        try:
            values[field.name] = field.metadata["parse"](text)
        except ValueError as error:
            parser.error(f"{source}: {error}")
    return cls(**values)


def as_environment(settings: Any) -> dict[str, str]:
    """Settings for a child process. Unlike its arguments, its environment is hidden from other users."""
    values = dataclasses.asdict(settings)
    return {variable(name): "" if value is None else str(value) for name, value in values.items()}
