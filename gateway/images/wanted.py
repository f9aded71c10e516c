"""What a parse asks for, and what it is given when it is run again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tidegate.protocol.images import ImageText, ImageTokens


class TextKey(NamedTuple):
    """All that decides which text an image becomes."""

    model_digest: str
    tokens: ImageTokens
    width: int
    height: int


class ImagesWanted(Exception):
    def __init__(self, fleet: str, urls: list[str], texts: list[TextKey]) -> None:
        super().__init__(fleet, urls, texts)
        self.fleet = fleet
        self.urls = urls
        self.texts = texts


@dataclass(frozen=True, slots=True)
class Found:
    # By URL: the file, or else why there is none, in words that complete "the image ...".
    files: Mapping[str, bytes | str] = field(default_factory=dict)
    texts: Mapping[TextKey, ImageText] = field(default_factory=dict)


NOTHING_FOUND = Found()
