"""Which adapters a step computes, when the running sequences have more than it can hold.

They take turns. So no request waits for another adapter's requests to end, and those of the base
model never wait at all.
"""

from engine_worker.scheduling.sequence import Sequence

# An engine may have to copy an adapter's tensors whenever it joins the batch.
STEPS_PER_TURN = 8


class AdapterTurns:
    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        self._line: list[str] = []  # the names of those that have work. The first have their turn.
        self._steps = 0  # of this turn, while others waited

    def choose(self, sequences: list[Sequence]) -> list[Sequence]:
        """Begins a step. Of the sequences that could be in it, returns those that may."""
        names = [each.adapter.name for each in sequences if each.adapter]
        if not (names or self._line):
            return sequences
        wanted = dict.fromkeys(names)
        line = self._line = list(dict.fromkeys(filter(wanted.__contains__, self._line)) | wanted)
        if len(line) <= self._max_loras:
            return sequences
        self._steps += 1
        if self._steps > STEPS_PER_TURN:
            self._steps = 1
            line = self._line = line[self._max_loras :] + line[: self._max_loras]
        chosen = set(line[: self._max_loras])
        return [each for each in sequences if not each.adapter or each.adapter.name in chosen]

    def join(self, newcomer: Sequence) -> bool:
        """Whether it may be in this step too."""
        if not newcomer.adapter:
            return True
        if newcomer.adapter.name not in self._line:
            self._line.append(newcomer.adapter.name)
        return self._line.index(newcomer.adapter.name) < self._max_loras
