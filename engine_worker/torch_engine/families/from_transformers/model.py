"""A transformers model as the executors see it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine_worker.checkpoints.library import one_line
from engine_worker.engines.interface import needs_sidecar
from engine_worker.torch_engine.families.from_transformers.adapted import adapting
from engine_worker.torch_engine.families.from_transformers.attention import PAGED, attending_with
from engine_worker.torch_engine.families.from_transformers.attention_probe import probe_attention
from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel, as_refusal
from engine_worker.torch_engine.families.from_transformers.experts import batch_few_rows
from engine_worker.torch_engine.families.from_transformers.image_comparison import ImageTrial
from engine_worker.torch_engine.families.from_transformers.image_memory import reserve_for_images
from engine_worker.torch_engine.families.from_transformers.image_processor import ImageProcessor
from engine_worker.torch_engine.families.from_transformers.image_rows import arguments_with_images
from engine_worker.torch_engine.families.from_transformers.image_store import ImageStore
from engine_worker.torch_engine.families.from_transformers.mixers import Mixers
from engine_worker.torch_engine.families.from_transformers.routing import RoutingRecorder
from engine_worker.torch_engine.families.from_transformers.vision_tower import VisionTower
from engine_worker.torch_engine.families.model import Executor, Kernels, float32_logits
from engine_worker.torch_engine.parameters.arena import SpareMemory
from engine_worker.torch_engine.parameters.base import Parameters
from engine_worker.torch_engine.pool import Pool


class TransformersModel:
    """A step's rows go through the decoder as one sequence, each row with its own position."""

    def __init__(
        self, empty_model: EmptyModel, parameters: Parameters, device: torch.device
    ) -> None:
        """The parameters must have their first values. Raises StartupError."""
        self.device = device
        self.dtype = parameters.dtype
        self.vocab_size = empty_model.vocab_size
        with as_refusal("the model's code in transformers fails on paged attention"):
            modules = empty_model.build(self.dtype)
            modules.take_tensors(parameters.live, device)
            self._outer = modules.outer
            self._decoder = modules.decoder
            self.decoder_modules = {modules.paths[each]: each for each in self._decoder.modules()}
            _use_grouped_products(self._decoder)
            self._mixers = Mixers(self._decoder, device)
            self.states = self._mixers.states
            self.attention = probe_attention(self._decoder, device)
        if not (self.attention or self.states):
            raise needs_sidecar("the model has no attention that transformers can replace")
        self._decoder.set_attn_implementation(PAGED)
        if type(modules.head) is nn.Linear:
            modules.head.forward = functools.partial(_project_in_float32, modules.head)  # type: ignore[method-assign]

        self.images: ImageStore | None = None
        self.no_images: str | None = None
        if empty_model.processor:
            with self._or_text_alone():
                self._take_images(empty_model, empty_model.processor, parameters)

    def _take_images(
        self, empty_model: EmptyModel, processor: ImageProcessor, parameters: Parameters
    ) -> None:
        modules = empty_model.build(self.dtype, with_images=True)
        modules.take_tensors(parameters.live, self.device)
        _use_grouped_products(modules.decoder)
        self.images = ImageStore(
            processor, VisionTower(modules, self.device, self.dtype), parameters
        )
        self._trial = ImageTrial.run(self.images, self.vocab_size)
        kinds = self._trial.both_ways
        self.images.both_ways = bool(kinds)
        self.attention = tuple(
            layer._replace(
                both_ways=("sliding_attention" if layer.window else "full_attention") in kinds
            )
            for layer in self.attention
        )

    def record_routing(
        self, most_rows: int, make_executor: Callable[[Pool], Executor]
    ) -> RoutingRecorder:
        return RoutingRecorder(self, self._decoder, most_rows, make_executor)

    def batch_experts_of_few_rows(self, most_bytes: int) -> None:
        batch_few_rows(self._decoder, most_bytes)

    def check_images(self, make_executor: Callable[[Pool], Executor], tolerance: float) -> None:
        """Gives up images unless one gets the answers that transformers gives."""
        if self.images:
            with self._or_text_alone():
                self._trial.compare(self, make_executor, tolerance)

    def reserve_image_memory(
        self,
        context: int,
        run_largest_steps: Callable[[], None],
        spare_memory: Callable[[], SpareMemory],
    ) -> None:
        """Gives up images if a large one fails for another cause than memory."""
        if self.images:
            with self._or_text_alone():
                reserve_for_images(
                    self.images, self.device, context, run_largest_steps, spare_memory
                )

    @contextlib.contextmanager
    def _or_text_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each family's code has its own ways to fail
            self.images = None
            self.no_images = f"an image failed its check at start-up ({one_line(error)})"

    def forward(self, tokens: Tensor, outputs: Tensor | None, kernels: Kernels) -> Tensor:
        arguments = None
        if self.images and kernels.batch.has_images:
            arguments = arguments_with_images(self._decoder, self.images, kernels.batch, tokens)
        if not arguments:
            arguments = {"input_ids": tokens[None], "position_ids": kernels.positions[None]}
        with (
            attending_with(kernels, self.attention),
            adapting(kernels.batch.adapters),
            self._mixers.running(kernels.batch, kernels.states),
        ):
            decoded = self._decoder(**arguments, use_cache=False)
        hidden: Tensor = decoded.last_hidden_state[0]
        return hidden if outputs is None else hidden[outputs]

    def logits(self, hidden: Tensor) -> Tensor:
        """Families scale or cap their logits in the forward pass of the whole model.

        So that is run, with the work of its decoder already done.
        """
        tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
        with _answering([self._decoder, self._outer.base_model], _Decoded(hidden[None])):
            logits: Tensor = self._outer(input_ids=tokens, use_cache=False).logits[0]
        return logits.float()

    def eager_logits(self, tokens: Tensor) -> Tensor:
        """Of one whole sequence, by transformers' own attention."""
        self._decoder.set_attn_implementation("eager")
        try:
            logits: Tensor = self._outer(input_ids=tokens[None], use_cache=False).logits[0]
        finally:
            self._decoder.set_attn_implementation(PAGED)
        return logits.float()


class _Decoded:
    """What a decoder returns, with nothing but its hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


@contextlib.contextmanager
def _answering(modules: list[nn.Module], answer: _Decoded) -> Iterator[None]:
    """Calls of `modules` return `answer`, and compute nothing."""

    def forward(*arguments: Any, **named_arguments: Any) -> _Decoded:
        return answer

    for module in modules:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("forward", None)


def _use_grouped_products(decoder: Any) -> None:
    """transformers' default sometimes copies an expert's matrices for each row that uses it."""
    if decoder.config._experts_implementation == "auto":
        decoder.set_experts_implementation("grouped_mm")


def _project_in_float32(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = float32_logits(hidden[0], head.weight)[None]
    return logits if head.bias is None else logits + head.bias
