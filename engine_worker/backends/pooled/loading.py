"""From the name of a model that embeds or classifies, to an engine that is ready to step."""

import asyncio
import functools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from engine_worker.backends.boot import boot_shard_stamps, engine_options, load_weights
from engine_worker.backends.digest import model_digest, pipeline_form
from engine_worker.backends.pooled.backend import PooledBackend
from engine_worker.checkpoints.config import FINAL_NORM, read_raw_config, transformers_config
from engine_worker.checkpoints.files import CONFIG_FILES, TENSOR_FILES, list_tensors, locate
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.naming import Naming
from engine_worker.checkpoints.pipeline import (
    TASK_FILES,
    Pipeline,
    is_pooling_model,
    read_modules,
    read_pipeline,
)
from engine_worker.checkpoints.pipeline_spec import PipelineSpec, describe_pipeline
from engine_worker.checkpoints.pipeline_text import PipelineText, read_pipeline_text
from engine_worker.checkpoints.tensor import IncomingTensor, WeightsError
from engine_worker.checkpoints.tokenizer import TEXT_FILES, VOCABULARY_FILES
from engine_worker.engines.interface import Context, EngineOptions, StartupError
from engine_worker.engines.pooling import NO_ADAPTERS, Input, PoolingEngine
from engine_worker.engines.simulated import boot_tensor
from engine_worker.engines.simulated_pooling import SimulatedPoolingEngine
from engine_worker.membership.backend import LoadedBackend
from engine_worker.scheduling.pooling import PoolingQueue
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import BootWeights
from tidegate.protocol.model import ModelCard
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

_WITHOUT_ANY_LIMIT = 512  # the context of a model whose files state none


class _Files(NamedTuple):
    raw: dict[str, Any]
    config: Any  # transformers' reading of `raw`
    pipeline: Pipeline
    text: PipelineText


class _Unloaded(NamedTuple):
    engine: PoolingEngine
    shapes: dict[str, tuple[int, ...]]
    naming: Naming
    options: EngineOptions


def names_a_pooling_model(source: str, revision: str | None) -> bool:
    """It blocks. Raises ConfigError or WeightsError."""
    return is_pooling_model(locate(source, CONFIG_FILES + TASK_FILES, revision))


async def load_pooled_backend(source: str, settings: WorkerSettings) -> LoadedBackend:
    """Raises StartupError, ConfigError or WeightsError."""
    _check_settings(settings)
    # torch keeps its thread count and its device per thread, so the steps' thread does the loading.
    thread = ThreadPoolExecutor(1, "steps")
    return await asyncio.get_running_loop().run_in_executor(thread, _load, source, settings, thread)


def _check_settings(settings: WorkerSettings) -> None:
    if settings.lora_modules:
        raise StartupError(NO_ADAPTERS)
    unsupported = {
        "--enable-return-routed-experts": settings.enable_return_routed_experts,
        "--engine vllm": settings.engine == "vllm",
        "--upstream": bool(settings.upstream),
        f"--role {settings.role}": settings.role != "both",
        "--model-impl native": settings.model_impl == "native",
        "--deterministic": settings.deterministic,
    }
    for flag, is_given in unsupported.items():
        if is_given:
            raise StartupError(f"this model embeds or classifies, and so can't take {flag}")


