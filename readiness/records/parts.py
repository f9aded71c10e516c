"""The instalments of an update, one class for each way in which tensors reach the workers.

The stored form has no tag. `_kind_of` tells the kinds apart by the fields that are set.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from pydantic import Discriminator, Tag, TypeAdapter

from readiness.records.base import Record

# Every kind's fields, in their stored order. An intent may hold hundreds of parts, so a field is
# left out if it has the value given here.
_STORED_DEFAULTS = {
    "path": None,
    "tensors": (),
    "raw": None,
    "in_buckets": False,
    "layout": None,
    "group_name": None,
    "sender": 0,
    "needs_no_list": False,
    "shared": None,
}


@dataclass(frozen=True, slots=True)
class Announced(Record):
    """A tensor that a trainer is about to broadcast."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    checksum: int | None = None


@dataclass(frozen=True, slots=True)
class _BasePart(Record):
    def stored_fields(self) -> dict[str, Any]:
        return {
            name: value
            for name, default in _STORED_DEFAULTS.items()
            if (value := getattr(self, name, default)) != default
        }


@dataclass(frozen=True, slots=True)
class CheckpointPart(_BasePart):
    """A folder or a name on the hub, which each worker reads."""

    path: str


@dataclass(frozen=True, slots=True)
class Broadcast(_BasePart):
    """Any part that a trainer sends through a group."""

    @property
    def group_name(self) -> str | None:
        """Only another server's protocol has groups with names."""
        return None

    @property
    def list_is_stored_apart(self) -> bool:
        """Whether this only stands for the whole part, which `Store.read_part` has."""
        return False


@dataclass(frozen=True, slots=True)
class BucketPart(Broadcast):
    """TrainerClient's buckets, which name their tensors themselves."""

    in_buckets: bool = True


@dataclass(frozen=True, slots=True)
class ListedPart(Broadcast):
    """One broadcast for each tensor of a list, in a plain torch group."""

    tensors: tuple[Announced, ...] = ()

    @property
    def list_is_stored_apart(self) -> bool:
        return not self.tensors


@dataclass(frozen=True, slots=True)
class PassthroughPart(Broadcast):
    """A transfer that a vLLM backend makes itself. It is not staged, but overwrites the weights."""

    raw: str  # what to tell the backend, as JSON
    tensors: tuple[Announced, ...] = ()

    @property
    def list_is_stored_apart(self) -> bool:
        return not self.tensors


@dataclass(frozen=True, slots=True)
class ForeignPart(Broadcast):
    """Tensors in another server's protocol. Its trainer sends them even if the call is refused."""

    layout: str  # see tidegate/transfer/layouts.py
    tensors: tuple[Announced, ...] = ()
    group_name: str | None = None
    sender: int = 0  # the rank that broadcasts it
    needs_no_list: bool = False  # it repeats the last list of tensors, or describes itself

    @property
    def list_is_stored_apart(self) -> bool:
        return not (self.tensors or self.needs_no_list)


@dataclass(frozen=True, slots=True)
class SharedMemoryPart(ForeignPart):
    """Tensors that lie in the trainer's GPU memory, for the workers to copy."""

    shared: str = ""  # where, as JSON


def _kind_of(stored: Any) -> str:
    """A kind's tag is the first of these fields that it sets."""
    tags = ("path", "raw", "in_buckets", "shared", "layout")
    fields = stored if isinstance(stored, dict) else {}
    return next((tag for tag in tags if fields.get(tag)), "tensors")


Part = Annotated[
    Annotated[CheckpointPart, Tag("path")]
    | Annotated[BucketPart, Tag("in_buckets")]
    | Annotated[ListedPart, Tag("tensors")]
    | Annotated[PassthroughPart, Tag("raw")]
    | Annotated[ForeignPart, Tag("layout")]
    | Annotated[SharedMemoryPart, Tag("shared")],
    Discriminator(_kind_of),
]
_PART: TypeAdapter[Part] = TypeAdapter(Part)


def parse_part(stored: bytes) -> Part:
    return _PART.validate_python(orjson.loads(stored))


def without_list(part: Part) -> Part:
    """What stands for `part` in the intent, when its list of tensors is stored apart."""
    match part:
        case ListedPart():
            return ListedPart()
        case PassthroughPart():
            return PassthroughPart(raw="{}")
        case ForeignPart(needs_no_list=False):
            # For a `SharedMemoryPart` too, since its handles are as long as its list.
            return ForeignPart(part.layout, group_name=part.group_name, sender=part.sender)
    return part
