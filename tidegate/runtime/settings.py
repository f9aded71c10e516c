"""A setting is declared once, as a dataclass field, which gives its flag, variable and help."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Parser = Callable[[str], Any]

_JSON_LIST = re.compile(r'\s*\[\s*"')

_SIZE = re.compile(r"(?P<amount>\d+(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def setting(
    default: T,
    help: str | None,
    parse: Parser = str,
    *,
    choices: Sequence[str] = (),
    repeats: bool = False,
) -> T:
    """A field with a flag. One without `help` is internal: a supervisor sets it for its child.

    If a flag that `repeats` is given more than once, `parse` gets a JSON list.
    """
    metadata = {"help": help, "parse": parse, "choices": choices, "repeats": repeats}
    return dataclasses.field(default=default, metadata=metadata)


class Heading(str):
    """In a class of settings, it begins a group of flags in the help."""


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Parser:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value <= high and math.isfinite(value):
                return value
        raise ValueError(f"expected {noun} {bounds}, not {text!r}")

    return parse


def size(text: str) -> int:
    """Bytes, from 1048576, 1Mi, 1MiB, 1M or 1MB; the last two are powers of ten."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or float(match["amount"]) == 0:
        raise ValueError(f"expected a size such as 512MiB or 2GB, not {text!r}")
    base = 1024 if match["binary"] else 1000
    unit = base ** _PREFIX_POWERS[match["prefix"]]
    return int(float(match["amount"]) * unit)


def switch(text: str) -> bool:
    word = text.lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"expected true or false, not {text!r}")


def key(text: str) -> str:
    """One from a file or a Secret often ends in a newline, which no header can carry."""
    # An empty key means none, so stripping a blank one would open the server without a word.
    if text.isspace():
        raise ValueError("expected a key, not only white space")
    return text.strip()


def keys(text: str) -> tuple[str, ...]:
    """One key, or a JSON list of them. Its flag may repeat. The error quotes none."""
    try:
        listed = json.loads(text) if _JSON_LIST.match(text) else [text]
    except ValueError:
        listed = [None]
    if not all(isinstance(each, str) for each in listed):
        raise ValueError('expected a key, or a JSON list such as ["a", "b"]')
    return tuple(filter(None, map(key, listed)))


def names(text: str) -> tuple[str, ...]:
    """One name, or a JSON list of them. A name may hold commas, as a folder's often does."""
    if not _JSON_LIST.match(text):
        return (text,) if text else ()
    with contextlib.suppress(ValueError):
        listed = json.loads(text)
        if all(name and isinstance(name, str) for name in listed):
            return tuple(listed)
    raise ValueError(f'expected a name, or a JSON list such as ["a", "b"], not {text!r}')


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str  # a folder or a hub id


def lora_modules(text: str) -> tuple[LoraModule, ...]:
    """NAME=PATH, or a JSON object with a name and a path, or a JSON list of either."""
    listed = _json_or_text(text)
    modules = tuple(map(_lora_module, listed if isinstance(listed, list) else [listed]))
    if len({module.name for module in modules}) < len(modules):
        raise ValueError("two adapters have the same name")
    return modules


def _lora_module(given: object) -> LoraModule:
    fields = _json_or_text(given) if isinstance(given, str) else given
    if isinstance(fields, str):
        name, _, path = fields.partition("=")
        fields = {"name": name, "path": path}
    match fields:
        case {"name": str(name), "path": str(path), **others} if name and path:
            # vLLM takes these two as well. Neither changes an adapter that is served here.
            if others.keys() <= {"base_model_name", "is_3d_lora_weight"}:
                return LoraModule(name, path)
    raise ValueError(f'expected NAME=PATH or {{"name": NAME, "path": PATH}}, not {given!r}')


