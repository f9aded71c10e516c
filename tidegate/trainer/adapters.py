"""A PEFT model's adapter, as the two files that `save_pretrained` would write."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import torch
from torch import Tensor, nn

from tidegate.trainer.control import ControlClient, FleetError
from tidegate.trainer.modules import NamedTensors, gathered, is_sharded, is_tuner_layer, reshard
from tidegate.transfer.adapter_files import AdapterBody
from tidegate.transfer.names import without_wrappers

# The trainer and the workers may hold the same weights in different types.
_ROUNDING = torch.finfo(torch.bfloat16).eps
_FLOAT16_STEP = 2**-24
_TYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
}


class NotAnAdapter(TypeError):
    """The model differs from its base by more than one LoRA adapter, or has none."""


class ActiveAdapter:
    """Whether the fleet can serve it is for the fleet to say."""

    def __init__(self, model: object) -> None:
        """`model` may be wrapped, compiled or sharded, as for a push of its weights."""
        if not isinstance(model, nn.Module):
            raise NotAnAdapter(
                f"an adapter is pushed as a PEFT model, not a {type(model).__name__}"
            )
        modules = list(_modules_of(model, prefix=""))
        try:
            reshard(module for _, module in modules)
        except TypeError as error:
            raise NotAnAdapter(str(error)) from None
        parameters = list(_parameters_of(modules))
        self.is_sharded = any(is_sharded(parameter) for _, parameter in parameters)
        self._layers: list[Any] = [named for named in modules if is_tuner_layer(named[1])]
        self._name = _active_name(self._layers)
        configs: Any = next(each.peft_config for _, each in modules if "peft_config" in vars(each))
        self._config = configs[self._name]
        if self._config.peft_type != "LORA":
            raise NotAnAdapter(f"only LoRA is served, and this is {self._config.peft_type.value}")
        _check_nothing_else_trains(parameters)

    def tensors(self) -> NamedTensors:
        """Also those that the fleet will refuse, such as an embedding's, so that none is lost."""
        for path, layer in self._layers:
            for kind in layer.adapter_layer_names:
                own = getattr(layer, kind, {})
                if self._name not in own:
                    continue
                if isinstance(held := own[self._name], nn.Module):
                    yield from held.named_parameters(f"{path}.{kind}")
                else:
                    yield f"{path}.{kind}", held

    def body(self, tensors: NamedTensors) -> AdapterBody:
        """It refers to the tensors' own memory, if that is the host's."""
        config = json.dumps(self._config.to_dict(), default=sorted)  # it holds sets
        return AdapterBody(config.encode(), *_as_safetensors(tensors))

    def base_samples(self) -> dict[str, Tensor]:
        """The first, a middle and the last of the matrices that it adapts. Every rank calls it."""
        samples = {}
        for index in (0, len(self._layers) // 2, -1):
            path, layer = self._layers[index]
            weight = getattr(layer.get_base_layer(), "weight", None)
            if isinstance(weight, Tensor) and weight.is_floating_point():  # so, not quantised
                name = without_wrappers(path).removeprefix("base_model.model.")
                samples[f"{name}.weight"] = gathered(weight)
        return samples


def check_base(samples: dict[str, Tensor], control: ControlClient) -> None:
    """On other weights than it is trained on, an adapter is another model."""
    for name, own in samples.items():
        served = control.get(f"/weight_sample?{urlencode({'name': name})}")
        if served["shape"] != list(own.shape):
            continue  # one of the two holds it in a form of its own
        values = torch.tensor(served["values"])
        own_values = own.flatten()[: len(values)].to("cpu", torch.float32)
        if not torch.allclose(values, own_values, rtol=_ROUNDING, atol=_FLOAT16_STEP):
            message = f"the fleet's weights are not the adapter's base, since {name} differs"
            raise FleetError(message, 400, "base_differs")


def _as_safetensors(tensors: NamedTensors) -> list[bytes | memoryview]:
    """The file's parts. The library would copy them all twice, for a third of a swap's time."""
    entries = {}
    parts = []
    end = 0
    for name, tensor in tensors:
        if tensor.dtype not in _TYPE_CODES:
            raise NotAnAdapter(f"{name} has the type {tensor.dtype}, which is not served")
        parts.append(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        offsets = (end, end := end + tensor.nbytes)
        entries[name] = {
            "dtype": _TYPE_CODES[tensor.dtype],
            "shape": tuple(tensor.shape),
            "data_offsets": offsets,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little"), header, *parts]


def _active_name(layers: list[Any]) -> str:
    names: set[str] = {name for _, layer in layers for name in layer.active_adapters}
    if len(names) != 1:
        raise NotAnAdapter(f"the model must have one active adapter, but has {sorted(names)}")
    return names.pop()


def _modules_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, without the empty containers that are half of a PEFT model's."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None and (child._modules or child._parameters):
            yield from _modules_of(child, f"{prefix}.{name}" if prefix else name)


def _parameters_of(modules: list[tuple[str, nn.Module]]) -> NamedTensors:
    """As `named_parameters`, without a second walk through thousands of modules."""
    for path, module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{path}.{name}", parameter


def _check_nothing_else_trains(parameters: list[tuple[str, Tensor]]) -> None:
    for name, parameter in parameters:
        if parameter.requires_grad and ".lora_" not in name:
            raise NotAnAdapter(
                f"{name} is being trained too, and an adapter can't carry it; "
                "freeze it, or push the whole model"
            )
