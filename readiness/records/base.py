"""What every record shares: its JSON, and the fields that this release doesn't know."""

from dataclasses import dataclass, field, fields
from functools import cache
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
        return {key: getattr(self, name) for key, name in self._field_names().items()}

    @classmethod
    @cache
    def _field_names(cls) -> dict[str, str]:
        """By their stored names. A field that is renamed keeps its old name as `stored_as`."""
        known = [each for each in fields(cls) if each.name != "unknown"]
        return {each.metadata.get("stored_as", each.name): each.name for each in known}

    @model_validator(mode="before")
    @classmethod
    def _set_unknown_fields_aside(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        names = cls._field_names()
        known = {names[key]: value for key, value in stored.items() if key in names}
        unknown = {key: value for key, value in stored.items() if key not in names}
        return {**known, "unknown": unknown}


def as_json(record: Record) -> bytes:
    return orjson.dumps(record, default=_all_fields, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def _all_fields(record: Record) -> dict[str, Any]:
    return record.stored_fields() | record.unknown