def _json_or_text(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith(("[", "{")) else text


def fleet_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", text):
        raise ValueError(f"a fleet's name has letters, digits, '.', '_' and '-' only, not {text!r}")
    return text


count = number(int, 1)
seconds = number(float, 0)
timeout = number(float, 0.05)


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    """What gateways and workers have in common."""

    _address = Heading("address and keys")
    host: str = setting("127.0.0.1", "address to listen on")
    worker_key: str | None = setting(None, "key that gateways and workers show to workers", key)
    insecure: bool = setting(
        False, "serve beyond loopback without a key, to anyone who can connect", switch
    )

    _fleet = Heading("the fleet")
    redis: str | None = setting(
        None, "Redis URL: redis://, valkey://, either with TLS or +sentinel, or unix://", str.strip
    )
    # Not stripped: a Redis that reads the same Secret, as the chart's does, keeps its newline too.
    redis_password: str | None = setting(None, "Redis password, where the URL has none")
    fleet: str = setting("default", "name of the fleet within Redis", fleet_name)
    lease: float = setting(
        5.0, "seconds of silence after which a process counts as gone", number(float, 0.2)
    )
    drain_timeout: float = setting(
        300.0, "seconds that requests get to finish after SIGTERM", seconds
    )

    _logs = Heading("logs and traces")
    log_level: str = setting(
        "info", "least level to log", choices=("debug", "info", "warning", "error")
    )
    log_format: str = setting(
        "auto", "auto is text on a terminal, else JSON", choices=("auto", "json", "text")
    )

    # A supervisor sets these.
    listen_fd: int | None = setting(None, None, count)
    fresh_redis: bool = setting(False, None, switch)


def variable(name: str) -> str:
    return f"TIDEGATE_{name.upper()}"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_flags(parser: argparse.ArgumentParser, *classes: Any) -> None:
    """Give `parser` a flag for each setting. Where classes share a name, the first one's holds.

    The help lists a flag under the last `Heading` before it in the class that declares it.
    """
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    added = set()
    for cls in classes:
        for field in dataclasses.fields(cls):
            if field.name in added:
                continue
            added.add(field.name)
            heading = _heading_of(field.name, cls)
            if heading not in groups:
                groups[heading] = parser.add_argument_group(heading)
            _add_flag(groups[heading], field)


def _heading_of(name: str, cls: type) -> str | None:
    declared = next(vars(base) for base in cls.__mro__ if name in vars(base))
    earlier = list(declared.values())[: list(declared).index(name)]
    return next((each for each in reversed(earlier) if isinstance(each, Heading)), None)


def _add_flag(parser: argparse._ActionsContainer, field: dataclasses.Field[Any]) -> None:
    flag = _flag(field.name)
    help = field.metadata["help"]
    if not help:
        help = argparse.SUPPRESS
    elif field.default not in (None, ()) and field.default is not False:
        help += f" (default: {field.default})"

    if field.metadata["parse"] is switch:
        parser.add_argument(flag, help=help, action="store_const", const="true")
    elif field.metadata["parse"] is lora_modules:
        parser.add_argument(flag, help=help, metavar="NAME=PATH", action="extend", nargs="+")
    else:
        last_word = field.name.split("_")[-1]
        metavar = "|".join(field.metadata["choices"]) or last_word.upper()
        repeats = field.metadata["repeats"] or field.metadata["parse"] is keys
        action = "append" if repeats else "store"
        parser.add_argument(flag, help=help, metavar=metavar, action=action)


def read_settings(cls: type[T], parser: argparse.ArgumentParser, flags: argparse.Namespace) -> T:
    """A flag wins over its variable, and an empty variable counts as unset."""
    values = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        given_as = _flag(field.name)
        text = vars(flags).get(field.name)
        if isinstance(text, list):  # the flag may repeat
            text = text[0] if len(text) == 1 else json.dumps(text)
        if text is None:
            given_as = variable(field.name)
            text = os.environ.get(given_as)
            if not text:
                continue
        try:
            values[field.name] = parse_setting(field, text)
        except ValueError as error:
            parser.error(f"{given_as}: {error}")
    try:
        return cls(**values)
    except ValueError as error:  # the settings don't go together
        parser.error(str(error))


def parse_setting(field: dataclasses.Field[Any], text: str) -> Any:
    choices = field.metadata["choices"]
    if choices and text not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")
    return field.metadata["parse"](text)


def as_environment(settings: Any) -> dict[str, str]:
    """Settings for a child process. As flags, its keys would be visible to other users in `ps`."""
    values = dataclasses.asdict(settings)
    return {variable(name): _as_text(value) for name, value in values.items()}


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return json.dumps(value) if value else ""
    return "" if value is None else str(value)
