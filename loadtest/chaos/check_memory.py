"""Judges each process's memory over its life, to find a leak that is too slow for the audit.

Memory also rises in a sound process: at first as it warms up, in a step when a burst or an update
sets a new peak, and for a while until a collection. A leak differs in that it never stops. So the
first audits are left out, the rest are cut into parts, and each part's least must exceed the last.
"""

from collections.abc import Iterator
from itertools import pairwise

from loadtest.chaos.history import Breach, History

_WARM_UP_AUDITS = 4
_PARTS = 4
_LEAST_AUDITS_IN_A_PART = 3
# With no object leaked, resident memory still creeps up by about 0.4 MiB in a round of faults.
_LEAST_RISE_MEBIBYTES = 3
AUDITS_NEEDED = _WARM_UP_AUDITS + _PARTS * _LEAST_AUDITS_IN_A_PART


def check_memory(history: History) -> Iterator[Breach]:
    for process, mebibytes in long_lived(history).items():
        floors = _least_of_each_part(mebibytes[_WARM_UP_AUDITS:])
        rises = [later - earlier for earlier, later in pairwise(floors)]
        if min(rises) >= _LEAST_RISE_MEBIBYTES:
            course = ", ".join(f"{floor:.1f}" for floor in floors)
            detail = f"{process} grew steadily over {len(mebibytes)} audits: {course} MiB"
            yield Breach("no leak", detail)


def long_lived(history: History) -> dict[str, list[float]]:
    """The memory of the processes that have lived long enough to be judged."""
    return {
        process: mebibytes
        for process, mebibytes in history.memory.items()
        if len(mebibytes) >= AUDITS_NEEDED
    }


def _least_of_each_part(values: list[float]) -> list[float]:
    bounds = [len(values) * part // _PARTS for part in range(_PARTS + 1)]
    return [min(values[start:end]) for start, end in pairwise(bounds)]
