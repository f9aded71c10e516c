"""What is kept of images between steps: pixels that wait for a step, and features after it."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection

import PIL.Image

from engine_worker.engines.images import ImageLayout
from engine_worker.scheduling.step import Image
from engine_worker.torch_engine.families.from_transformers.image_processor import (
    ImageProcessor,
    Processed,
)
from engine_worker.torch_engine.families.from_transformers.piecewise import Piecewise
from engine_worker.torch_engine.families.from_transformers.vision_tower import (
    Features,
    Unwanted,
    VisionTower,
)
from engine_worker.torch_engine.parameters.base import Parameters
from tidegate.protocol.image_files import BadImage, read_image
from tidegate.protocol.images import ImageTokens
from tidegate.runtime.recent import Recent

# On the model's device. The newest image, and those that are `needed`, stay whatever their size.
FEATURE_BYTES = 256 << 20
_PREPARED_BYTES = 1 << 30  # on the host. Past that, a step prepares its own images.
_LAYOUT_CHARACTERS = 8 << 20
_MOST_HASHES = 4096


class ImageStore:
    """The torch engine's `ImageEncoder`."""

    both_ways = False  # the model sets it at start-up

    def __init__(
        self, processor: ImageProcessor, tower: VisionTower, parameters: Parameters
    ) -> None:
        self.processor = processor
        self.tower = tower
        self.in_pieces = tower.device.type == "cpu"
        self.tokens = ImageTokens(processor.placeholder, tower.token_id, processor.settings)
        self._layouts: Recent[tuple[int, int], ImageLayout]
        self._layouts = Recent(_LAYOUT_CHARACTERS, lambda layout: len(layout.text))
        self._parameters = parameters
        parameters.for_images = tower.tensors
        self._image_commits = parameters.image_commits  # whose weights made the features
        # These two are by hash, with the last used at the end.
        self._features: OrderedDict[bytes, Features] = OrderedDict()
        self._used_at: OrderedDict[bytes, int] = OrderedDict()  # after how many commits
        # The images that are waiting for their steps hold these.
        self._prepared: weakref.WeakValueDictionary[bytes, Processed]
        self._prepared = weakref.WeakValueDictionary()
        self._unfinished: Piecewise[Features] | None = None

    @property
    def worked_at(self) -> float:
        return self.tower.worked_at

    def layout(self, width: int, height: int) -> ImageLayout:
        size = (width, height)
        if known := self._layouts.get(size):
            return known
        blank = self.processor.process(PIL.Image.new("RGB", size))
        return self._layouts.keep(size, self.layout_of(blank))

    def layout_of(self, image: Processed) -> ImageLayout:
        count = int((image.tokens == self.tokens.token_id).sum())
        if not count:
            raise ValueError("the model's processor makes no token of it")
        positions = self.tower.positions(image)
        return ImageLayout(image.text, count, positions.shift if positions else 0)

    def prepare(self, image: Image) -> None:
        if self.is_encoded(image) or self._used_at.get(image.hash) == self._parameters.commits:
            return  # its features are cached, or its blocks are likely to be
        pixels = self._prepared.get(image.hash)
        if not pixels and sum(each.size for each in self._prepared.values()) < _PREPARED_BYTES:
            pixels = self._prepared[image.hash] = self._process(image)
        image.pixels = pixels

    def features(self, image: Image, is_wanted: Callable[[], bool] = lambda: True) -> Features:
        """Called on the steps' thread. Raises Unwanted."""
        if self._is_outdated():
            self.forget()
        if image.hash not in self._features:
            if not is_wanted():
                raise Unwanted
            self._keep(image, self.tower.encode(self._pixels(image), is_wanted))
        image.pixels = None
        self._note_use(image)
        return self._features[image.hash]

    def is_encoded(self, image: Image) -> bool:
        return image.hash in self._features and not self._is_outdated()

    def encode_piece(
        self, image: Image, should_stop: Callable[[], bool], needed: Collection[bytes]
    ) -> None:
        if self._is_outdated():
            self.forget()
        encoding, self._unfinished = self._unfinished, None
        if not encoding:
            # Not a part of the pieces, since it takes the processor's lock.
            pixels = self._pixels(image)
            encoding = Piecewise(lambda: self.tower.encode(pixels))
        if features := encoding.advance(should_stop):
            self._keep(image, features, needed)
        else:
            self._unfinished = encoding

    def abandon_pieces(self) -> None:
        if self._unfinished:
            self._unfinished.abandon()
            self._unfinished = None

    def forget(self) -> None:
        self.abandon_pieces()
        self._features.clear()
        self._used_at.clear()
        self._image_commits = self._parameters.image_commits

    def depend_on_the_text(self) -> None:
        """For a model whose text tensors go into an image's features too."""
        self._parameters.for_images = frozenset(self._parameters.shapes)

    def _is_outdated(self) -> bool:
        return self._image_commits != self._parameters.image_commits

    def _keep(self, image: Image, features: Features, needed: Collection[bytes] = ()) -> None:
        size = features.size + sum(each.size for each in self._features.values())
        for hash in [each for each in self._features if each not in needed]:
            if size <= FEATURE_BYTES and len(self._features) < _MOST_HASHES:
                break
            size -= self._features.pop(hash).size
        self._features[image.hash] = features
        image.pixels = None
        self._note_use(image)

    def _note_use(self, image: Image) -> None:
        self._features.move_to_end(image.hash)
        self._used_at[image.hash] = self._parameters.commits
        self._used_at.move_to_end(image.hash)
        if len(self._used_at) > _MOST_HASHES:
            self._used_at.popitem(last=False)

    def _pixels(self, image: Image) -> Processed:
        return image.pixels if isinstance(image.pixels, Processed) else self._process(image)

    def _process(self, image: Image) -> Processed:
        try:
            return self.processor.process(read_image(image.file))
        except BadImage as error:
            raise ValueError(f"it {error}") from error
