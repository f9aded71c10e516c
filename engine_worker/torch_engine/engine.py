"""The real engine: a model and our sampler, on torch."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.images import ImageEncoder
from engine_worker.engines.interface import (
    EngineOptions,
    EngineStatus,
    LaunchedStep,
    cannot_record,
)
from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan
from engine_worker.scheduling.pools import Pools
from engine_worker.scheduling.step import Chunk, Result
from engine_worker.torch_engine.adapters.serving import Adapters
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.budget import (
    allocate_pool,
    host_budget,
    host_spare_memory,
    plan_pool,
    step_tokens,
)
from engine_worker.torch_engine.cuda_startup import start_on_cuda
from engine_worker.torch_engine.deterministic.check import check_same_bits, source_of_bits
from engine_worker.torch_engine.deterministic.model import DeterministicCudaLlama
from engine_worker.torch_engine.families.choice import (
    adapter_targets,
    check_model,
    images_of,
    make_model,
    parameter_spec_of,
    record_routing,
)
from engine_worker.torch_engine.families.model import Executor, Model
from engine_worker.torch_engine.kernels.cpu.choice import adapter_for, cpu_executor
from engine_worker.torch_engine.kernels.plain import PlainExecutor
from engine_worker.torch_engine.overlap import overlap_works
from engine_worker.torch_engine.parameters.arena import log_staging, reserve_arena
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.pool import Pool, memory_needs
from engine_worker.torch_engine.sampling.sampler import Sampler
from engine_worker.torch_engine.transfer import on_stream
from engine_worker.torch_engine.weights import TorchWeights
from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.threads import return_freed_memory

if TYPE_CHECKING:
    from engine_worker.torch_engine.families.from_transformers.empty_model import EmptyModel
    from engine_worker.torch_engine.families.from_transformers.routing import RoutingRecorder

# By path. Workers with the same layout can exchange blocks.
_BLOCK_LAYOUTS = {"graphs": "kernels", "kernels": "kernels", "compiled": "paged", "plain": "plain"}


class TorchEngine(TorchWeights):
    # `start` sets all of these. The path is "graphs" or "kernels" (Triton without graphs) on CUDA,
    # "compiled" on the CPU, or "plain" on either.
    path: str
    needs: MemoryNeeds
    block_layout: str
    overlaps: bool
    images: ImageEncoder | None = None
    no_images: str | None = None
    routed_experts: ExpertShape | None = None
    _recorder: "RoutingRecorder | None" = None
    _model: Model
    _adapters: Adapters
    _sampler: Sampler
    _plan: MemoryPlan
    _make_executor: Callable[[Pool], tuple[str, Executor]]  # with its path
    # A sleep takes these two away.
    _pool: Pool | None
    _executor: Executor | None

    def __init__(self, config: "ModelConfig | EmptyModel", options: EngineOptions) -> None:
        super().__init__(functools.partial(parameter_spec_of, config), options)
        self.max_num_batched_tokens = step_tokens(options, self._device)
        self._config = config

    def load_adapter(self, lora: Lora) -> object:
        if not self._options.enable_lora:
            raise WeightsError("the worker was started without --enable-lora")
        loaded = self._adapters.load(lora)
        return adapter_for(self._model, loaded) if self._is_compiled else loaded

    @torch.inference_mode()
    def start(self) -> MemoryPlan:
        self._take_thread()
        self._model = self._make_model()
        self.needs = memory_needs(self._model, self._options.max_model_len)
        self._adapters = self._make_adapters()
        if self._options.enable_return_routed_experts:
            most_rows = max(self.max_num_batched_tokens, self._options.max_num_seqs)
            plain = functools.partial(PlainExecutor, self._model)
            self._recorder = record_routing(self._model, most_rows, plain)
            self.routed_experts = self._recorder.shape
        budget = self._start_on_cuda() if self.device == "cuda" else self._start_on_cpu()
        self.images, self.no_images = images_of(self._model)
        self._plan = plan_pool(self._model, self._options, budget)
        self._use_pool(allocate_pool(self._model, self._options, self._plan))
        self._warm_up()
        return_freed_memory()  # staging the first weights left it behind

        self.block_layout = _BLOCK_LAYOUTS[self.path]
        if self._options.deterministic:
            self.block_layout = f"deterministic on {source_of_bits(self._model.device)}"
        # The CPU computes a step within `launch`, so there an overlap would only delay tokens.
        overlap = self._options.overlap
        wants_overlap = overlap == "on" or (overlap == "auto" and self.device == "cuda")
        self.overlaps = wants_overlap and overlap_works(self.launch, self._plan, self._fallbacks)
        return self._plan

    def status(self) -> EngineStatus:
        staging = self._parameters.staging
        return EngineStatus(self.path, self.overlaps, staging, self._fallbacks.causes)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> LaunchedStep:
        pool = self._pool
        assert pool and self._executor
        if pool.states:
            pool.copy_states(
                {each.slot: each.restore for each in chunks if each.restore is not None}
            )
        batch = Batch.of(chunks, self._sampler.last_sampled, self._adapters.for_step(chunks))
        hidden = self._executor.run(batch)
        if pool.states:
            # Ahead of the sampler, so that a step whose results are in has saved its states too.
            pool.copy_states({each.save: each.slot for each in chunks if each.save is not None})
        if self._recorder:
            return self._recorder.with_experts(batch, lambda: self._sampler.launch(hidden, chunks))
        return self._sampler.launch(hidden, chunks)

    def step(self, chunks: list[Chunk]) -> list[Result]:
        return self.launch(chunks).collect() if chunks else []

    @torch.inference_mode()
    def read_blocks(self, blocks: list[int], window: int | None = None) -> bytes:
        return self._read(lambda pool: pool.read_blocks(blocks, window))

    @torch.inference_mode()
    def write_blocks(self, blocks: list[int], data: memoryview, window: int | None = None) -> None:
        assert self._pool
        self._pool.write_blocks(blocks, data, window)

    @torch.inference_mode()
    def read_state(self, slot: int) -> bytes:
        return self._read(lambda pool: pool.read_state(slot))

    @torch.inference_mode()
    def write_state(self, slot: int, data: memoryview) -> None:
        assert self._pool
        self._pool.write_state(slot, data)

    def release_pool(self) -> None:
        pool_bytes = self._plan.size(self.needs) if self._pool else 0
        with self._pool_release.giving_back(pool_bytes + self._adapters.bytes_on_gpu()):
            self._adapters.release()
            self._executor = None
            self._pool = None
            self._sampler.forget()
            if self.images:
                self.images.forget()

    @torch.inference_mode()
    def restore_pool(self) -> None:
        self._pool_release.forget()
        if self._pool is None:
            self._adapters.restore()
            self._use_pool(Pool(self._model, self._plan))

    def _read(self, read: Callable[[Pool], bytes]) -> bytes:
        pool = self._pool
        if pool is None:
            return b""  # a sleep has overtaken the call, and ended its sequence
        with on_stream("hand-offs", self._device):
            return read(pool)

    def _make_model(self) -> Model:
        if not (self._options.deterministic and self.device == "cuda"):
            return make_model(self._config, self._parameters, self._device)
        assert isinstance(self._config, ModelConfig)  # `check_supported` has seen to that
        return DeterministicCudaLlama(self._config, self._parameters, self._device)

    def _make_adapters(self) -> Adapters:
        if not self._options.enable_lora:
            return Adapters({})
        model = self._model
        plain = functools.partial(PlainExecutor, model)
        adapters = Adapters(adapter_targets(model, self._parameters, plain))
        if self.device == "cuda":
            adapters.use_slots(self._options, model.dtype, self._device, self._fallbacks)
        return adapters

    def _use_pool(self, pool: Pool) -> None:
        self.path, self._executor = self._make_executor(pool)
        self._pool = pool
        if self._recorder:
            self._check_recording(self._recorder)

    def _check_recording(self, recorder: "RoutingRecorder") -> None:
        spare = Pools(self._plan).take_spare()
        assert spare and self._executor
        if recorder.records_with(self._executor, spare):
            return
        if self.path != "graphs":
            raise cannot_record("a step doesn't call the model's modules of experts")
        from engine_worker.torch_engine.kernels.cuda.graphs import GraphExecutor

        assert isinstance(self._executor, GraphExecutor)
        self._fallbacks.take("graphs", "decoding without CUDA graphs", "they record no experts")
        self.path, self._executor = "kernels", self._executor.without_graphs

    def _start_on_cuda(self) -> int:
        """Choose the executor and the sampler, and return the bytes for the pool."""
        assert isinstance(self._parameters, FixedParameters)
        setup = start_on_cuda(
            self._model,
            self._parameters,
            self._options,
            self.max_num_batched_tokens,
            self._fallbacks,
            self._adapters.slots,
        )
        self._make_executor = setup.make_executor
        self._sampler = setup.sampler
        return setup.budget

    def _start_on_cpu(self) -> int:
        """Choose the executor and the sampler, and return the bytes for the pool."""
        model = self._model
        self._make_executor = functools.partial(cpu_executor, model, self._is_compiled)
        self._sampler = Sampler(model.logits, model.vocab_size, self._options.logprobs_mode)
        check_model(model, lambda pool: self._make_executor(pool)[1])
        if self._options.deterministic:
            check_same_bits(model, lambda pool: self._make_executor(pool)[1], self._sampler)

        parameters = self._parameters
        if isinstance(parameters, FixedParameters):
            spare_bytes = host_spare_memory(model, self._options)
            parameters.arena = reserve_arena(
                parameters.size, model.device, "device", spare_bytes, self._fallbacks
            )
        else:
            log_staging("host", reserved_bytes=0, kv_tokens_lost=0)
        asked = self._options.kv_cache_memory
        return host_budget(model, self._options) if asked is None else asked

    def _warm_up(self) -> None:
        spare = Pools(self._plan).take_spare()
        assert spare
        self.step([spare.chunk([0, 0], 2, range(2), Sampling(max_tokens=1))])
