"""The decoder's arguments for a step in which some rows are an image's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_worker.checkpoints.library import one_line
from engine_worker.scheduling.step import Chunk, Image, ImageDemand
from engine_worker.torch_engine.batch import Batch, Indices
from engine_worker.torch_engine.families.from_transformers.image_store import ImageStore
from engine_worker.torch_engine.families.from_transformers.vision_tower import Features
from engine_worker.torch_engine.transfer import upload


class _Overlap(NamedTuple):
    """What one chunk has of one image."""

    chunk: Chunk
    chunk_rows: slice
    image: Image
    features: Features
    part: slice  # of the features' rows
    rows: Indices  # where those go in the step


def arguments_with_images(
    decoder: Any, store: ImageStore, batch: Batch, tokens: Tensor
) -> dict[str, Any] | None:
    """An image that is given up keeps its placeholders' embeddings. None if all of them are."""
    overlaps = list(_overlaps(store, batch))
    if not overlaps:
        return None
    rows = upload(np.concatenate([each.rows for each in overlaps]), tokens.device)
    first = overlaps[0].features

    def joined(tensors: list[Any]) -> Tensor:
        """Given a tensor of each overlap's features."""
        return torch.cat([each[it.part] for each, it in zip(tensors, overlaps, strict=True)])

    of_text = decoder.get_input_embeddings()(tokens[None])
    of_images = joined([each.features.embeddings for each in overlaps])
    arguments: dict[str, Any] = {
        "inputs_embeds": of_text.index_copy(1, rows, of_images[None].to(of_text.dtype)),
        "position_ids": upload(_positions(batch, overlaps), tokens.device),
    }
    if first.has_per_layer_inputs:
        # An image's are the padding token's. They are no features, since the text's updates
        # change them.
        padded = tokens.index_fill(0, rows, decoder.config.pad_token_id)
        arguments["per_layer_inputs"] = decoder.get_per_layer_inputs(padded[None], None)
    if first.deepstack:
        by_layer = zip(*(each.features.deepstack for each in overlaps), strict=True)
        arguments["deepstack_visual_embeds"] = [joined(list(layer)) for layer in by_layer]
        is_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill(0, rows, True)
        arguments["visual_pos_masks"] = is_image[None]
    return arguments


def _overlaps(store: ImageStore, batch: Batch) -> Iterator[_Overlap]:
    for chunk, chunk_rows in batch.chunk_rows():
        for image in chunk.images:
            if image.end <= chunk.start or chunk.end <= image.start:
                continue
            features = _features(store, image, chunk.image_demand)
            if not features:
                continue
            # Other tokens may lie between an image's tiles.
            is_placeholder = (
                np.array(chunk.tokens[image.start : image.end]) == store.tokens.token_id
            )
            positions = image.start + np.flatnonzero(is_placeholder)
            if len(positions) != len(features.embeddings):
                wanted = len(features.embeddings)
                raise ValueError(f"an image needs {wanted} tokens, but has {len(positions)}")
            part = slice(*np.searchsorted(positions, [chunk.start, chunk.end]).tolist())
            rows = positions[part] - chunk.start + chunk_rows.start
            yield _Overlap(chunk, chunk_rows, image, features, part, rows)


def _features(store: ImageStore, image: Image, demand: ImageDemand | None) -> Features | None:
    """None if the image is given up: nobody wants it, or it fails, such as for lack of memory."""
    if not demand:
        return store.features(image)
    if image.hash in demand.given_up:
        return None
    try:
        return store.features(image, lambda: demand.is_wanted(image))
    except Exception as error:  # the tower writes to no pool, so the rest of the step is sound
        demand.given_up[image.hash] = one_line(error)
        return None


def _positions(batch: Batch, overlaps: list[_Overlap]) -> Indices:
    """[1, rows], or [axes, 1, rows] for a RoPE of several axes."""
    if not (first := overlaps[0].features.positions):
        return batch.positions[None]
    positions = np.tile(batch.positions, (len(first.offsets), 1))
    for chunk, chunk_rows, image, features, _, _ in overlaps:
        assert features.positions
        of_chunk = positions[:, chunk_rows]
        start, end = max(image.start, chunk.start), min(image.end, chunk.end)
        earlier_shifts = sum(each.shift for each in chunk.images if each.end <= image.start)
        offsets = features.positions.offsets[:, start - image.start : end - image.start].numpy()
        of_chunk[:, start - chunk.start : end - chunk.start] = (
            image.start - earlier_shifts + offsets
        )
        of_chunk[:, end - chunk.start :] = np.arange(end, chunk.end) - earlier_shifts - image.shift
    return positions[:, None]
