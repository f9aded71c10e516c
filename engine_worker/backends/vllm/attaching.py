"""From a model's name and vLLM's URL to a backend.

The checkpoint may be huge, and vLLM has loaded it already, so only headers and samples are read.
"""

import asyncio
import contextlib
import functools
import logging
import math
import os
import re
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import get_args

import xxhash

from engine_worker.backends.digest import model_digest, sidecar_form
from engine_worker.backends.vllm.backend import VllmBackend
from engine_worker.backends.vllm.server import Server, ask_server
from engine_worker.backends.vllm.spool import Files, Spool, index_checkpoint
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from engine_worker.checkpoints.config import (
    EMBEDDING,
    LM_HEAD,
    ConfigError,
    parse_config,
    read_raw_config,
    untied,
)
from engine_worker.checkpoints.files import (
    CONFIG_FILES,
    TENSOR_FILES,
    has_distinct_head,
    list_tensors,
    locate,
)
from engine_worker.checkpoints.identity import unchanged
from engine_worker.checkpoints.naming import is_derived
from engine_worker.checkpoints.shards import stamp_shards
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.checkpoints.tokenizer import TEXT_FILES, TextSettings, read_text_settings
from engine_worker.engines.interface import EngineStatus, StartupError
from engine_worker.membership.backend import LoadedBackend
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.updates.checker import UpdateChecker
from engine_worker.updates.copying import stage_in_any_order
from engine_worker.updates.target import BootWeights
from tidegate.protocol.model import LogprobsMode, ModelCard
from tidegate.runtime.lifetime import exit_process
from tidegate.runtime.threads import in_thread
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.vllm")

_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/\S*)?")
_RETRY_SECONDS = 0.25
_RETRIES_PER_LOG_LINE = 120


async def attach(
    source: str, settings: WorkerSettings, cleanup: contextlib.ExitStack
) -> LoadedBackend:
    """Raises StartupError, ConfigError or WeightsError."""
    if settings.deterministic:
        raise StartupError("--deterministic needs --engine torch")
    if settings.enable_return_routed_experts:
        raise StartupError("--enable-return-routed-experts needs --engine torch")
    if settings.enable_lora or settings.lora_modules:
        raise StartupError("--enable-lora and --lora-modules need --engine torch")
    if not settings.upstream or not _URL.fullmatch(settings.upstream):
        raise StartupError("--engine vllm needs --upstream, such as http://127.0.0.1:8100")
    if settings.role == "prefill":
        message = "--engine vllm can't take --role prefill, since vLLM's KV can't be handed off"
        raise StartupError(message)
    upstream = Upstream(settings.upstream, settings.step_timeout)
    files = CONFIG_FILES + TEXT_FILES + TENSOR_FILES
    folder = await in_thread(lambda: locate(source, files, settings.revision))
    with unchanged(folder):
        boot, fingerprint = await in_thread(lambda: index_checkpoint(folder))
        text = await in_thread(lambda: read_text_settings(folder))
        spec = await in_thread(lambda: read_spec(folder, boot, text))
        for_digest = await in_thread(lambda: sidecar_form(read_raw_config(folder)))
        shard_stamps = await in_thread(lambda: stamp_shards(folder))
    server = await _wait_for_server(upstream)

    digest = model_digest(for_digest, text.files.tokenizer_json, settings.engine)
    card = _card(source, digest, server, text, settings)
    spool = Spool(_spool_folder(settings, cleanup), boot, spec.shapes, card.dtype)
    fields = {"model": server.model["root"], "ranks": server.ranks}
    log.info("attached to vLLM", extra={"fields": fields})
    stage_again = functools.partial(_stage_boot_files, boot, spec)
    return LoadedBackend(
        card=card,
        tokenizer=text.files,
        spec=spec,
        weight_holder=spool,
        boot=BootWeights(fingerprint, stage_again, folder, shard_stamps),
        quantization=server.quantization,
        engine_status=functools.partial(EngineStatus, staging="spool"),
        sleep_obstacle=None if server.can_sleep else "its vLLM lacks --enable-sleep-mode",
        make_backend=functools.partial(
            VllmBackend,
            upstream=upstream,
            queue=_queue(server, card),
            spool=spool,
            server=server,
            end_tokens=card.eos_token_ids,
            boot_fingerprint=fingerprint,
            settings=settings,
        ),
    )


