"""From a model's name to an engine that is ready to step."""

import asyncio
import dataclasses
import functools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine_worker.backends.boot import boot_shard_stamps, described, engine_options, load_weights
from engine_worker.backends.digest import model_digest
from engine_worker.backends.stepped.architecture import Architecture, read_architecture, with_images
from engine_worker.backends.stepped.backend import SteppedBackend
from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.files import (
    CONFIG_FILES,
    PROCESSOR_FILES,
    TENSOR_FILES,
    has_distinct_head,
    list_tensors,
    locate,
)
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import IncomingTensor, WeightsError
from engine_worker.checkpoints.tokenizer import TEXT_FILES, TextSettings, read_text_settings
from engine_worker.engines.interface import Engine, EngineOptions, StartupError
from engine_worker.engines.simulated import SimulatedEngine, boot_tensor
from engine_worker.membership.backend import LoadedBackend
from engine_worker.scheduling.experts import ExpertStore
from engine_worker.scheduling.plan import MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.updates.checker import Fingerprints, UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import BootWeights
from tidegate.protocol.model import ModelCard
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")


async def load_stepped_backend(source: str, settings: WorkerSettings) -> LoadedBackend:
    """Raises StartupError, ConfigError or WeightsError."""
    if settings.upstream:
        raise StartupError("--upstream needs --engine vllm")
    if settings.lora_modules and not settings.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora")
    # torch keeps its thread count and its device per thread, so the steps' thread does the loading.
    thread = ThreadPoolExecutor(1, "steps")
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(thread, load_engine, source, settings, thread)


def load_engine(source: str, settings: WorkerSettings, thread: ThreadPoolExecutor) -> LoadedBackend:
    began = time.monotonic()
    log.info("fetching the model", extra={"fields": {"model": source}})
    # The config comes first, so that an unsupported model costs no download.
    _check_runnable(locate(source, CONFIG_FILES, settings.revision), settings)
    simulated = settings.engine == "simulated"
    files = CONFIG_FILES + TEXT_FILES + ([] if simulated else [*TENSOR_FILES, PROCESSOR_FILES])
    folder = locate(source, files, settings.revision)

    with unchanged(folder):
        architecture = read_architecture(folder, settings)
        is_tied = architecture.for_engine.tie_word_embeddings
        if is_tied and not simulated and has_distinct_head(folder, architecture.naming):
            architecture = read_architecture(folder, settings, untie=True)
        options = engine_options(architecture.context, settings)
        text = read_text_settings(folder)
        architecture, engine, fingerprints = _load_model(
            folder, architecture, options, text, settings
        )
        spec = architecture.spec(text)
        shard_stamps = boot_shard_stamps(folder, simulated)
    memory = engine.start()
    experts = engine.routed_experts
    if architecture.context.reason and not settings.max_model_len:
        log.warning(f"the context is limited to {described(architecture.context)}")
    images, no_images = engine.images, architecture.no_images or engine.no_images
    if no_images and not settings.language_model_only:
        log.warning("serving the model's text alone", extra={"fields": {"cause": no_images}})

    def stage_again(checker: UpdateChecker) -> None:
        stage_in_any_order(checker, _boot_tensors(folder, spec, simulated))
        if (checker.seal(partial=simulated), checker.vision_fingerprint) != fingerprints:
            raise WeightsError(f"{folder} has changed since the worker started")

    card = ModelCard(
        name=settings.served_model_name or source,
        digest=model_digest(architecture.for_digest, text.files.tokenizer_json, settings.engine),
        max_model_len=_context_that_fits(options.max_model_len, memory),
        vocab_size=architecture.for_engine.vocab_size,
        dtype=engine.dtype,
        device=engine.device,
        logprobs_mode=options.logprobs_mode,
        eos_token_ids=text.eos_token_ids,
        sampling_defaults=text.sampling_defaults,
        capacity=settings.max_num_seqs + settings.max_waiting,
        images=images.tokens if images else None,
        no_images=no_images,
        routed_experts=experts,
    )
    fields = {
        "device": engine.device,
        "dtype": engine.dtype,
        "model_impl": architecture.implementation,
        "images": bool(images),
        "kv_tokens": memory.tokens_that_fit(card.max_model_len),
        "seconds": round(time.monotonic() - began, 1),
    }
    log.info("model loaded", extra={"fields": fields})
    running = memory.most_running(settings.max_num_seqs)
    if running < settings.max_num_seqs:
        fields = {"max_num_seqs": running}
        log.warning("the memory for recurrent states limits the batch", extra={"fields": fields})
    scheduler = Scheduler(
        memory=memory,
        max_model_len=card.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_batched_tokens=engine.max_num_batched_tokens,
        clock=time.monotonic,
        is_encoded=images.is_encoded if images and images.in_pieces else None,
        max_loras=settings.max_loras,
        experts=ExpertStore(experts, memory.blocks) if experts else None,
    )
    return LoadedBackend(
        card=card,
        tokenizer=text.files,
        spec=spec,
        weight_holder=engine,
        boot=BootWeights(fingerprints.text, stage_again, folder, shard_stamps, fingerprints.vision),
        image_text=(lambda width, height: images.layout(width, height).text) if images else None,
        engine_status=engine.status,
        make_backend=functools.partial(
            SteppedBackend,
            engine=engine,
            thread=thread,
            scheduler=scheduler,
            settings=settings,
            encoder=images,
        ),
    )


