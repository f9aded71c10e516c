"""Replacing TRL's names."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def find(module: str, name: str) -> Any:
    """`module` is below `trl`, and `name` may be dotted."""
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(f"trl.{module}"))
    except (ImportError, AttributeError) as error:
        message = f"the plug-in is written for TRL 1.20 and 1.21, and needs trl.{module}.{name}"
        raise ImportError(message) from error


def replace(module: str, name: str, replacement: Any) -> None:
    find(module, name)
    owner_name, _, attribute = name.rpartition(".")
    owner = find(module, owner_name) if owner_name else importlib.import_module(f"trl.{module}")
    setattr(owner, attribute, replacement)


def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called in the method's place, with the method as its first argument."""
    original = find(module, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    replace(module, name, wrapped)
