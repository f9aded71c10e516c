"""Recording the experts that a mixture chooses, from what its modules of experts are given.

Each sparse layer copies its ids into one buffer on the device. That waits for nothing, and the
buffer never moves, so a CUDA graph holds the copies like any other kernel.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engine_worker.engines.interface import NO_EXPERTS, LaunchedStep, cannot_record
from engine_worker.scheduling.pools import Spare
from engine_worker.scheduling.step import Result
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.pool import Pool, small_pool
from engine_worker.torch_engine.transfer import download
from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.sampling import Sampling

_LAYER = re.compile(r"\.(\d+)\.")
_SPARSE_CLASS = re.compile("Expert|MoE|Moe[A-Z]\\w*Block")
# Their routers may choose an expert that does nothing, and then pass on a real one's id.
_WITH_EMPTY_EXPERTS = {"zaya", "longcat_flash"}
_PROBED_ROWS = 3


def sparse_layers(decoder: Any) -> dict[int, Any]:
    """Each one's module of experts, by its index. Needs no tensors. Raises StartupError."""
    family = decoder.config.model_type
    # transformers gives this attribute to each module that has its interface for experts.
    found = {
        path: each for path, each in decoder.named_modules() if hasattr(each, "is_concatenated")
    }
    if not found:
        if any(_SPARSE_CLASS.search(type(each).__name__) for each in decoder.modules()):
            raise cannot_record(f"{family} doesn't use transformers' interface for experts")
        raise cannot_record(NO_EXPERTS)
    if family in _WITH_EMPTY_EXPERTS:
        raise cannot_record(f"{family} may route to no expert, and its code hides when it does")
    layers = {int(match[1]): each for path, each in found.items() if (match := _LAYER.search(path))}
    if len(layers) < len(found) or max(layers) >= decoder.config.num_hidden_layers:
        raise cannot_record(f"{family} doesn't have one set of experts for each sparse layer")
    return layers


class RoutingRecorder:
    def __init__(
        self, model: Model, decoder: Any, most_rows: int, make_executor: Callable[[Pool], Executor]
    ) -> None:
        """`most_rows` must cover every graph. Raises StartupError."""
        self._layers = sparse_layers(decoder)
        experts = max(each.num_experts for each in self._layers.values())
        top_k = self._find_top_k(make_executor(small_pool(model, blocks=1, slots=1)))
        self.shape = ExpertShape(decoder.config.num_hidden_layers, top_k, experts)
        # Few of torch's operators take uint16, and no model has enough experts to need its top bit.
        dtype = torch.uint8 if self.shape.dtype.itemsize == 1 else torch.int16
        size = (most_rows, self.shape.layers, self.shape.top_k)
        self._fixed = torch.zeros(size, dtype=dtype, device=model.device)
        self._larger = self._fixed[:0]  # for a step that an image has taken past its budget
        for layer, module in self._layers.items():
            hook = functools.partial(self._record, layer)
            module.register_forward_pre_hook(hook, with_kwargs=True)

    def with_experts(self, batch: Batch, sample: Callable[[], LaunchedStep]) -> LaunchedStep:
        """Right after the batch's forward pass. The wait for `sample` covers the download too."""
        recorded = self._buffer(len(batch.tokens))
        on_host = download(recorded) if recorded.is_cuda else recorded.clone()
        return _RecordedStep(sample(), on_host, batch.offsets, self.shape)

    @torch.inference_mode()
    def records_with(self, executor: Executor, spare: Spare) -> bool:
        """Whether a decode on it writes every sparse layer's ids. Overwrites `spare`."""
        batch = Batch.of([spare.chunk([0], 1, range(1), Sampling(max_tokens=1))])
        layers = list(self._layers)
        untouched = []
        for filler in (0, 1):  # either may be an expert's id, but no layer chooses both
            self._fixed[0, layers] = filler
            executor.run(batch)
            untouched.append((self._fixed[0, layers] == filler).all(1))
        return not (untouched[0] & untouched[1]).any()

    def _record(self, layer: int, _: nn.Module, given: Any, named: dict[str, Any]) -> None:
        ids = _ids_among(given, named)
        self._buffer(len(ids))[:, layer].copy_(ids)

    def _buffer(self, rows: int) -> Tensor:
        if rows <= len(self._fixed):
            return self._fixed[:rows]
        if rows > len(self._larger):
            self._larger = self._fixed.new_zeros(rows, *self._fixed.shape[1:])
        return self._larger[:rows]

    def _find_top_k(self, executor: Executor) -> int:
        shapes: dict[nn.Module, list[torch.Size]] = {each: [] for each in self._layers.values()}

        def note(module: nn.Module, given: Any, named: dict[str, Any]) -> None:
            shapes[module].append(_ids_among(given, named).shape)

        hooks = [each.register_forward_pre_hook(note, with_kwargs=True) for each in shapes]
        chunk = Spare([0], {}, []).chunk(
            [0] * _PROBED_ROWS, _PROBED_ROWS, range(_PROBED_ROWS), Sampling(max_tokens=1)
        )
        executor.run(Batch.of([chunk]))
        for hook in hooks:
            hook.remove()
        match list({tuple(calls) for calls in shapes.values()}):
            case [[[rows, top_k]]] if rows == _PROBED_ROWS:
                return int(top_k)
        raise cannot_record("its layers don't each route a token once, to equally many experts")


def _ids_among(given: tuple[Tensor, ...], named: dict[str, Tensor]) -> Tensor:
    """The interface's arguments are the rows, their experts' ids, and those experts' weights."""
    return given[1] if len(given) > 1 else named["top_k_index"]


@dataclass(slots=True)
class _RecordedStep:
    step: LaunchedStep
    recorded: Tensor
    offsets: list[int]
    shape: ExpertShape

    def collect(self) -> list[Result]:
        results = self.step.collect()
        rows = self.recorded.numpy().view(self.shape.dtype)
        for result, start, end in zip(results, self.offsets, self.offsets[1:], strict=False):
            result.experts = rows[start:end]
        return results
