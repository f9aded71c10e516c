"""Reading the JSON files that transformers writes."""

import json
from pathlib import Path
from typing import Any

import orjson

from engine_worker.checkpoints.access import explaining_denials


class ConfigError(Exception):
    """The config is unreadable, or describes a model that Tidegate can't run."""


def parse_json(data: bytes) -> Any:
    """Infinity and NaN come as `{"__float__": "Infinity"}`, however the file spells them.

    transformers writes them in that way or as bare words, which are not JSON.
    """
    value = json.loads(data, parse_constant=lambda word: {"__float__": word})
    # orjson later writes some of the value. This refuses a string that it couldn't write, and
    # makes a float of an integer beyond 64 bits, such as the usual `model_max_length`.
    return orjson.loads(json.dumps(value))


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """An `optional` file that is not there is empty. Raises ConfigError or WeightsError."""
    try:
        with explaining_denials():
            value = parse_json(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if optional and isinstance(error, FileNotFoundError):
            return {}
        raise ConfigError(f"can't read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"can't read {path}: it holds no JSON object")
    return value
