"""From a model's name and vLLM's URL to a runner. Of the checkpoint, only headers and samples are read."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import shutil
import signal
import socket
import tempfile
from pathlib import Path
from typing import Any, get_args

import xxhash

from engine_worker.backends.stepped.loading import (
    TEXT_FILES,
    EngineFacts,
    LoadedModel,
    make_card,
    read_tokenizer,
)
from engine_worker.backends.vllm.backend import VllmBackend
from engine_worker.backends.vllm.spool import Files, Spool, survey
from engine_worker.backends.vllm.streams import StreamScheduler
from engine_worker.backends.vllm.translation import Abilities
from engine_worker.backends.vllm.upstream import Upstream, UpstreamError
from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD, ConfigError, read_config
from engine_worker.checkpoints.files import CONFIG_FILES, TENSOR_FILES, locate
from engine_worker.checkpoints.spec import CheckpointSpec, read_raw_config
from engine_worker.engines.interface import StartupError
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.updates.checker import is_derived
from tidegate.protocol.model import LogprobsMode
from tidegate.runtime.threads import in_thread
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.vllm")

_RETRY_SECONDS = 0.25


async def attach(
    source: str, settings: WorkerSettings, cleanup: contextlib.ExitStack
) -> tuple[LoadedModel, VllmBackend, int]:
    """Also gives vLLM's number of ranks. Raises StartupError, ConfigError or WeightsError."""
    if not re.fullmatch(
        r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/\S*)?", settings.upstream or ""
    ):
        raise StartupError("--engine vllm needs --upstream, such as http://127.0.0.1:8100")
    if settings.role == "prefill":
        raise StartupError(
            "--engine vllm can't take --role prefill, since vLLM's KV can't be handed off"
        )
    upstream = Upstream(settings.upstream or "", settings.step_timeout)
    patterns = CONFIG_FILES + TEXT_FILES + TENSOR_FILES
    folder = await in_thread(lambda: locate(source, patterns, settings.revision))
    boot, fingerprint = await in_thread(lambda: survey(folder))
    files, tokenizer = await in_thread(lambda: read_tokenizer(folder))
    spec, vocab_size = _blueprint(folder, boot)
    served, config, ranks = await _ask(upstream)

    model, scheduling, cache = (
        config["model_config"],
        config["scheduler_config"],
        config["cache_config"],
    )
    if model["logprobs_mode"] not in get_args(LogprobsMode):
        raise StartupError(f"vLLM's --logprobs-mode {model['logprobs_mode']} gives no logprobs")
    facts = EngineFacts(
        max_model_len=min(
            served["max_model_len"], settings.max_model_len or served["max_model_len"]
        ),
        vocab_size=vocab_size or tokenizer.get_vocab_size(),
        dtype=model["dtype"].removeprefix("torch."),
        device=Spool.device,
        logprobs_mode=model["logprobs_mode"],
        max_num_seqs=scheduling["max_num_seqs"] * config["parallel_config"]["data_parallel_size"],
        vllm_backend=(config.get("weight_transfer_config") or {}).get("backend"),
    )
    kv_tokens = max(
        (cache["num_gpu_blocks"] or 0) * (cache["block_size"] or 0), facts.max_model_len
    )
    streams = StreamScheduler(
        upstream, -(-kv_tokens // BLOCK_SIZE), facts.max_model_len, facts.max_num_seqs
    )
    spool = Spool(_spool_folder(settings, cleanup), boot, spec.shapes, facts.dtype)
    abilities = Abilities(
        model["max_logprobs"],
        scheduling["policy"] == "priority",
        bool(config.get("speculative_config")),
    )
    runner = VllmBackend(upstream, streams, spool, abilities, fingerprint, settings.step_timeout)
    card = make_card(source, folder, spec, files, tokenizer, facts, settings)
    log.info("attached to vLLM", extra={"fields": {"model": served["root"], "ranks": ranks}})
    return LoadedModel(spool, spec, card, files, fingerprint), runner, ranks


def _blueprint(folder: Path, boot: Files) -> tuple[CheckpointSpec, int | None]:
    """And the vocabulary's size, if the config gives it."""
    with contextlib.suppress(ConfigError):
        config = read_config(folder)
        return CheckpointSpec(config.tensor_shapes(), config), config.vocab_size
    raw = read_raw_config(folder)
    shapes = {
        name: tuple(at.entry["shape"]) for name, at in boot.tensors.items() if not is_derived(name)
    }
    if raw.get("tie_word_embeddings") and EMBEDDING in shapes:
        shapes.pop(LM_HEAD, None)
    return CheckpointSpec(shapes, raw), raw.get("text_config", raw).get("vocab_size")


async def _ask(upstream: Upstream) -> tuple[dict[str, Any], dict[str, Any], int]:
    """vLLM's model, config and ranks. It listens only once it has loaded, which may take many minutes."""
    attempts = itertools.count()
    while True:
        try:
            served = (await upstream.get("/v1/models"))["data"][0]
            config = (await upstream.get("/server_info?config_format=json"))["vllm_config"]
            if "scheduler_config" not in config:
                raise KeyError("scheduler_config")
            return served, config, (await upstream.get("/get_world_size"))["world_size"]
        except (LookupError, TypeError, ValueError) as error:
            raise StartupError(f"--upstream does not answer as vLLM does: {error!r}") from error
        except UpstreamError as error:
            if error.status and error.status < 500:
                hint = "run it with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out, and without --api-key"
                raise StartupError(f"{error}; {hint}") from error
            if not next(attempts) % 120:
                log.info("waiting for vLLM", extra={"fields": {"cause": str(error)}})
        await asyncio.sleep(_RETRY_SECONDS)


def _spool_folder(settings: WorkerSettings, cleanup: contextlib.ExitStack) -> Path:
    # The same name after a restart, so that what a killed sidecar left is removed.
    name = xxhash.xxh3_64_hexdigest(
        f"{socket.gethostname()} {os.getuid()} {settings.upstream}".encode()
    )
    folder = Path(settings.spool_dir or tempfile.gettempdir()).absolute() / f"tidegate-{name}"
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o777 if settings.spool_dir else 0o700, parents=True)
    except OSError as error:
        raise StartupError(f"can't make a spool folder: {error}") from error
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)

    def stop_at_once(*_: object) -> None:
        cleanup.close()
        os._exit(130)

    signal.signal(signal.SIGINT, stop_at_once)
    return folder