def _check_runnable(folder: Path, settings: WorkerSettings) -> None:
    architecture = read_architecture(folder, settings)
    options = engine_options(architecture.context, settings)
    if settings.engine != "simulated":
        from engine_worker.torch_engine.deterministic.check import check_supported
        from engine_worker.torch_engine.device import check_weights_fit
        from engine_worker.torch_engine.families.choice import check_has_experts

        if options.deterministic:
            check_supported(options, is_native=architecture.implementation == "native")
        if options.enable_return_routed_experts:
            check_has_experts(architecture.for_engine)
        check_weights_fit(architecture.for_engine.tensor_shapes(), options)


def _load_model(
    folder: Path,
    of_text: Architecture,
    options: EngineOptions,
    text: TextSettings,
    settings: WorkerSettings,
) -> tuple[Architecture, Engine, Fingerprints]:
    """A vision tower that can't be loaded costs only the images."""
    simulated = settings.engine == "simulated"

    def load(architecture: Architecture) -> tuple[Architecture, Engine, Fingerprints]:
        engine = _make_engine(architecture, options, text, settings)
        spec = architecture.spec(text)
        tensors = _boot_tensors(folder, spec, simulated)
        return architecture, engine, load_weights(engine, spec, tensors, partial=simulated)

    whole = with_images(of_text, folder, settings)
    try:
        return load(whole)
    except WeightsError as error:
        if not whole.vision_tensors:
            raise
        cause = f"its vision tower can't be loaded ({error})"
    return load(dataclasses.replace(of_text, no_images=cause))


def _make_engine(
    architecture: Architecture, options: EngineOptions, text: TextSettings, settings: WorkerSettings
) -> Engine:
    config = architecture.for_engine
    if settings.engine == "simulated":
        assert isinstance(config, ModelConfig)
        return SimulatedEngine(config, options, text.tokenizer, settings.step_ms)
    from engine_worker.torch_engine.engine import TorchEngine  # torch takes seconds to import

    return TorchEngine(config, options)


def _boot_tensors(folder: Path, spec: CheckpointSpec, simulated: bool) -> list[IncomingTensor]:
    if not simulated:
        return list_tensors(folder, spec)
    assert isinstance(spec.config, ModelConfig)
    return [boot_tensor(spec.config.hidden_size).incoming()]


def _context_that_fits(wanted: int, memory: MemoryPlan) -> int:
    pool_tokens = memory.longest_context
    if not pool_tokens:
        raise StartupError("--kv-cache-memory is too small for one block")
    if pool_tokens < wanted:
        log.warning(
            "the KV pool limits the context", extra={"fields": {"max_model_len": pool_tokens}}
        )
    return min(wanted, pool_tokens)
