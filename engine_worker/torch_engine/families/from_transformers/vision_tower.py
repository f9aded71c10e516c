"""From an image's pixels to the rows that stand for it in the decoder's input.

Each family joins its tower to its decoder in its own way. So the whole model is run on a prompt of
one image, and is stopped where it calls the decoder.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from engine_worker.torch_engine.families.from_transformers.image_processor import Processed
from engine_worker.torch_engine.families.from_transformers.modules import Modules


class Positions(NamedTuple):
    """For a model whose RoPE has several axes, such as time, height and width."""

    offsets: Tensor  # [axes, the image's tokens], from the position at which it starts
    shift: int  # as `Image.shift`


@dataclass(frozen=True, slots=True)
class Features:
    """Each tensor has a row for each of an image's placeholder tokens."""

    embeddings: Tensor
    has_per_layer_inputs: bool  # whether the decoder takes embeddings for each layer, as Gemma 4's
    deepstack: list[Tensor]  # added after the first layers, as in Qwen3-VL
    positions: Positions | None
    # The kinds of layer, as in `layer_types`, in which these rows attend to later ones too.
    both_ways: frozenset[str]

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in [self.embeddings, *self.deepstack])


class Unwanted(Exception):
    """Nobody waits for the image any more."""


class _ReachedDecoder(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class VisionTower:
    def __init__(self, modules: Modules, device: torch.device, dtype: torch.dtype) -> None:
        """`modules` have their tensors, and are no step's: their attention is transformers' own."""
        self.token_id: int = modules.outer.config.image_token_id
        self.worked_at = 0.0
        self.tensors = modules.vision_tensors  # by name
        self._for_text = modules.for_text
        self._outer = modules.outer
        self._decoder = modules.decoder
        self.device = device
        self._dtype = dtype
        self._is_wanted: Callable[[], bool] | None = None  # of the image that is being encoded
        for module in modules.for_images:
            module.register_forward_pre_hook(self._before_module)
            # Eager attention would take memory for each pair of a large image's patches.
            is_tower = (
                isinstance(module, PreTrainedModel) and module.config is not self._outer.config
            )
            if is_tower and module._supports_sdpa:
                module.set_attn_implementation("sdpa")

    def encode(self, image: Processed, is_wanted: Callable[[], bool] | None = None) -> Features:
        """Raises Unwanted at the first of the tower's modules before which it is not wanted."""
        self._is_wanted = is_wanted
        try:
            given = self._decoder_arguments(image)
        finally:
            self._is_wanted = None
        rows = self._placeholders(image)
        return Features(
            embeddings=given["inputs_embeds"][0, rows],
            has_per_layer_inputs=given.get("per_layer_inputs") is not None,
            deepstack=list(given.get("deepstack_visual_embeds") or ()),
            positions=self.positions(image),
            both_ways=_sees_ahead(given.get("attention_mask"), rows[0]),
        )

    def reads_the_text(self, image: Processed) -> bool:
        """Whether anything that the text's modules compute reaches an image's features."""

        def spoil(module: nn.Module, arguments: object, output: Any) -> Any:
            return output * torch.nan if isinstance(output, Tensor) else output

        with contextlib.ExitStack() as hooks:
            for module in self._for_text:
                hooks.enter_context(module.register_forward_hook(spoil))
            features = self.encode(image)
        return any(each.isnan().any() for each in [features.embeddings, *features.deepstack])

    def positions(self, image: Processed) -> Positions | None:
        """It needs no weights, so any thread may ask."""
        rope_index = getattr(self._outer.base_model, "get_rope_index", None)
        if not rope_index:
            return None
        positions, deltas = rope_index(**image.arguments)
        rows = self._placeholders(image)
        return Positions(positions[:, 0, rows[0] : rows[-1] + 1] - rows[0], shift=-int(deltas))

    def reference(self, prompt: Processed, rows: list[int]) -> Tensor:
        """The logits of these rows by transformers alone."""
        keep = torch.tensor(rows, device=self.device)
        output = self._outer(**self._on_device(prompt), use_cache=False, logits_to_keep=keep)
        logits: Tensor = output.logits[0].float()
        return logits

    @contextlib.contextmanager
    def encoding_once(self) -> Iterator[Callable[[], None]]:
        """For calls that all have the same image, which may take a CPU many seconds.

        It gives a function that makes it forget the result.
        """
        model: Any = self._outer.base_model
        encode = model.get_image_features
        results: list[Any] = []

        def encode_once(*arguments: Any, **named_arguments: Any) -> Any:
            if not results:
                results.append(encode(*arguments, **named_arguments))
            return results[0]

        model.get_image_features = encode_once
        try:
            yield results.clear
        finally:
            del model.get_image_features

    def _decoder_arguments(self, image: Processed) -> dict[str, Any]:
        def stop(decoder: nn.Module, positional: object, arguments: dict[str, Any]) -> None:
            raise _ReachedDecoder(arguments)

        try:
            with self._decoder.register_forward_pre_hook(stop, with_kwargs=True):
                self._outer(**self._on_device(image), use_cache=False)
        except _ReachedDecoder as reached:
            return reached.arguments
        raise RuntimeError("the model never called its decoder")

    def _on_device(self, image: Processed) -> dict[str, Any]:
        arguments = dict(image.arguments)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                dtype = self._dtype if value.is_floating_point() else value.dtype
                arguments[name] = value.to(self.device, dtype)
        return arguments

    def _placeholders(self, image: Processed) -> list[int]:
        return (image.tokens == self.token_id).nonzero()[:, 0].tolist()

    def _before_module(self, module: nn.Module, arguments: object) -> None:
        self.worked_at = time.monotonic()
        if self._is_wanted and not self._is_wanted():
            raise Unwanted


def _sees_ahead(masks: object, row: int) -> frozenset[str]:
    """A model that leaves its masks to its decoder has causal ones."""
    if not isinstance(masks, dict):
        return frozenset()
    # An eager mask is added to the scores, so it is 0 where a key is visible.
    return frozenset(
        kind
        for kind, mask in masks.items()
        if mask is not None and mask.dim() == 4 and bool((mask[0, 0, row, row + 1 :] == 0).any())
    )
