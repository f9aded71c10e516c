"""A LoRA adapter, made from the bytes of PEFT's two files and checked against the model.

An adapted projection gives `W x + scale * B (A x)`. Everything here raises WeightsError.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import orjson
import xxhash

from engine_worker.checkpoints.lora_config import CONFIG_FILE, Scaling, parse_lora_config
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.stored import TensorInMemory, tensors_in_memory
from engine_worker.checkpoints.tensor import WeightsError, not_finite
from tidegate.transfer.adapter_files import LoraFiles
from tidegate.transfer.names import without_wrappers

TENSOR_FILE = "adapter_model.safetensors"
Matrix = npt.NDArray[np.float32]

_HALF_OF_A_PAIR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_AS_IN_A_STATE_DICT = re.compile(r"\.lora_[AB]\.[^.]+\.weight$")
# What a multimodal model puts before the names in its text model, now and in earlier releases.
_WRAPPER = re.compile(r"(model\.language_model|language_model\.model|language_model|model)\.")
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LONGEST_NAME = 500
_SPARE_BYTES = 64 << 20


class Pair(NamedTuple):
    """The matrices may be views of the file's bytes."""

    a: Matrix  # [rank, inputs]
    b: Matrix  # [outputs, rank]
    scale: float


@dataclass(frozen=True, slots=True, eq=False)
class Lora:
    fingerprint: str  # of its maths, so it is the same on any worker
    rank: int  # the highest of its pairs'
    # By the model's name for the projection, such as "model.layers.0.mlp.up_proj".
    pairs: Mapping[str, Pair] = field(repr=False)
    files: LoraFiles = field(repr=False)  # for a peer
    commit: str | None = None  # of its source on the hub


def parse_lora(files: LoraFiles, spec: CheckpointSpec, max_rank: int) -> Lora:
    """Blocks for as long as a few passes over the tensors take."""
    config = parse_lora_config(files.config)
    halves = _halves_by_module(files.tensors)
    modules = sorted(halves)
    given = {
        module: _pair(module, halves[module], scaling, max_rank)
        for module, scaling in zip(modules, config.scalings(modules), strict=True)
    }
    pairs = _by_projection(given, spec)
    rank = max(len(pair.a) for pair in pairs.values())
    return Lora(_fingerprint(given), rank, pairs, files)


def most_tensor_bytes(spec: CheckpointSpec, max_rank: int) -> int:
    """No adapter that `parse_lora` would take has a larger file of tensors."""
    widths = sum(sum(shape) for shape in spec.shapes.values() if len(shape) == 2)
    return widths * max_rank * np.dtype(np.float64).itemsize + _SPARE_BYTES


def _halves_by_module(data: bytes | memoryview) -> dict[str, dict[str, Matrix]]:
    tensors = tensors_in_memory(TENSOR_FILE, data)
    if not tensors:
        raise WeightsError(f"{TENSOR_FILE} holds no tensor")

    halves: dict[str, dict[str, Matrix]] = {}
    for tensor in tensors:
        name = tensor.name
        match = len(name) <= _LONGEST_NAME and _HALF_OF_A_PAIR.fullmatch(without_wrappers(name))
        if not match:
            raise _not_half_of_a_pair(name[:_LONGEST_NAME])
        of_module = halves.setdefault(match["module"], {})
        if match["half"] in of_module:
            raise WeightsError(f"tensor {name} is there twice, under different prefixes")
        of_module[match["half"]] = _in_float32(tensor)
    return halves


def _not_half_of_a_pair(name: str) -> WeightsError:
    advice = "only the projections in a model's layers can be adapted, not its embedding or head"
    if _AS_IN_A_STATE_DICT.search(name):
        advice = "it has an adapter's name in it, as in a state_dict; save with save_pretrained"
    return WeightsError(f"tensor {name} is neither a lora_A.weight nor a lora_B.weight; {advice}")


