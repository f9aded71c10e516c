"""Images' files as they arrive beside a link, and the texts that gateways ask for by size."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from engine_worker.scheduling.step import SequenceId
from tidegate.protocol.commands import Submit
from tidegate.protocol.images import ImageText, PromptImage
from tidegate.runtime.recent import Recent
from tidegate.runtime.threads import in_thread

_REMEMBERED_BYTES = 256 << 20
_LEAST_BYTES = 4 << 10  # so that tiny files can't be countless
_REMEMBERED_CHARACTERS = 8 << 20


@dataclass(slots=True)
class _Wait:
    salt: str
    missing: dict[str, list[PromptImage]]  # by digest
    is_whole: asyncio.Future[bool]


class ImageFiles:
    """A submit is known here by its first choice. Until it is accepted, its choices end as one."""

    def __init__(self) -> None:
        # By cache salt too, or a caller could tell from the time which images another has sent.
        self._recent: Recent[tuple[str, str], bytes] = Recent(
            _REMEMBERED_BYTES, lambda file: max(len(file), _LEAST_BYTES)
        )
        self._waits: dict[SequenceId, _Wait] = {}

    def fill(self, id: SequenceId, submit: Submit) -> tuple[list[str], asyncio.Future[bool]]:
        """Gives each image its file. Returns the digests that must be sent for that.

        The future says whether all files came before the submit ended.
        """
        wait = _Wait(submit.cache_salt, {}, asyncio.get_running_loop().create_future())
        for image in chain.from_iterable(submit.images):
            image.file = self._recent.get((wait.salt, image.digest)) or b""
            if not image.file:
                wait.missing.setdefault(image.digest, []).append(image)
        if wait.missing:
            self._waits[id] = wait
        else:
            wait.is_whole.set_result(True)
        return list(wait.missing), wait.is_whole

    def receive(self, id: SequenceId, digest: str, file: bytes) -> None:
        """A file that nobody waits for is dropped: it has crossed an abort."""
        wait = self._waits.get(id)
        if not wait or digest not in wait.missing:
            return
        file = self._recent.keep((wait.salt, digest), file)
        for image in wait.missing.pop(digest):
            image.file = file
        if not wait.missing:
            del self._waits[id]
            wait.is_whole.set_result(True)

    def forget(self, id: SequenceId) -> None:
        if wait := self._waits.pop(id, None):
            wait.is_whole.set_result(False)


class ImageTexts:
    def __init__(self, image_text: Callable[[int, int], str]) -> None:
        self._image_text = image_text
        self._recent: Recent[tuple[int, int], ImageText] = Recent(
            _REMEMBERED_CHARACTERS, lambda known: len(known.refusal or known.text)
        )
        self._one_at_a_time = asyncio.Lock()  # each may take a core, and a whole picture's memory

    async def of_size(self, width: int, height: int) -> ImageText:
        size = (width, height)
        if known := self._recent.get(size):
            return known
        async with self._one_at_a_time:
            known = self._recent.get(size) or await in_thread(lambda: self._compute(width, height))
            return self._recent.keep(size, known)

    def _compute(self, width: int, height: int) -> ImageText:
        try:
            return ImageText(self._image_text(width, height))
        except ValueError as error:
            return ImageText(refusal=str(error) or "it gives no reason")
