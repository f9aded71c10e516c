"""Getting a prompt's images ready for its steps, while its sequences are held."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

from engine_worker.engines.images import ImageEncoder, runs_of
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import Image
from tidegate.protocol.images import PromptImage
from tidegate.protocol.messages import Refusal


class ImagePreparer:
    def __init__(self, encoder: ImageEncoder | None, queue: SequenceQueue) -> None:
        """An engine with no encoder never looks at an image's pixels."""
        self._encoder = encoder
        self._queue = queue
        # One image at a time, so that a request with many doesn't keep the others waiting.
        self._thread = ThreadPoolExecutor(1, "images")

    async def prepare(
        self, sequences: list[Sequence], given: tuple[PromptImage, ...]
    ) -> Refusal | None:
        """`sequences` are the choices of the prompt."""
        loop = asyncio.get_running_loop()
        images = []
        for number, each in enumerate(given, 1):
            try:
                images.append(await loop.run_in_executor(self._thread, self._made, sequences, each))
            except ValueError as error:
                return Refusal("invalid", f"image {number} of the prompt: {error}", "prompt")
        for sequence in sequences:
            self._queue.show(sequence, tuple(images))
        return None

    def _made(self, sequences: list[Sequence], given: PromptImage) -> Image:
        first = sequences[0]
        # With the salt, no caller can tell from the time taken that another has sent this image.
        hash = hashlib.sha256((given.digest + first.cache_salt).encode()).digest()
        image = Image(hash, given.start, given.end, given.file)
        encoder = self._encoder
        if not encoder or all(each.state == "finished" for each in sequences):
            return image
        layout = encoder.layout(given.width, given.height)
        runs = runs_of(encoder.tokens.token_id, first.tokens, image.start, image.end)
        if (count := sum(map(len, runs))) != layout.tokens:
            raise ValueError(f"it has {count} tokens, but the model gives it {layout.tokens}")
        image.shift = layout.shift
        if encoder.both_ways:
            image.both_ways = runs
        encoder.prepare(image)
        return image
