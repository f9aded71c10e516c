"""Who waits for the images of one step, so that its engine can give up those that nobody does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Chunk, Image


class StepImages:
    """The scheduler's `ImageDemand`. Images are told apart by their hashes."""

    def __init__(self) -> None:
        self.given_up: dict[bytes, str] = {}
        self._starts: dict[Sequence, int] = {}  # of the chunks whose prompts have images
        self._needed_now: dict[bytes, list[Sequence]] = defaultdict(list)
        self._needed_later: dict[bytes, list[Sequence]] = defaultdict(list)
        self._may_encode = False

    def note_newcomer(self, sequence: Sequence) -> None:
        """The blocks that it has found in the cache may be ones that this step is to write."""
        for image in sequence.images:
            if image.start < sequence.computed:
                self._needed_now[image.hash].append(sequence)

    def note_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        chunk.image_demand = self
        self._starts[sequence] = chunk.start
        for image in sequence.images:
            if image.start < chunk.end and chunk.start < image.end:
                self._needed_now[image.hash].append(sequence)
                self._may_encode = True

    def note_the_rest(self, sequences: Iterable[Sequence]) -> None:
        """Those that have yet to reach an image would only encode it again."""
        if not self._may_encode:
            return
        for sequence in sequences:
            for image in sequence.images:
                if sequence.computed < image.end:
                    self._needed_later[image.hash].append(sequence)

    def is_wanted(self, image: Image) -> bool:
        sequences = self._needed_now[image.hash] + self._needed_later[image.hash]
        return any(each.state != "finished" for each in sequences)

    def spoiled(self) -> Iterator[tuple[Sequence, int | None, str]]:
        """Each sequence that lacks an image, the first position at which it wrote wrongly, and why.

        A sequence with no chunk in the step wrote nothing.
        """
        for hash, cause in self.given_up.items():
            for sequence in self._needed_now[hash]:
                first = next(image.start for image in sequence.images if image.hash == hash)
                start = self._starts.get(sequence)
                yield sequence, None if start is None else max(first, start), cause
