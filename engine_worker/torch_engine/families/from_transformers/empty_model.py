"""All that is known of a model before its weights are: its modules, tensors and context."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from engine_worker.checkpoints.json_files import ConfigError
from engine_worker.checkpoints.library import one_line
from engine_worker.engines.interface import StartupError, needs_sidecar
from engine_worker.torch_engine.families.from_transformers import config as configs
from engine_worker.torch_engine.families.from_transformers.modules import Modules
from engine_worker.torch_engine.families.from_transformers.names import naming_of
from engine_worker.torch_engine.parameters.base import ParameterSpec


class EmptyModel:
    def __init__(self, raw: dict[str, Any]) -> None:
        """`raw` is a config.json. Raises ConfigError or StartupError."""
        with as_refusal("transformers can't build the model from config.json"):
            self._class, self._config = configs.parse(raw)
            text_config = self._config.get_text_config(decoder=True)
            self._modules = self.build(torch.float32)
            _check_modules(self._modules)
            self.context = configs.context_of(text_config)
            self.vocab_size: int = text_config.vocab_size
            self.naming = naming_of(self._modules)
        self._shapes = {name: tuple(each.shape) for name, each in self._modules.tensors.items()}
        self.tie_word_embeddings = self.naming.head not in self._shapes

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that text needs, by its name in a model that transformers has loaded."""
        return self._shapes

    def parameter_spec(self, dtype: torch.dtype) -> ParameterSpec:
        """As in transformers, a few tensors that 16 bits would spoil stay in float32."""
        outer = self._modules.outer
        patterns = list(outer._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            patterns += outer._keep_in_fp32_modules or ()
        in_float32 = {
            name for name in self._shapes if any(re.search(each, name) for each in patterns)
        }
        return ParameterSpec(self._shapes, dtype, in_float32=in_float32)

    def build(self, dtype: torch.dtype) -> Modules:
        """The tensors take no memory, and have no values."""
        with torch.device("meta"):
            outer: PreTrainedModel = self._class._from_config(
                self._config, dtype=dtype, attn_implementation="eager"
            )
        return Modules(outer.eval())


@contextlib.contextmanager
def as_refusal(what_failed: str) -> Iterator[None]:
    """Hundreds of families' code can fail in any way. The operator gets one line."""
    try:
        yield
    except (ConfigError, StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise needs_sidecar(f"{what_failed} ({one_line(error)})") from error


def _check_modules(modules: Modules) -> None:
    decoder = modules.decoder
    in_layers = (module for module in decoder.modules() if hasattr(module, "layer_idx"))
    if any(isinstance(child, nn.Conv1d) for module in in_layers for child in module.children()):
        raise needs_sidecar("the model has state-space or convolution layers")
    if not decoder._can_set_attn_implementation():
        raise needs_sidecar(f"transformers can't replace the attention of {type(decoder).__name__}")
    for name, tensor in modules.tensors.items():
        if not tensor.is_floating_point():
            raise needs_sidecar(f"the model's tensor {name} holds integers")
