"""The running sequences that get no chunk until their images have been encoded between steps."""

from collections.abc import Callable

from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Image


class AwaitedImages:
    def __init__(self, is_encoded: Callable[[Image], bool] | None) -> None:
        """Without `is_encoded`, each step encodes its own images, and nobody waits."""
        self._is_encoded = is_encoded
        self.lacking: dict[Sequence, Image] = {}  # the first that each lacks

    def set_aside(self, running: list[Sequence]) -> list[Sequence]:
        """Look at all of them anew. Returns those that lack nothing."""
        if not self._is_encoded:
            return running
        self.lacking = {}
        return [each for each in running if not (each.images and self.note(each))]

    def note(self, sequence: Sequence) -> bool:
        """Whether a running sequence lacks an image. A hand-off may yet make that needless."""
        image = None if sequence.pull_url else self.first_lacking(sequence, sequence.computed)
        if image:
            self.lacking[sequence] = image
        return image is not None

    def forget(self, sequence: Sequence) -> None:
        """It no longer runs."""
        self.lacking.pop(sequence, None)

    def first_lacking(self, sequence: Sequence, computed: int) -> Image | None:
        if self._is_encoded:
            for image in sequence.images:
                if computed < image.end and not self._is_encoded(image):
                    return image
        return None
