"""What a split is, how it changes, and the stored form of them all. No I/O.

A user is hashed to one of 10,000 slots, and each side owns its weight's share of those. A change
takes slots only from the sides that shrink, so nobody else moves. A side gives up first the slots
that it got last, so the way back returns the same users.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import orjson
import xxhash

from readiness.records import FormatError

FORMAT = 1
SLOTS = 10_000

Runs = tuple[tuple[int, int], ...]  # of slots, each from its first to before its second


@dataclass(frozen=True, slots=True)
class Side:
    model: str  # the name of a model, an alias or an adapter
    weight: float
    slots: Runs  # in the order in which it got them

    @property
    def share(self) -> float:
        return sum(end - start for start, end in self.slots) / SLOTS

    def owns(self, slot: int) -> bool:
        return any(start <= slot < end for start, end in self.slots)


@dataclass(frozen=True, slots=True)
class Split:
    """A deleted one stays, without sides, so that no older copy can bring it back."""

    name: str
    epoch: int  # of its last change: a time in milliseconds, by Redis's clock
    sides: tuple[Side, ...]
    unknown_fields: Mapping[str, Any] = field(default_factory=dict)  # a later release's


@dataclass(frozen=True)
class SplitTable:
    by_name: Mapping[str, Split] = field(default_factory=dict)

    @cached_property
    def live(self) -> dict[str, Split]:
        return {name: split for name, split in sorted(self.by_name.items()) if split.sides}

    @cached_property
    def encoded(self) -> bytes:
        routes = [_as_json(self.by_name[name]) for name in sorted(self.by_name)]
        return orjson.dumps({"format": FORMAT, "routes": routes}, option=orjson.OPT_SORT_KEYS)

    @cached_property
    def digest(self) -> bytes:
        """Empty for an empty table, which therefore is never written."""
        return xxhash.xxh3_128_hexdigest(self.encoded).encode() if self.by_name else b""

    def merged(self, other: "SplitTable") -> "SplitTable":
        """Each name's latest change wins, so copies may meet in any order."""
        later = {
            name: split
            for name, split in other.by_name.items()
            if name not in self.by_name or _is_later(split, self.by_name[name])
        }
        return SplitTable({**self.by_name, **later}) if later else self

    def with_weights(self, name: str, weights: Mapping[str, float], now: int) -> "SplitTable":
        """Without weights, the split is deleted."""
        old = self.by_name.get(name, Split(name, 0, ()))
        new = Split(name, max(now, old.epoch + 1), _divide(weights, old.sides))
        return SplitTable({**self.by_name, name: new})


def _is_later(split: Split, other: Split) -> bool:
    if split.epoch != other.epoch or split == other:
        return split.epoch > other.epoch
    # Two changes of one moment, of which every gateway must take the same.
    return orjson.dumps(_as_json(split)) > orjson.dumps(_as_json(other))


def _divide(weights: Mapping[str, float], old: tuple[Side, ...]) -> tuple[Side, ...]:
    if not weights:
        return ()
    counts = _slot_counts(weights)
    had = {side.model: _slots_in(side.slots) for side in old}
    kept = {model: had.get(model, [])[:count] for model, count in counts.items()}
    free = sorted(set(range(SLOTS)).difference(*kept.values()))
    sides = []
    for model, count in counts.items():
        lacking = count - len(kept[model])
        sides.append(Side(model, weights[model], _as_runs(kept[model] + free[:lacking])))
        del free[:lacking]
    return tuple(sides)


def _slot_counts(weights: Mapping[str, float]) -> dict[str, int]:
    """Any weight above 0 gets a slot. The heaviest side makes up for the rounding."""
    total = sum(weights.values())
    counts = {
        model: max(1, round(weight / total * SLOTS)) if weight else 0
        for model, weight in sorted(weights.items())
    }
    counts[max(counts, key=counts.__getitem__)] += SLOTS - sum(counts.values())
    return counts


def _slots_in(runs: Runs) -> list[int]:
    return [slot for start, end in runs for slot in range(start, end)]


def _as_runs(slots: Iterable[int]) -> Runs:
    # Within a run, a slot and its place in the list grow together.
    groups = groupby(enumerate(slots), key=lambda pair: pair[1] - pair[0])
    runs = [[slot for _, slot in group] for _, group in groups]
    return tuple((run[0], run[-1] + 1) for run in runs)


# The stored form


def _as_json(split: Split) -> dict[str, Any]:
    sides = [
        {"model": side.model, "weight": side.weight, "slots": side.slots} for side in split.sides
    ]
    return {**split.unknown_fields, "name": split.name, "epoch": split.epoch, "sides": sides}


def parse_table(encoded: bytes, where: str) -> SplitTable:
    """Raises FormatError."""
    try:
        stored = orjson.loads(encoded)
        if stored["format"] != FORMAT:
            raise FormatError(f"{where} has format {stored['format']}; this release reads {FORMAT}")
        return SplitTable({split.name: split for split in map(_parse_split, stored["routes"])})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{where} is damaged") from error


def _parse_split(stored: dict[str, Any]) -> Split:
    sides = tuple(
        Side(side["model"], side["weight"], tuple((start, end) for start, end in side["slots"]))
        for side in stored.pop("sides")
    )
    return Split(stored.pop("name"), stored.pop("epoch"), sides, unknown_fields=stored)
