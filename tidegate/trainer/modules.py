"""A module's tensors as its checkpoint would hold them: whole, and with PEFT's adapters merged."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

NamedTensors = Iterator[tuple[str, Tensor]]


def is_sharded(tensor: Tensor) -> bool:
    """Over the trainer's ranks, as FSDP2's tensors are."""
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def gathered(tensor: Tensor) -> Tensor:
    """If the tensor is sharded, every rank must call this."""
    if not is_sharded(tensor):
        return tensor.detach()
    sharded: Any = tensor.detach()
    # A shard that is offloaded to the host can be gathered only on its mesh's devices.
    full: Tensor = sharded.to(sharded.device_mesh.device_type).full_tensor()
    return full


def is_sharded_module(model: nn.Module) -> bool:
    reshard(model.modules())
    return any(is_sharded(parameter) for parameter in model.parameters())


def tensors_of(model: nn.Module) -> NamedTensors:
    """Each is gathered or merged only when it is asked for. The model is left as it was."""
    reshard(model.modules())
    return _walk(model, prefix="", seen=set())


def reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass, FSDP2 may show whole copies of some parameters, in another type."""
    for module in modules:
        if _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # type: ignore[operator]
        if _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise TypeError(
                "FullyShardedDataParallel flattens its parameters; push its full state_dict() "
                "from one rank, or shard the model with fully_shard"
            )


def _walk(module: Any, prefix: str, seen: set[int]) -> NamedTensors:
    """`seen` has the tensors so far. One that is tied to an earlier one is left out."""
    if _is_instance(module, "peft", "PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise TypeError("a learned prompt can't be merged into a model's weights")
        yield from _walk(module.get_base_model(), prefix, seen)
    elif _is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        yield from _walk(_module_in_use(module), prefix, seen)
    elif is_tuner_layer(module):
        for name, tensor in _merged(module).items():
            yield prefix + name, tensor
    else:
        for name, tensor in _own_tensors(module):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield prefix + name, gathered(tensor)
        for name, child in module.named_children():
            yield from _walk(child, f"{prefix}{name}.", seen)


def _own_tensors(module: nn.Module) -> NamedTensors:
    yield from module.named_parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
            yield name, buffer


def _module_in_use(wrapper: Any) -> Any:
    """PEFT wraps a module that it trains in full or in a few rows, and keeps the original."""
    if hasattr(wrapper, "token_adapter"):
        return wrapper.token_adapter
    if wrapper.disable_adapters or not wrapper.active_adapters:
        return wrapper.original_module
    return wrapper.modules_to_save[wrapper.active_adapters[0]]


@torch.no_grad()
def _merged(layer: nn.Module) -> dict[str, Tensor]:
    """PEFT merges in place, and undoing that would leave rounding errors in the trainer's model.

    So it does its merging on copies, which stand in for the layer's parameters during one call.
    """
    merging = _Merging(layer)
    copies = {name: gathered(tensor).clone() for name, tensor in merging.named_parameters()}
    merged: dict[str, Tensor] = torch.func.functional_call(merging, copies)
    return merged


class _Merging(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer

    def forward(self) -> dict[str, Tensor]:
        # Adapters of several parameters of one module are nested in each other.
        tuners = [module for module in self.layer.modules() if is_tuner_layer(module)]
        unmerged = [tuner for tuner in tuners if not tuner.merged and not tuner.disable_adapters]
        for tuner in unmerged:
            tuner.merge()
        base = self.layer.get_base_layer()
        merged = {name: tensor.detach().clone() for name, tensor in _own_tensors(base)}
        for tuner in unmerged:
            if tuner.merged:
                tuner.unmerge()
        return merged


def is_tuner_layer(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_instance(value: object, library: str, class_name: str) -> bool:
    """A trainer that has not imported a library has none of its objects, and may lack it."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))