def _in_float32(tensor: TensorInMemory) -> Matrix:
    """PEFT too computes an adapter in float32, whatever its file holds."""
    name, dtype, shape, data = tensor
    if dtype not in _NUMPY_TYPES:
        raise WeightsError(f"tensor {name} has type {dtype[:20]}; expected F64, F32, F16 or BF16")
    if len(shape) != 2 or 0 in shape:
        raise WeightsError(f"tensor {name} has shape {shape[:8]}; expected a matrix")
    if len(data) != math.prod(shape) * np.dtype(_NUMPY_TYPES[dtype]).itemsize:
        raise WeightsError(f"tensor {name} has {len(data)} bytes, which its shape doesn't take")

    stored = np.frombuffer(data, _NUMPY_TYPES[dtype]).reshape(shape)
    if dtype == "BF16":  # the upper half of a float32
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        values: Matrix = stored.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise not_finite(name)
    return values


def _pair(module: str, halves: dict[str, Matrix], scaling: Scaling, max_rank: int) -> Pair:
    if len(halves) == 1:
        (missing,) = {"A", "B"} - halves.keys()
        raise WeightsError(f"{module} has half a pair: its lora_{missing}.weight is missing")
    a, b = halves["A"], halves["B"]
    if not len(a) == b.shape[1] == scaling.rank:
        raise WeightsError(
            f"{module} has rank {scaling.rank} by the r and rank_pattern of {CONFIG_FILE}, "
            f"but its lora_A has shape {list(a.shape)} and its lora_B {list(b.shape)}"
        )
    if scaling.rank > max_rank:
        raise WeightsError(f"{module} has rank {scaling.rank}, above --max-lora-rank {max_rank}")
    if abs(scaling.scale) > float(np.finfo(np.float32).max):
        raise WeightsError(f"the lora_alpha of {module} is beyond float32")
    return Pair(a, b, scaling.scale)


def _by_projection(given: Mapping[str, Pair], spec: CheckpointSpec) -> dict[str, Pair]:
    pairs: dict[str, Pair] = {}
    for module, pair in given.items():
        weight = weight_of(module, spec)
        if weight in (spec.naming.embedding, spec.naming.head):
            raise WeightsError(f"{module} is the model's embedding or head, which can't be adapted")
        # `target_modules="all-linear"` takes in a vision tower, whose B stays zero on text.
        if weight in spec.vision:
            if pair.b.any():
                raise WeightsError(
                    f"{module} is in the vision tower, which can't be adapted; "
                    "to serve the adapter on text alone, give the workers --language-model-only"
                )
        elif weight in spec.shapes:
            _check_shape(module, pair, weight, spec)
            if pairs.setdefault(weight.removesuffix(".weight"), pair) is not pair:
                raise WeightsError(f"{module} is there twice, under different prefixes")
        elif weight in spec.naming.tied:
            raise WeightsError(f"{module} shares its matrix with another, so it can't be adapted")
        elif not spec.naming.is_unused(weight):
            raise WeightsError(f"the adapter's {module} matches no projection of the model")
    if not pairs:
        raise WeightsError(f"the adapter has only modules that are never run, such as {min(given)}")
    return pairs


def weight_of(module: str, spec: CheckpointSpec) -> str:
    """The model's name for the module's matrix, if it has one.

    The trainer's model may have a multimodal wrapper that the worker's lacks, or the reverse.
    """
    name = f"{module}.weight"
    wrapper = _WRAPPER.match(name)
    in_text_model = f"model.{name[wrapper.end() :] if wrapper else name}"
    candidates = [spec.naming.rename(each) for each in (name, in_text_model)]
    return next((each for each in candidates if each in spec.shapes), candidates[0])


def _check_shape(module: str, pair: Pair, weight: str, spec: CheckpointSpec) -> None:
    stored = spec.shapes[weight]
    expected = stored[::-1] if weight in spec.naming.transposed else stored
    product = (len(pair.b), pair.a.shape[1])
    if product != expected:
        raise WeightsError(
            f"the adapter's {module} has shape {list(product)}, but the model's has "
            f"{list(expected)}; was it trained on another model?"
        )


def _fingerprint(pairs: Mapping[str, Pair]) -> str:
    digest = xxhash.xxh3_128()
    for module, (a, b, scale) in pairs.items():
        digest.update(orjson.dumps([module, a.shape, b.shape, scale]))
        digest.update(a.data)
        digest.update(b.data)
    return digest.hexdigest()
