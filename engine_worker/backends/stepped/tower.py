"""Which image a slow vision tower works on between steps, and for how long at a time."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from engine_worker.engines.images import ImageEncoder
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import Image

SHORTEST_PIECE_SECONDS = 0.1


class TowerTurns:
    """One image is encoded at a time, since the work in progress may take gigabytes."""

    def __init__(
        self, encoder: ImageEncoder, scheduler: Scheduler, thread: ThreadPoolExecutor
    ) -> None:
        self._encoder = encoder
        self._scheduler = scheduler
        self._thread = thread  # the steps'
        self._image: Image | None = None

    def choose_image(self) -> bool:
        """Whether there is one to encode. It keeps to the last one while anybody needs that."""
        if self._image and (self._encoder.is_encoded(self._image) or not self._in_need()):
            self._drop_image()
        lacking = self._scheduler.awaited.lacking
        if not self._image and lacking:
            self._image = lacking[min(lacking, key=self._scheduler.shares.claim)]
        return self._image is not None

    def next_piece(self, step_seconds: float) -> Callable[[], None]:
        """To run on the steps' thread. It is as long as the last step, so neither starves."""
        assert self._image
        needed = {
            image.hash
            for sequence in self._scheduler.running
            for image in sequence.images
            if sequence.computed < image.end
        }
        seconds = max(SHORTEST_PIECE_SECONDS, step_seconds)
        return functools.partial(self._encode, self._image, self._in_need(), needed, seconds)

    def requests_with_image(self) -> set[Request]:
        return {sequence.request for sequence in self._in_need()}

    def _encode(
        self, image: Image, in_need: list[Sequence], needed: set[bytes], seconds: float
    ) -> None:
        def all_have_left() -> bool:
            return all(each.state == "finished" for each in in_need)

        end = time.monotonic() + seconds
        if not all_have_left():
            self._encoder.encode_piece(
                image, lambda: time.monotonic() >= end or all_have_left(), needed
            )

    def _in_need(self) -> list[Sequence]:
        """Also those that wait or were preempted, which would only encode the image again."""
        assert self._image
        hash = self._image.hash
        return [
            sequence
            for sequence in self._scheduler.sequences.values()
            if any(each.hash == hash and sequence.computed < each.end for each in sequence.images)
        ]

    def _drop_image(self) -> None:
        self._image = None
        self._thread.submit(self._encoder.abandon_pieces)  # ahead of whatever runs there next
