"""A fleet's LoRA adapters, the loads of new ones, and what a worker says of both."""

from dataclasses import dataclass

from readiness.records.base import Record


@dataclass(frozen=True, slots=True)
class AdapterId(Record):
    """Which adapter a name stands for, as opposed to its tensors."""

    name: str
    generation: int  # the id of its load, which no other adapter has
    version: str  # the user's label
    fingerprint: str
    source: str | None = None  # a folder or a name on the hub; None if it was pushed
    revision: str | None = None  # the commit of a source on the hub
    is_module: bool = False  # it came from a worker's --lora-modules, and not from a call


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterLoad(Record):
    """An adapter that every member is to prepare. It has a `source` or else an `upload`."""

    id: int = 0  # until it is recorded
    name: str
    source: str | None = None
    upload: str | None = None  # the URL at which a worker holds what a trainer has pushed
    version: str | None = None
    deadline: int = 0
    sent_by: str = ""


@dataclass(frozen=True, slots=True)
class AdapterAttempt(Record):
    """How a worker's attempt to get an adapter has ended: with a fingerprint or an error."""

    generation: int
    fingerprint: str | None = None
    revision: str | None = None
    error: str | None = None
    result: str = "failed"  # of a load, given the error: failed, rejected or not_found


@dataclass(frozen=True, slots=True)
class AdapterReport(Record):
    """From a worker that takes adapters."""

    max_loras: int
    max_rank: int
    live: tuple[int, ...] = ()  # the generations that it serves
    # Of the open loads, and of the fleet's adapters that it has failed to get.
    attempts: tuple[AdapterAttempt, ...] = ()
    modules: tuple[str, ...] = ()  # the names in its --lora-modules
    is_starting: bool = False  # it is still getting the adapters that it found on arrival
