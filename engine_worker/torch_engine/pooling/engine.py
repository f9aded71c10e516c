"""The real engine of a model that embeds or classifies. It keeps nothing between steps."""

import logging
from collections.abc import Callable

import torch

from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.interface import EngineOptions, EngineStatus, StartupError
from engine_worker.engines.pooling import NO_ADAPTERS, Input, Vectors
from engine_worker.scheduling.pooling import BatchLimits
from engine_worker.torch_engine.host_memory import host_memory
from engine_worker.torch_engine.parameters.arena import SpareMemory, log_staging, reserve_arena
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.pooling.empty_model import EmptyPoolingModel, as_refusal
from engine_worker.torch_engine.pooling.model import PoolingModel
from engine_worker.torch_engine.weights import TorchWeights
from tidegate.runtime.threads import return_freed_memory

log = logging.getLogger("tidegate.worker")

# By device. On the CPU, larger steps are no faster. On a GPU, a small one waits for Python.
_LIMITS = {"cpu": BatchLimits(1024, free_padding=24), "cuda": BatchLimits(16384, free_padding=2048)}
# By how much of its length a vector may differ beside a longer input, from rounding alone.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
_TRIAL_TEXTS = ("One word.", "A second text, which is longer, so that the first one is padded.")


class TorchPoolingEngine(TorchWeights):
    _model: PoolingModel  # from `start` on

    def __init__(self, empty_model: EmptyPoolingModel, options: EngineOptions) -> None:
        super().__init__(empty_model.parameter_spec, options)
        self._empty_model = empty_model

    @torch.inference_mode()
    def start(self) -> BatchLimits:
        self._take_thread()
        usual = _LIMITS[self.device]
        tokens = self._options.max_num_batched_tokens or usual.tokens
        with as_refusal("the model's code in transformers fails"):
            self._model = PoolingModel(self._empty_model, self._parameters, self._device)
            can_pad = self._ignores_padding()
        if not can_pad:
            log.warning("padding changes this model's results, so a batch has inputs of one length")
        self._reserve_staging(tokens)
        return_freed_memory()  # staging the first weights left it behind
        return BatchLimits(tokens, usual.free_padding, can_pad)

    def status(self) -> EngineStatus:
        path = "compiled" if self._is_compiled else "plain"
        return EngineStatus(path, False, self._parameters.staging, self._fallbacks.causes)

    @torch.inference_mode()
    def compute(self, inputs: list[Input], between_layers: Callable[[], None]) -> Vectors:
        return self._model.forward(inputs, between_layers).cpu().numpy()

    def load_adapter(self, lora: Lora) -> object:
        raise WeightsError(NO_ADAPTERS)

    def release_pool(self) -> None:
        """It has none, but torch has kept the memory of its largest step."""
        with self._pool_release.giving_back(0):
            pass

    def restore_pool(self) -> None:
        """Each step takes its own memory."""

    def _ignores_padding(self) -> bool:
        """A family that mixes its tokens by convolutions, say, may not."""
        tokenizer = self._empty_model.text.settings.tokenizer
        longest = self._options.max_model_len
        inputs = [Input(tokenizer.encode(text).ids[:longest]) for text in _TRIAL_TEXTS]
        alone = self._model.forward(inputs[:1], lambda: None)[0]
        if not alone.isfinite().all():
            raise StartupError(f"the model gives NaN or infinity in {self.dtype}")
        dimensions = self._empty_model.pipeline.card.dimensions
        if alone.shape != (dimensions,):
            raise StartupError(f"the model gives {alone.numel()} numbers, not {dimensions}")
        padded = self._model.forward(inputs, lambda: None)[0]
        tolerance = _TOLERANCES[self._parameters.dtype] * alone.norm().clamp(min=1)
        return bool((padded - alone).norm() <= tolerance)

    def _reserve_staging(self, step_tokens: int) -> None:
        parameters = self._parameters
        if not isinstance(parameters, FixedParameters):
            log_staging("host", reserved_bytes=0, kv_tokens_lost=0)
            return
        total = self._spare_on_gpu(step_tokens) if self.device == "cuda" else host_memory()
        spare = SpareMemory(total, least_pool=0, largest_pool=0, bytes_per_token=0)
        parameters.arena = reserve_arena(
            parameters.size, self._device, self._options.staging, spare, self._fallbacks
        )

    def _spare_on_gpu(self, step_tokens: int) -> int:
        """What the largest step leaves of this worker's share. Raises StartupError."""
        length = self._options.max_model_len
        tokens = self._empty_model.text.settings.tokenizer.encode(_TRIAL_TEXTS[0]).ids
        longest = Input((tokens * length)[:length])
        with as_refusal("a step at --max-model-len and --max-num-batched-tokens fails"):
            self.compute([longest] * max(1, step_tokens // length), lambda: None)
        free, total = torch.cuda.mem_get_info(self._device)
        share = int(total * self._options.gpu_memory_utilization)
        return min(free, share - torch.cuda.memory_reserved(self._device))
