"""What every record shares: its JSON, and the fields that this release doesn't know."""

from dataclasses import dataclass, field
from typing import Any

import orjson
from pydantic import model_validator


class FormatError(Exception):
    """Redis, or a record in it, is of a kind that this release can't work with."""


@dataclass(frozen=True, slots=True)
class Record:
    # Fields that another release wrote. They are written back as they came, so that a change made
    # by this release doesn't erase them.
    unknown: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    def stored_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._known_fields()}

    @classmethod
    def _known_fields(cls) -> tuple[str, ...]:
        return cls.__match_args__  # a dataclass's fields, less the keyword-only `unknown`

    @model_validator(mode="before")
    @classmethod
    def _set_unknown_fields_aside(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        known = cls._known_fields()
        unknown = {name: value for name, value in stored.items() if name not in known}
        return {**stored, "unknown": unknown}


def as_json(record: Record) -> bytes:
    return orjson.dumps(record, default=_all_fields, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def _all_fields(record: Record) -> dict[str, Any]:
    return record.stored_fields() | record.unknown