def _load(source: str, settings: WorkerSettings, thread: ThreadPoolExecutor) -> LoadedBackend:
    began = time.monotonic()
    log.info("fetching the model", extra={"fields": {"model": source}})
    simulated = settings.engine == "simulated"
    # The small files come first, so that an unsupported model costs no download.
    small_files = [*CONFIG_FILES, *TEXT_FILES, *VOCABULARY_FILES]
    folder = locate(source, small_files, settings.revision)
    if not simulated:
        _read_pipeline(folder)
        folder = locate(source, small_files + TENSOR_FILES, settings.revision)

    with unchanged(folder):
        files = _read_files(folder)
        # Any text will do, but some models need their special tokens around it.
        trial = Input(files.text.settings.tokenizer.encode("a").ids or [0])
        unloaded = _simulated(files, settings) if simulated else _on_torch(files, settings)
        engine = unloaded.engine
        spec = _spec(files, unloaded)
        tensors = _boot_tensors(folder, spec, simulated)
        fingerprint = load_weights(engine, spec, tensors, partial=simulated).text
        shard_stamps = boot_shard_stamps(folder, simulated)
    limits = engine.start()

    def stage_again(checker: UpdateChecker) -> None:
        stage_in_any_order(checker, _boot_tensors(folder, spec, simulated))
        if checker.seal(partial=simulated) != fingerprint:
            raise WeightsError(f"{folder} has changed since the worker started")

    form = pipeline_form(files.raw, describe_pipeline(files.pipeline))
    pooling = replace(files.pipeline.card, truncation_side=files.text.truncation_side)
    card = ModelCard(
        name=settings.served_model_name or source,
        digest=model_digest(form, files.text.description, settings.engine),
        max_model_len=unloaded.options.max_model_len,
        vocab_size=files.config.get_text_config().vocab_size,
        dtype=engine.dtype,
        device=engine.device,
        logprobs_mode=None,
        eos_token_ids=[],
        sampling_defaults={},
        capacity=settings.max_num_seqs + settings.max_waiting,
        pooling=pooling,
    )
    fields = {
        "device": engine.device,
        "dtype": engine.dtype,
        "task": pooling.task,
        "pooling": list(files.pipeline.modes),
        "dimensions": pooling.dimensions,
        "max_model_len": card.max_model_len,
        "seconds": round(time.monotonic() - began, 1),
    }
    log.info("model loaded", extra={"fields": fields})
    return LoadedBackend(
        card=card,
        tokenizer=files.text.settings.files,
        spec=spec,
        weight_holder=engine,
        boot=BootWeights(fingerprint, stage_again, folder, shard_stamps),
        engine_status=engine.status,
        make_backend=functools.partial(
            PooledBackend,
            engine=engine,
            thread=thread,
            queue=PoolingQueue(limits, card.max_model_len, settings.max_num_seqs, time.monotonic),
            trial=trial,
            step_timeout=settings.step_timeout,
        ),
    )


def _read_pipeline(folder: Path) -> tuple[dict[str, Any], Any, Pipeline]:
    if not (folder / "config.json").exists():
        read_modules(folder)  # which may know why
    raw = read_raw_config(folder)
    if raw.get("auto_map"):
        raise StartupError(
            "config.json names the checkpoint's own code, which is never run; if transformers' "
            f"code for {raw.get('model_type')!r} computes the same, remove auto_map from a copy"
        )
    if raw.get("quantization_config"):
        raise StartupError("a quantised model can't embed or classify here")
    config = transformers_config(raw)
    if not hasattr(config.get_text_config(), "vocab_size"):
        raise StartupError(f"a {config.model_type} model takes no text")
    return raw, config, read_pipeline(folder, raw)


def _read_files(folder: Path) -> _Files:
    raw, config, pipeline = _read_pipeline(folder)
    text = read_pipeline_text(folder, config, lowercases=pipeline.lowercases)
    return _Files(raw, config, pipeline, text)


def _context(files: _Files, positions: int | None) -> Context:
    """The length that the model was trained for may be less than its positions allow."""
    stated = files.pipeline.max_seq_length or files.text.longest or positions or _WITHOUT_ANY_LIMIT
    longest = positions or stated
    return Context(min(stated, longest), longest)


def _on_torch(files: _Files, settings: WorkerSettings) -> _Unloaded:
    # torch takes seconds to import.
    from engine_worker.torch_engine.pooling.empty_model import EmptyPoolingModel
    from engine_worker.torch_engine.pooling.engine import TorchPoolingEngine

    model = EmptyPoolingModel(files.config, files.pipeline, files.text)
    options = engine_options(_context(files, model.positions), settings)
    return _Unloaded(TorchPoolingEngine(model, options), model.shapes, model.naming, options)


def _simulated(files: _Files, settings: WorkerSettings) -> _Unloaded:
    config = files.config.get_text_config()
    context = _context(files, getattr(config, "max_position_embeddings", None))
    options = engine_options(context, settings)
    norm = boot_tensor(config.hidden_size)
    engine = SimulatedPoolingEngine(norm, files.pipeline.card, options, settings.step_ms)
    naming = Naming(embedding="", head="", is_unused=lambda name: name != FINAL_NORM)
    return _Unloaded(engine, {FINAL_NORM: norm.shape}, naming, options)


def _spec(files: _Files, unloaded: _Unloaded) -> PipelineSpec:
    # A model that pools is the same whichever head it was once trained with.
    config = files.raw | {"architectures": None} if files.pipeline.modes else files.raw
    return PipelineSpec(
        unloaded.shapes,
        config,
        files.text.settings,
        unloaded.naming,
        module_folders=files.pipeline.folders,
        pipeline=files.pipeline,
        pipeline_text=files.text,
        raw_config=files.raw,
    )


def _boot_tensors(folder: Path, spec: PipelineSpec, simulated: bool) -> list[IncomingTensor]:
    if simulated:
        return [boot_tensor(*spec.shapes[FINAL_NORM]).incoming()]
    return list_tensors(folder, spec)
