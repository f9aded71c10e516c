"""At start-up on a GPU, take the memory that images will need, so that the pool leaves it free."""

import logging
import math
from collections.abc import Callable, Iterator

import PIL.Image
import torch

from engine_worker.torch_engine.families.from_transformers import image_store
from engine_worker.torch_engine.families.from_transformers.image_processor import Processed
from engine_worker.torch_engine.families.from_transformers.image_store import ImageStore
from engine_worker.torch_engine.parameters.arena import SpareMemory

log = logging.getLogger("tidegate.worker")

# Qwen's default limit, which is the highest. A square also gets the most tiles.
_LONGEST_SIDE = 4096
_SHORTEST_SIDE = 64


def reserve_for_images(
    store: ImageStore,
    device: torch.device,
    context: int,
    run_largest_steps: Callable[[], None],
    spare_memory: Callable[[], SpareMemory],
) -> None:
    """Encode the largest image that leaves the pool half of its memory. Torch keeps what it takes.

    Call it after the largest steps.
    """
    before = spare_memory()
    least_left = min(before.total // 2, before.largest_pool)
    for attempt, (side, image) in enumerate(_ever_smaller_images(store, context)):
        if _fits(store, device, image, run_largest_steps) and spare_memory().total >= least_left:
            if attempt:
                _warn(f"images of up to {side} x {side} pixels")
            return
        torch.cuda.empty_cache()
    _warn("no image")
    run_largest_steps()  # their memory has been given back with the images'


def _ever_smaller_images(store: ImageStore, context: int) -> Iterator[tuple[int, Processed]]:
    """Squares, each with its side. The first is the largest that a prompt can have."""
    side = _LONGEST_SIDE
    image = _square(store, side)
    if len(image.tokens) > context:
        side = math.ceil(side * math.sqrt(context / len(image.tokens)))
        image = _square(store, side)
    yield side, image
    while (side := round(side / math.sqrt(2))) >= _SHORTEST_SIDE:
        smaller = _square(store, side)
        if smaller.size < image.size:
            image = smaller
            yield side, image


def _square(store: ImageStore, side: int) -> Processed:
    return store.processor.process(PIL.Image.new("RGB", (side, side)))


def _fits(
    store: ImageStore, device: torch.device, image: Processed, run_steps: Callable[[], None]
) -> bool:
    """Whether the tower and the steps can run while the store is full."""
    try:
        held: list[object] = [
            torch.empty(image_store.FEATURE_BYTES, dtype=torch.uint8, device=device)
        ]
        features = store.tower.encode(image)
        if features.size > image_store.FEATURE_BYTES:  # the store keeps it during the next one
            held.append(store.tower.encode(image))
        run_steps()
    except torch.OutOfMemoryError:
        return False
    return True


def _warn(reserved_for: str) -> None:
    fields = {
        "reserved_for": reserved_for,
        "remedy": "lower the sizes in the checkpoint's preprocessor_config.json",
    }
    log.warning("a large image may fail for lack of GPU memory", extra={"fields": fields})
