"""The images of one body, while it is parsed."""

from dataclasses import dataclass
from typing import Any

from gateway.images import fetching, files
from gateway.images.files import CheckedFile
from gateway.images.placing import SizedImage, bad_image, place
from gateway.images.wanted import Found, ImagesWanted, TextKey
from gateway.settings import GatewaySettings
from gateway.text.codec import ServedModel
from gateway.text.errors import TooLong
from tidegate.protocol.image_files import BadImage
from tidegate.protocol.images import ImageTokens, PromptImage
from tidegate.runtime.errors import ApiError
from tidegate.runtime.recent import Recent

_FIRST_SIZES_ASKED = 4
_REMEMBERED_TOKENS = 1 << 19
_texts: Recent[TextKey, tuple[str, list[int]]] = Recent(
    _REMEMBERED_TOKENS, lambda text_and_ids: len(text_and_ids[1])
)


@dataclass(slots=True)
class _Added:
    url: str
    param: str
    in_result: bool
    # Once it is settled, it has one of these.
    sized: SizedImage | None = None
    flaw: str | None = None


class RequestImages:
    """Its methods raise ApiError, and `ImagesWanted`.

    A bad image in a tool's result is left out. An agent sends the result again with every turn, so
    a refusal would end its conversation for good.
    """

    __slots__ = ("_added", "_card", "_codec", "_fleet", "_found", "_sent", "_settings", "_shown")

    def __init__(
        self, fleet: str, model: ServedModel, settings: GatewaySettings, found: Found
    ) -> None:
        self._fleet = fleet
        self._card = model.card
        self._codec = model.codec
        self._settings = settings
        self._found = found
        self._added: list[_Added] = []
        self._sent = 0  # how many of those are in no tool's result
        self._shown: list[SizedImage] = []  # in the order of a conversation's prompt

    def __bool__(self) -> bool:
        return bool(self._added)

    # For dialects

    def add(self, url: str | None, param: str, *, in_result: bool = False) -> str:
        """The text that stands for an image in its turn, to be joined as any text part is."""
        if in_result and not self._card.images:
            return _left_out(self._why_not_taken)
        self.check_taken(param)
        image = _Added(url or "", param, in_result)
        self._sent += not in_result
        if not in_result and self._sent > self._settings.max_images:
            raise bad_image(param, f"the image {self._one_too_many}")
        self._added.append(image)
        return self._codec.image_marks.mark(len(self._added) - 1)

    def check_taken(self, param: str) -> None:
        if not self._card.images:
            message = f"{param}: not supported; {self._why_not_taken}"
            raise ApiError(400, message, param, "unsupported_parameter")

    # For a conversation's prompt

    def settled(self, turns: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
        """The turns with a line in place of each image that is left out. Also raises TooLong."""
        self._settle(limit)
        if not any(image.flaw for image in self._added):
            return turns
        marks = self._codec.image_marks

        def mark_or_line(number: int) -> str:
            flaw = self._added[number].flaw
            return _left_out(f"it {flaw}") if flaw else marks.mark(number)

        return [
            turn | {"content": marks.replace(turn["content"], mark_or_line)}
            if turn.get("content")
            else turn
            for turn in turns
        ]

    @property
    def placeholder(self) -> str:
        return self._tokens.placeholder

    def show(self, number: int) -> str:
        image = self._added[number].sized
        assert image
        self._shown.append(image)
        return image.text

    def forget_shown(self) -> None:
        """Before the conversation is rendered once more."""
        self._shown.clear()

    def digest(self, number: int) -> str:
        image = self._added[number].sized
        assert image
        return image.checked.digest

    def placed_in(self, prompt: list[int]) -> tuple[PromptImage, ...]:
        return place(prompt, self._shown, self._tokens.token_id)

    # For prompts that their callers have written

    def all_sized(self, prompts: int) -> list[SizedImage]:
        """In the order in which they were added. None may be a result's. Also raises TooLong."""
        context = self._card.max_model_len
        try:
            self._settle(context * prompts)
        except TooLong:
            raise TooLong(context) from None
        return [image.sized for image in self._added if image.sized]

    # Inside

    @property
    def _tokens(self) -> ImageTokens:
        assert self._card.images
        return self._card.images

    @property
    def _why_not_taken(self) -> str:
        return self._card.no_images or "this model takes text only"

    @property
    def _one_too_many(self) -> str:
        return f"is beyond the limit of {self._settings.max_images} in a request (--max-images)"

    def _settle(self, limit: int) -> None:
        # An agent needs its latest screenshots, so the oldest give way.
        in_results = [image for image in self._added if image.in_result]
        for image in in_results[: max(0, len(self._added) - self._settings.max_images)]:
            image.flaw = self._one_too_many
        wanted = ImagesWanted(self._fleet, urls=[], texts=[])
        tokens = 0
        by_url: dict[str, CheckedFile | None] = {}  # a whole batch may share one image
        for image in self._added:
            if image.flaw:
                continue
            try:
                if image.url not in by_url:
                    by_url[image.url] = self._file_at(image.url, wanted)
                if file := by_url[image.url]:
                    image.sized = self._sized(image.param, file, wanted)
            except BadImage as flaw:
                if not image.in_result:
                    raise bad_image(image.param, f"the image {flaw}") from None
                image.flaw = str(flaw)
            tokens += len(image.sized.ids) if image.sized else 0
            if tokens > limit:
                raise TooLong(limit)
        if wanted.urls or wanted.texts:
            # Each size takes a worker's time, and the first few may fill the context. Asking for
            # as many again as are known keeps the parses few.
            most = max(_FIRST_SIZES_ASKED, len(self._found.texts))
            raise ImagesWanted(self._fleet, wanted.urls, list(dict.fromkeys(wanted.texts))[:most])

    # These two give None if something must be looked up first, and add that to `wanted`.

    def _file_at(self, url: str, wanted: ImagesWanted) -> CheckedFile | None:
        if files.is_data_url(url):
            return files.checked(files.file_in(url, self._settings), self._settings)
        fetching.allowed_url(url, self._settings)
        fetched = self._found.files.get(url)
        if fetched is None:
            wanted.urls.append(url)
            return None
        if isinstance(fetched, str):
            raise BadImage(fetched)
        return files.checked(fetched, self._settings)

    def _sized(self, param: str, file: CheckedFile, wanted: ImagesWanted) -> SizedImage | None:
        key = TextKey(self._card.digest, self._tokens, file.width, file.height)
        if known := _texts.get(key):
            return SizedImage(param, file, *known)
        answer = self._found.texts.get(key)
        if not answer:
            wanted.texts.append(key)
            return None
        if answer.refusal:
            raise BadImage(f"has a size that the model's processor refuses: {answer.refusal}")
        ids = self._codec.encode(answer.text, add_special_tokens=False, limit=None)
        if self._tokens.token_id not in ids:
            raise BadImage("is too small for the model's processor")
        return SizedImage(param, file, *_texts.keep(key, (answer.text, ids)))


def _left_out(reason: str) -> str:
    return f"[An image was left out here: {reason}.]"