def read_spec(folder: Path, boot: Files, text: TextSettings) -> CheckpointSpec:
    raw = read_raw_config(folder)
    if raw.get("tie_word_embeddings") and has_distinct_head(folder):
        raw = untied(raw)
    with contextlib.suppress(ConfigError):
        config = parse_config(raw)
        return CheckpointSpec(config.tensor_shapes(), config, text)

    # Only vLLM knows this architecture, so an update must have the boot files' tensors.
    shapes = {name: stored.shape for name, stored in boot.tensors.items() if not is_derived(name)}
    if raw.get("tie_word_embeddings") and EMBEDDING in shapes:
        shapes.pop(LM_HEAD, None)
    return CheckpointSpec(shapes, raw, text, on_vllm=True)


def _stage_boot_files(boot: Files, spec: CheckpointSpec, checker: UpdateChecker) -> None:
    stage_in_any_order(checker, list_tensors(boot.folder, spec))
    if not boot.is_intact():
        raise WeightsError(f"{boot.folder} has changed since the worker started")
    checker.seal(partial=False)


async def _wait_for_server(upstream: Upstream) -> Server:
    """vLLM listens only once it has loaded its model, which may take many minutes."""
    retries = 0
    while True:
        try:
            server = await ask_server(upstream)
            if server.can_sleep:
                await upstream.post("/wake_up")  # an earlier sidecar may have left it asleep
            return server
        except UpstreamError as error:
            if error.status and error.status < 500:
                raise StartupError(
                    f"{error}; run it with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out, "
                    "and without --api-key"
                ) from error
            if retries % _RETRIES_PER_LOG_LINE == 0:
                log.info("waiting for vLLM", extra={"fields": {"cause": str(error)}})
        retries += 1
        await asyncio.sleep(_RETRY_SECONDS)


def _card(
    source: str, digest: str, server: Server, text: TextSettings, settings: WorkerSettings
) -> ModelCard:
    config = server.config
    logprobs_mode = config["model_config"]["logprobs_mode"]
    if logprobs_mode not in get_args(LogprobsMode):
        raise StartupError(f"vLLM's --logprobs-mode {logprobs_mode} gives no logprobs")
    context = server.model["max_model_len"]
    return ModelCard(
        name=settings.served_model_name or source,
        digest=digest,
        max_model_len=min(context, settings.max_model_len or context),
        vocab_size=text.vocab_size or text.tokenizer.get_vocab_size(),
        dtype=config["model_config"]["dtype"].removeprefix("torch."),
        device=Spool.device,
        logprobs_mode=logprobs_mode,
        eos_token_ids=text.eos_token_ids,
        sampling_defaults=text.sampling_defaults,
        capacity=server.max_num_seqs + settings.max_waiting,
        vllm_backend=server.transfer_backend,
    )


def _queue(server: Server, card: ModelCard) -> SequenceQueue:
    """It is told the size of vLLM's pool, for the metrics."""
    cache = server.config["cache_config"]
    kv_tokens = (cache["num_gpu_blocks"] or 0) * (cache["block_size"] or 0)
    return SequenceQueue(
        kv_blocks=math.ceil(max(kv_tokens, card.max_model_len) / BLOCK_SIZE),
        max_model_len=card.max_model_len,
        max_num_seqs=server.max_num_seqs,
        clock=time.monotonic,
    )


def _spool_folder(settings: WorkerSettings, cleanup: contextlib.ExitStack) -> Path:
    # The name is the same after a restart, so that what a killed sidecar left is removed.
    owner = f"{socket.gethostname()} {os.getuid()} {settings.upstream}"
    parent = Path(settings.spool_dir or tempfile.gettempdir()).absolute()
    folder = parent / f"tidegate-{xxhash.xxh3_64_hexdigest(owner.encode())}"
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o777 if settings.spool_dir else 0o700, parents=True)
    except OSError as error:
        raise StartupError(f"can't make a spool folder: {error}") from error
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)

    def clean_up_and_exit(*_: object) -> None:
        cleanup.close()
        exit_process(130)

    signal.signal(signal.SIGINT, clean_up_and_exit)
    return folder
