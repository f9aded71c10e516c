"""The few steps of start-up that differ between our own model code and transformers'."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.engines.images import ImageEncoder
from engine_worker.engines.interface import NO_EXPERTS, cannot_record
from engine_worker.torch_engine.adapters.loaded import Target
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.parameters.arena import SpareMemory
from engine_worker.torch_engine.parameters.base import Parameters, ParameterSpec
from engine_worker.torch_engine.pool import Pool

if TYPE_CHECKING:
    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel
    from engine_worker.torch_engine.families.from_transformers.routing import RoutingRecorder


def parameter_spec_of(config: "ModelConfig | EmptyModel", dtype: torch.dtype) -> ParameterSpec:
    if isinstance(config, ModelConfig):
        return ParameterSpec.native(config, dtype)
    return config.parameter_spec(dtype)


def make_model(
    config: "ModelConfig | EmptyModel", parameters: Parameters, device: torch.device
) -> Model:
    """The parameters must have their first values. Raises StartupError."""
    if isinstance(config, ModelConfig):
        return Llama(config, parameters, device)
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    return TransformersModel(config, parameters, device)


def check_model(model: Model, make_executor: Callable[[Pool], Executor]) -> None:
    """Tests cover our own code. transformers has too many families, so each proves itself."""
    if isinstance(model, Llama):
        return
    from engine_worker.torch_engine.families.from_transformers.comparison import (
        TOLERANCES,
        compare_with_eager,
    )
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    compare_with_eager(model, make_executor)
    model.check_images(make_executor, TOLERANCES[model.dtype])


def adapter_targets(
    model: Model, parameters: Parameters, make_executor: Callable[[Pool], Executor]
) -> dict[str, Target]:
    """The projections that take a step's adapters from now on. Raises StartupError."""
    if isinstance(model, Llama):
        return _native_targets(parameters)
    from engine_worker.torch_engine.families.from_transformers.adapter_probe import (
        adapt_projections,
    )
    from engine_worker.torch_engine.families.from_transformers.empty_model import as_refusal
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    with as_refusal("the model's code in transformers fails with --enable-lora"):
        return adapt_projections(model, make_executor)


def _native_targets(parameters: Parameters) -> dict[str, Target]:
    targets = {}
    for name, (fused_name, values) in parameters.locations.items():
        if name.endswith("_proj.weight"):
            inputs = parameters.shapes[fused_name][1]
            columns = slice(values.start // inputs, values.stop // inputs)
            projection = fused_name.removesuffix(".weight")
            targets[name.removesuffix(".weight")] = Target(projection, inputs, columns)
    return targets


def check_has_experts(config: "ModelConfig | EmptyModel") -> None:
    """Raises StartupError unless their routing can be recorded. It needs no weights."""
    if isinstance(config, ModelConfig):
        raise cannot_record(NO_EXPERTS)
    from engine_worker.torch_engine.families.from_transformers.routing import sparse_layers

    sparse_layers(config.decoder)


def record_routing(
    model: Model, most_rows: int, make_executor: Callable[[Pool], Executor]
) -> "RoutingRecorder":
    """Of every forward pass from now on. Raises StartupError."""
    if isinstance(model, Llama):
        raise cannot_record(NO_EXPERTS)
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    return model.record_routing(most_rows, make_executor)


def reserve_image_memory(
    model: Model,
    context: int,
    run_largest_steps: Callable[[], None],
    spare_memory: Callable[[], SpareMemory],
) -> None:
    """As `reserve_for_images`, if the model takes images. Only after `check_model`."""
    if isinstance(model, Llama):
        return
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    model.reserve_image_memory(context, run_largest_steps, spare_memory)


def images_of(model: Model) -> tuple[ImageEncoder | None, str | None]:
    """As `Engine.images` and `Engine.no_images`. Only after `check_model`."""
    if isinstance(model, Llama):
        return None, None
    from engine_worker.torch_engine.families.from_transformers.model import TransformersModel

    assert isinstance(model, TransformersModel)
    return model.images, model.no_images
