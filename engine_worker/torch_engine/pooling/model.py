"""A padded batch through transformers' code, and then through the pooling and the layers."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine_worker.checkpoints.pipeline import Dense, Layer, LayerNorm, Mode, Normalize
from engine_worker.engines.pooling import Input
from engine_worker.torch_engine.parameters.base import Parameters
from engine_worker.torch_engine.pooling.empty_model import EmptyPoolingModel


class PoolingModel:
    def __init__(
        self, empty_model: EmptyPoolingModel, parameters: Parameters, device: torch.device
    ) -> None:
        """The parameters must have their first values."""
        modules = empty_model.build(parameters.dtype)
        modules.take_tensors(parameters.live, device)
        self._outer = modules.outer
        self._config = modules.outer.config.get_text_config()
        self._pad_token: int | None = getattr(self._config, "pad_token_id", None)
        self._pipeline = empty_model.pipeline
        self._takes_types = empty_model.text.gives_types
        self._live = parameters.live
        self._device = device
        self._between_layers: Callable[[], None] = lambda: None
        for stack in self._outer.modules():
            for layer in stack if isinstance(stack, nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: self._between_layers())

    def forward(self, inputs: list[Input], between_layers: Callable[[], None]) -> Tensor:
        """Float32 [inputs, dimensions]."""
        self._between_layers = between_layers
        tokens = self._padded(inputs)
        columns = [(len(each.tokens), *each.pooled) for each in inputs]
        lengths, second_starts, skips = torch.tensor(columns, device=self._device).T[..., None]
        positions = torch.arange(tokens.shape[1], device=self._device)
        is_token = positions < lengths  # [inputs, longest]

        arguments: dict[str, Any] = {"input_ids": tokens, "attention_mask": is_token.long()}
        if self._takes_types:
            is_second = is_token & (positions >= second_starts) & (second_starts > 0)
            arguments["token_type_ids"] = is_second.long()
        output = self._outer(**arguments)
        if not self._pipeline.modes:
            scores: Tensor = output.logits.float()
            return scores

        hidden = output.last_hidden_state.float()
        counts = is_token & (positions >= skips)
        vectors = torch.cat([_pool(mode, hidden, counts) for mode in self._pipeline.modes], 1)
        for name, layer in self._pipeline.layers.items():
            tensors = {each: self._live[f"{name}.{each}"] for each in layer.tensor_shapes()}
            vectors = _apply(layer, tensors, vectors)
        return vectors

    def _padded(self, inputs: list[Input]) -> Tensor:
        """On the right, so that each token has the position that it would have alone."""
        pad_token = self._pad_token
        if pad_token is None or not 0 <= pad_token < self._config.vocab_size:
            # A decoder's head finds the end of an input by the config's padding token.
            used = set().union(*(each.tokens for each in inputs))
            pad_token = next(token for token in count() if token not in used)
            self._config.pad_token_id = pad_token
        longest = max(len(each.tokens) for each in inputs)
        tokens = np.full((len(inputs), longest), pad_token, np.int64)
        for row, each in zip(tokens, inputs, strict=True):
            row[: len(each.tokens)] = each.tokens
        return torch.from_numpy(tokens).to(self._device)


def _pool(mode: Mode, hidden: Tensor, counts: Tensor) -> Tensor:
    """`hidden` is [inputs, longest, width], and `counts` says which of its rows are pooled."""
    rows = torch.arange(len(hidden), device=hidden.device)
    ranks = counts * torch.arange(1, counts.shape[1] + 1, device=hidden.device)
    if mode == "cls":
        return hidden[rows, counts.int().argmax(1)]
    if mode == "max":
        return hidden.masked_fill(~counts[..., None], -torch.inf).amax(1)
    hidden = hidden.masked_fill(~counts[..., None], 0)  # a row of padding may hold NaN
    if mode == "lasttoken":
        return hidden[rows, ranks.argmax(1)]
    weights = (ranks if mode == "weightedmean" else counts).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    sums = (weights[:, None] @ hidden)[:, 0]
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _apply(layer: Layer, tensors: Mapping[str, Tensor], vectors: Tensor) -> Tensor:
    match layer:
        case Normalize():
            return F.normalize(vectors, dim=1)
        case LayerNorm():
            return F.layer_norm(
                vectors, [layer.width], tensors["norm.weight"], tensors["norm.bias"]
            )
        case Dense():
            projected = F.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias"))
            activated: Tensor = getattr(nn, layer.activation)()(projected)
            if not layer.adds_input:
                return activated
            residual = tensors.get("residual.weight")
            return activated + (vectors if residual is None else F.linear(vectors, residual))
