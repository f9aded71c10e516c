"""How a Responses request refers to stored responses, and the items that it gets from them.

Parsing does no I/O. So a body with references is parsed twice: once for a `Lookup` of what it
needs, and again with what was found before it, one piece of JSON on each line.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from gateway.api.dialect import Json
from gateway.api.dialects.responses_body import InputItem, ResponsesRequest, as_items
from gateway.api.validation.bodies import Body, bad, validate
from gateway.api.validation.catalog import Catalog
from tidegate.runtime.errors import ApiError

PREVIOUS = "previous_response_id"

_NAME_DIGITS = 24
_ITEM_DIGITS = 8
_ITEM_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{_NAME_DIGITS}}})[0-9a-f]{{{_ITEM_DIGITS}}}")


def stored_name(response_id: str) -> str:
    """Of one length, though a caller may choose a response's id."""
    return hashlib.sha256(response_id.encode()).hexdigest()[:_NAME_DIGITS]


def item_id(prefix: str, name: str, unique: str) -> str:
    """It holds its response's stored name, so that items need no index of their own."""
    return prefix + name + unique[:_ITEM_DIGITS]


def not_stored(param: str, status: int = 400) -> ApiError:
    """The same for every cause, so that it tells nothing of another caller's responses."""
    message = (
        f"{param}: no stored response or item has this id; it may have expired, been deleted, "
        "never been stored, or be another caller's"
    )
    code = "previous_response_not_found" if param == PREVIOUS else "not_found"
    return ApiError(status, message, param, code)


def too_much_stored(limit: int) -> ApiError:
    problem = f"with the stored items that it refers to, it is over the limit of {limit} bytes"
    return bad("input", f"{problem} (--max-body-size)")


def referenced_names(fields: ResponsesRequest) -> dict[str, str]:
    """The stored names of the responses whose items it refers to, each with a field for errors."""
    names: dict[str, str] = {}
    for index, item in enumerate(fields.input or ()):
        if item.kind == "item_reference":
            found = _ITEM_ID.fullmatch(str(item.other_fields.get("id")))
            if not found:
                raise not_stored(f"input[{index}]")
            names.setdefault(found[1], f"input[{index}]")
    return names


class Found(NamedTuple):
    """What the store had for a `Lookup`. The first two are JSON lists, less their brackets."""

    earlier: bytes  # the previous response's whole conversation, with its output
    outputs: bytes  # of the responses whose items are referred to
    previous_fields: bytes = b""  # all but its output, if the body names a route or nothing

    @property
    def previous_model(self) -> str | None:
        return orjson.loads(self.previous_fields)["model"] if self.previous_fields else None

    def before(self, body: bytes) -> bytes:
        return b"\n".join((*self, body))

    @classmethod
    def split_from(cls, joined: bytes) -> tuple["Found", bytes]:
        earlier, outputs, previous_fields, body = joined.split(b"\n", 3)
        return cls(earlier, outputs, previous_fields), body


def list_contents(items: Sequence[object]) -> bytes:
    """JSON without its brackets, so that a longer conversation begins with the same bytes."""
    return orjson.dumps(items)[1:-1]


def joined_contents(*contents: bytes) -> bytes:
    return b",".join(filter(None, contents))


class _StoredItems(Body):
    previous_response_id: list[InputItem]


@dataclass(slots=True)
class History:
    """All of a request's conversation, with no reference left in it."""

    items: list[tuple[str, InputItem]] = field(default_factory=list)  # with names for errors
    _earlier: bytes = b""
    _own: list[Json] = field(default_factory=list)  # as they were sent or stored

    @classmethod
    def of(
        cls, fields: ResponsesRequest, as_sent: Json, found: Found | None, catalog: Catalog
    ) -> "History":
        if fields.input is None and not fields.previous_response_id:
            raise bad("input", "Field required")
        own = as_sent.get("input")
        history = cls(_own=as_items(own) if isinstance(own, str) else list(own or ()))
        history.items = [(f"input[{index}]", each) for index, each in enumerate(fields.input or ())]
        if found:
            history._fill_references(found.outputs, catalog.settings.max_body_size)
        if found and found.earlier:
            history._begin_with(found.earlier, catalog)
        return history

    def to_store(self) -> bytes:
        return joined_contents(self._earlier, list_contents(self._own))

    def _fill_references(self, outputs: bytes, most_bytes: int) -> None:
        by_id = {item["id"]: item for item in orjson.loads(b"[%b]" % outputs)}
        size = 0
        for index, (param, item) in enumerate(self.items):
            if item.kind != "item_reference":
                continue
            stored = by_id.get(item.other_fields["id"])
            if not stored:
                raise not_stored(param)
            size += len(orjson.dumps(stored))  # a small body may name one large item many times
            if size > most_bytes:
                raise too_much_stored(most_bytes)
            self._own[index] = stored
            self.items[index] = (param, validate(InputItem, stored))

    def _begin_with(self, earlier: bytes, catalog: Catalog) -> None:
        # As a body, so that a conversation that grew turn by turn has the limits of one sent whole.
        loaded = catalog.load(b'{"%b":[%b]}' % (PREVIOUS.encode(), earlier))
        items = validate(_StoredItems, loaded).previous_response_id
        self.items[:0] = [(f"{PREVIOUS}[{index}]", item) for index, item in enumerate(items)]
        self._earlier = earlier
