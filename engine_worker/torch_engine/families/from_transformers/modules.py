"""The modules of a transformers model that the engine runs, and how they come by their tensors."""

import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from engine_worker.torch_engine.parameters.base import ParameterSpec


class Modules:
    def __init__(
        self, outer: PreTrainedModel, *, with_images: bool = False, is_whole: bool = False
    ) -> None:
        """A model that `is_whole` runs in one call, so it counts as its own decoder and head."""
        self.outer = outer  # with its vision tower, if it has one
        self.head: nn.Module = outer if is_whole else outer.get_output_embeddings()
        self.decoder: PreTrainedModel = outer if is_whole else outer.get_decoder()
        if not is_whole and self.decoder.get_output_embeddings() is self.head:
            self.decoder = self.decoder.get_decoder()
        self.paths = {module: path for path, module in outer.named_modules()}

        # A wrapper's other children are for images or sound. A text model's belong to its head.
        is_wrapper = self.decoder.config is not outer.config
        roots = [self.decoder, self.head] if is_wrapper else [self.decoder, outer]
        for_text = dict.fromkeys(inner for root in roots for inner in root.modules())
        self.for_images = [
            module
            for module, path in self.paths.items()
            if with_images and module not in for_text and "audio" not in path
        ]
        self.for_text = list(for_text)
        self._used = [*for_text, *self.for_images]

        # Tied tensors are one object, which goes by the first of its names.
        self._names: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self._name_tensors(for_text)
        of_text = set(self.tensors)
        self._name_tensors(self.for_images)
        self.vision_tensors = frozenset(self.tensors.keys() - of_text)

    def _name_tensors(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for attribute, tensor in _stored_tensors(module).items():
                name = f"{self.paths[module]}.{attribute}".removeprefix(".")
                self.tensors[self._names.setdefault(id(tensor), name)] = tensor

    def parameter_spec(self, dtype: torch.dtype) -> ParameterSpec:
        """As in transformers, a few tensors that 16 bits would spoil stay in float32."""
        patterns = list(self.outer._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            patterns += self.outer._keep_in_fp32_modules or ()
        shapes = {name: tuple(each.shape) for name, each in self.tensors.items()}
        in_float32 = {name for name in shapes if any(re.search(each, name) for each in patterns)}
        return ParameterSpec(shapes, dtype, in_float32=in_float32, matrices=self.matrices())

    def matrices(self) -> set[str]:
        """The names of the tensors of linear layers, embeddings and experts."""
        tensors = []
        for module in self._used:
            if isinstance(module, nn.Linear | nn.Embedding) and module.weight.dim() == 2:
                tensors.append(module.weight)
            # transformers gives this attribute to each module that has its interface for experts.
            elif hasattr(module, "is_concatenated") and not module.is_transposed:
                tensors += [each for each in module.parameters(recurse=False) if each.dim() == 3]
        # A mixture without a shared expert may have one of width 0.
        return {self._names[id(tensor)] for tensor in tensors if tensor.numel()}

    def unused_paths(self) -> Iterator[str]:
        """Those of the outermost modules of which nothing is used."""
        used = set(self._used)
        waiting: list[nn.Module] = [self.outer]
        while waiting:
            module = waiting.pop()
            if used.isdisjoint(module.modules()):
                yield self.paths[module]
            else:
                waiting += module.children()

    def take_tensors(self, live: Mapping[str, Tensor], device: torch.device) -> None:
        self._compute_buffers(device)
        self._empty_the_rest(device)
        self._read_from(live)

    def _compute_buffers(self, device: torch.device) -> None:
        """Those that follow from the config, such as RoPE's frequencies."""
        for module in self._used:
            for attribute in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(attribute)) is not None:
                    module._buffers[attribute] = torch.zeros_like(buffer, device=device)
        self.outer.initialize_weights()

    def _empty_the_rest(self, device: torch.device) -> None:
        """A wrapper takes its device to be that of its first tensor, which may be for images."""
        for module in self.paths.keys() - self._used:
            for attribute, tensor in module._parameters.items():
                if tensor is not None:
                    empty = torch.empty(0, dtype=tensor.dtype, device=device)
                    module._parameters[attribute] = nn.Parameter(empty, requires_grad=False)

    def _read_from(self, live: Mapping[str, Tensor]) -> None:
        """From now on, the modules look up each tensor in `live` whenever they use it."""
        for module in self._used:
            stored = _stored_tensors(module)
            names: dict[str, str | None] = dict.fromkeys(module._parameters)
            for attribute, tensor in stored.items():
                names[attribute] = self._names[id(tensor)]
                module._buffers.pop(attribute, None)
            module._parameters = _LiveTensors(names, live)


class _LiveTensors(Mapping[str, Tensor | None]):
    """Stands in for a module's own parameters.

    It keeps no tensor, so a commit or a sleep that changes `live` has nothing else to change.
    """

    def __init__(self, names: dict[str, str | None], live: Mapping[str, Tensor]) -> None:
        self._names = names  # by attribute; None is one that the module leaves out, such as a bias
        self._live = live

    def __getitem__(self, attribute: str) -> Tensor | None:
        name = self._names[attribute]
        return None if name is None else self._live[name]

    def __contains__(self, attribute: object) -> bool:
        return attribute in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own tensors that a checkpoint has, by attribute."""
    return {
        attribute: tensor
        for attribute, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and attribute not in module._non_persistent_buffers_set
    }
