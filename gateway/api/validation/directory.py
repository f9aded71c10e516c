"""Which of several fleets a name belongs to. `model_names.py` then reads it within that fleet."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import orjson

from gateway.api.validation.bodies import bad
from gateway.api.validation.model_names import fits_a_pattern, quoted
from gateway.text.codec import NO_ADAPTERS, AdapterNames
from tidegate.runtime.errors import ApiError

_MOST_LISTED_NAMES = 32
_MOST_REMEMBERED_NAMES = 1024
_LONGEST_NAME = 1024  # that is remembered, or split at its colons
_MODEL_FIELD = re.compile(rb'"model"\s{0,8}:\s{0,8}("[^"]{1,512}")')
_SEARCHED_BYTES = 128 << 10  # at each end of a body


class FleetNames(NamedTuple):
    """What one fleet answers to."""

    model: str | None  # None until a worker has told it
    aliases: tuple[str, ...] = ()
    adapters: AdapterNames = NO_ADAPTERS
    generates: bool = True  # until a worker's card says otherwise

    @property
    def of_the_model(self) -> list[str]:
        """Without patterns."""
        names = [self.model, *(alias for alias in self.aliases if "*" not in alias)]
        return list(dict.fromkeys(filter(None, names)))


class Directory:
    """It is made anew when a name changes, so that finding one doesn't go through the fleets."""

    def __init__(self, fleets: Mapping[str, FleetNames]) -> None:
        self.fleets = dict(sorted(fleets.items()))
        self._unnamed = [fleet for fleet, names in self.fleets.items() if not names.model]
        self._models: dict[str, set[str]] = {}  # this and the next two give a name's fleets
        self._loaded: dict[str, set[str]] = {}
        self._unloaded: dict[str, set[str]] = {}
        self._patterns: dict[str, tuple[str, ...]] = {}  # by fleet
        for fleet, names in self.fleets.items():
            _enter(self._models, names.of_the_model, fleet)
            _enter(self._loaded, names.adapters.loaded, fleet)
            _enter(self._unloaded, names.adapters.unloaded, fleet)
            if patterns := self._usable_patterns(names.aliases):
                self._patterns[fleet] = patterns
        self._generating = {fleet for fleet, names in self.fleets.items() if names.generates}
        self._listed = _listed([*self._models, *sorted(self._loaded)])
        self._fitting: dict[str, set[str]] = {}  # the fleets whose patterns a name was seen to fit

    def owners_of(self, name: str) -> set[str]:
        """The fleets that have exactly this name, for their model or for an adapter."""
        return self._models.get(name, set()) | self._loaded.get(name, set())

    def conflicts(self) -> dict[str, list[str]]:
        """The names that several fleets claim, with those fleets."""
        owners = {name: self.owners_of(name) for name in sorted({*self._models, *self._loaded})}
        return {name: sorted(fleets) for name, fleets in owners.items() if len(fleets) > 1}

    def guess(self, body: bytes) -> str | None:
        """A body's fleet, at a glance. It is for queues and counts, since it may be wrong."""
        field = _MODEL_FIELD.search(body, 0, _SEARCHED_BYTES)
        if not field and len(body) > _SEARCHED_BYTES:
            field = _MODEL_FIELD.search(body, len(body) - _SEARCHED_BYTES)
        try:
            return self.fleet_of(orjson.loads(field[1])) if field else None
        except (ApiError, orjson.JSONDecodeError):
            return None

    def fleet_of(self, name: str | None, more_aliases: tuple[str, ...] = ()) -> str:
        """Raises ApiError unless there is exactly one.

        `more_aliases` are a dialect's. They name the model that generates, if only one does.
        """
        if not name:
            problem = f"is required, since this server has several: {self._listed}"
            raise bad("model", problem, "model_required")
        fleets = self.owners_of(name) or self._with_base_and_adapter(name)
        if not fleets and name in self._unloaded:
            return min(self._unloaded[name])  # which will say so, and no pattern stands in for it
        fleets = fleets or self._by_pattern(name)
        if not fleets and len(self._generating) == 1 and fits_a_pattern(name, more_aliases):
            fleets = self._generating
        if not fleets:
            raise self._not_found(name)
        if len(fleets) > 1:
            raise _claimed_by_several(name, sorted(fleets))
        return min(fleets)

    def _with_base_and_adapter(self, name: str) -> set[str]:
        """SGLang's `base:adapter`. The base may hold colons itself, or fit a pattern."""
        fleets: set[str] = set()
        for colon in re.finditer(":", name) if len(name) <= _LONGEST_NAME else ():
            base, adapter = name[: colon.start()], name[colon.end() :]
            holders = self._loaded.get(adapter, set()) | self._unloaded.get(adapter, set())
            if holders:
                fleets |= holders & (self._models.get(base) or self._by_pattern(base))
        return fleets

    def _by_pattern(self, name: str) -> set[str]:
        if name in self._fitting:
            return self._fitting[name]
        fleets = {fleet for fleet, own in self._patterns.items() if fits_a_pattern(name, own)}
        if len(self._fitting) < _MOST_REMEMBERED_NAMES and len(name) <= _LONGEST_NAME:
            self._fitting[name] = fleets
        return fleets

    def _usable_patterns(self, aliases: tuple[str, ...]) -> tuple[str, ...]:
        """A lone `*` would take the requests for a model whose name is yet to be told."""
        patterns = [alias for alias in aliases if "*" in alias]
        return tuple(each for each in patterns if each.strip("*") or not self._unnamed)

    def _not_found(self, name: str) -> ApiError:
        if self._unnamed:
            message = (
                f"the model {quoted(name)} is not known yet: no worker has loaded the model of "
                f"{_the_fleets(self._unnamed)}; so far this server has {self._listed}"
            )
            return ApiError(503, message, "model", "model_not_known_yet")
        message = (
            f"the model {quoted(name)} does not exist; this server has {self._listed}, "
            "and a gateway's --per-fleet FLEET:served-model-name=ALIAS adds an alias"
        )
        return ApiError(404, message, "model", "model_not_found")


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    listed = ", ".join(map(repr, names[:_MOST_LISTED_NAMES])) or "none that has loaded"
    return listed + (" and more" if len(names) > _MOST_LISTED_NAMES else "")


def _enter(index: dict[str, set[str]], names: Iterable[str], fleet: str) -> None:
    for name in names:
        index.setdefault(name, set()).add(fleet)


def _claimed_by_several(name: str, fleets: list[str]) -> ApiError:
    problem = (
        f"{_the_fleets(fleets)} each answer to {quoted(name)}; rename one, "
        f"or choose one with a base URL such as /fleets/{fleets[0]}/v1"
    )
    return bad("model", problem, "ambiguous_model")


def _the_fleets(fleets: list[str]) -> str:
    *others, last = map(repr, fleets)
    return f"the fleets {', '.join(others)} and {last}" if others else f"the fleet {last}"
