"""What the worker needs of an engine whose model takes images."""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from engine_worker.scheduling.step import Image
from tidegate.protocol.images import ImageTokens


class ImageLayout(NamedTuple):
    """What an image becomes in a prompt. That depends on its size alone."""

    text: str  # takes the placeholder's place
    tokens: int  # how many of that text's are `ImageTokens.token_id`
    shift: int  # as `Image.shift`


class ImageEncoder(Protocol):
    """A step encodes the images that its chunks overlap. This is the work that can go before."""

    tokens: ImageTokens
    both_ways: bool  # whether an image's tokens attend to its later ones too
    in_pieces: bool  # whether it is so slow that images are to be encoded between steps

    @property
    def worked_at(self) -> float:
        """When a step last got further with an image, by the monotonic clock."""

    def layout(self, width: int, height: int) -> ImageLayout:
        """Blocks. Raises ValueError for a size that the model can't take."""

    def prepare(self, image: Image) -> None:
        """Decode and resize it, if that is worth the memory, so that no step has to.

        It blocks, may run while steps do, and raises ValueError for a bad image.
        """

    def is_encoded(self, image: Image) -> bool:
        """By the live weights, so that a step would not have to."""

    def encode_piece(
        self, image: Image, should_stop: Callable[[], bool], needed: Collection[bytes]
    ) -> None:
        """Get further with it, on the steps' thread. A new tower starts from the top.

        It must be given the same image until that is encoded, has raised or is abandoned. The
        images whose hashes are `needed` stay encoded.
        """

    def abandon_pieces(self) -> None:
        """Drop the image that is partly encoded, if one is. Called on the steps' thread."""

    def forget(self) -> None:
        """Give back the memory of the images that it has encoded. Called on the steps' thread."""


def runs_of(token_id: int, tokens: list[int], start: int, end: int) -> tuple[range, ...]:
    """The unbroken runs of that token between two positions."""
    runs = []
    for token, run in itertools.groupby(range(start, end), tokens.__getitem__):
        if token == token_id:
            positions = list(run)
            runs.append(range(positions[0], positions[-1] + 1))
    return tuple(runs)
