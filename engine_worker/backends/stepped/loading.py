"""From a model's name to an engine that is ready to step."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import xxhash
from tokenizers import Tokenizer

from engine_worker.checkpoints.config import read_config
from engine_worker.checkpoints.files import CONFIG_FILES, TENSOR_FILES, locate, read_tensors
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.engines.interface import Engine, EngineOptions, StartupError, WeightHolder
from engine_worker.engines.simulated import SimulatedEngine, boot_tensor
from engine_worker.scheduling.step import BLOCK_SIZE
from engine_worker.updates.checker import UpdateChecker
from tidegate.protocol.model import LogprobsMode, ModelCard, TokenizerFiles
from tidegate.runtime.worker_settings import WorkerSettings

log = logging.getLogger("tidegate.worker")

TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "*.jinja",
]
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    engine: WeightHolder
    spec: CheckpointSpec
    card: ModelCard
    tokenizer: TokenizerFiles
    fingerprint: str


@dataclass(frozen=True, slots=True)
class SteppedModel(LoadedModel):
    """One that this process computes itself."""

    engine: Engine
    blocks: int


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """The part of a model's card that its engine decides."""

    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    logprobs_mode: LogprobsMode
    max_num_seqs: int
    vllm_backend: str | None = None


def load_model(source: str, settings: WorkerSettings) -> SteppedModel:
    """Raises StartupError, ConfigError or WeightsError. Runs on the steps' thread."""
    began = time.monotonic()
    log.info("fetching the model", extra={"fields": {"model": source}})
    # The config comes first, so that an unsupported model costs no download.
    config = read_config(locate(source, CONFIG_FILES, settings.revision))
    max_model_len = settings.max_model_len or config.max_position_embeddings
    if max_model_len > config.max_position_embeddings * config.rope_scaling.get("factor", 1):
        raise StartupError(
            f"--max-model-len is beyond the model's {config.max_position_embeddings} positions"
        )
    simulated = settings.engine == "simulated"
    folder = locate(
        source, CONFIG_FILES + TEXT_FILES + ([] if simulated else TENSOR_FILES), settings.revision
    )
    files, tokenizer = read_tokenizer(folder)

    shared = {
        field.name: getattr(settings, field.name) for field in dataclasses.fields(EngineOptions)
    }
    options = EngineOptions(**{**shared, "max_model_len": max_model_len})
    engine: Engine
    if simulated:
        engine = SimulatedEngine(config, options, tokenizer, settings.step_ms)
    else:
        from engine_worker.engines.torch.engine import TorchEngine  # torch takes seconds to import

        engine = TorchEngine(config, options)
    spec = CheckpointSpec(config.tensor_shapes(), config)
    stage, logged = UpdateChecker(engine, spec), 0.0
    for tensor in [boot_tensor(config)] if simulated else read_tensors(folder):
        if time.monotonic() - logged > 2:
            logged = time.monotonic()
            log.info(
                "loading weights",
                extra={"fields": {"tensors": len(stage.hashes), "of": len(stage.shapes)}},
            )
        stage.add(tensor)
    fingerprint = stage.seal(partial=simulated)
    stage.staged.prepare()
    stage.staged.commit()
    del stage
    blocks = engine.start()
    if not blocks:
        raise StartupError("--kv-cache-memory is too small for one block")
    if blocks * BLOCK_SIZE < max_model_len:
        max_model_len = blocks * BLOCK_SIZE
        log.warning(
            "the KV pool limits the context", extra={"fields": {"max_model_len": max_model_len}}
        )

    facts = EngineFacts(
        max_model_len,
        config.vocab_size,
        engine.dtype,
        engine.device,
        options.logprobs_mode,
        settings.max_num_seqs,
    )
    card = make_card(source, folder, spec, files, tokenizer, facts, settings)
    fields = {"device": engine.device, "dtype": engine.dtype, "kv_tokens": blocks * BLOCK_SIZE}
    log.info(
        "model loaded", extra={"fields": {**fields, "seconds": round(time.monotonic() - began, 1)}}
    )
    return SteppedModel(engine, spec, card, files, fingerprint, blocks)


def read_tokenizer(folder: Path) -> tuple[TokenizerFiles, Tokenizer]:
    files = _tokenizer_files(folder)
    try:
        return files, Tokenizer.from_str(files.tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"can't read {folder / 'tokenizer.json'}: {error}") from error


def make_card(
    source: str,
    folder: Path,
    spec: CheckpointSpec,
    files: TokenizerFiles,
    tokenizer: Tokenizer,
    facts: EngineFacts,
    settings: WorkerSettings,
) -> ModelCard:
    generation = _read_json(folder / "generation_config.json")
    identity = [spec.config, files.tokenizer_json, settings.engine == "simulated"]
    return ModelCard(
        name=settings.served_model_name or source,
        digest=xxhash.xxh3_64_hexdigest(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)),
        max_model_len=facts.max_model_len,
        vocab_size=facts.vocab_size,
        dtype=facts.dtype,
        device=facts.device,
        logprobs_mode=facts.logprobs_mode,
        eos_token_ids=_eos_token_ids(
            [generation, _read_json(folder / "config.json")], files, tokenizer
        ),
        capacity=facts.max_num_seqs + settings.max_waiting,
        sampling_defaults={
            name: generation[name]
            for name in _SAMPLING_DEFAULTS
            if generation.get(name) is not None
        },
        vllm_backend=facts.vllm_backend,
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"can't read {path}: {error}") from error


def _tokenizer_files(folder: Path) -> TokenizerFiles:
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(f"{folder} has no tokenizer.json")
    config = _read_json(folder / "special_tokens_map.json") | _read_json(
        folder / "tokenizer_config.json"
    )
    listed = config.get("chat_template") or []
    templates = (
        {"default": listed}
        if isinstance(listed, str)
        else {t["name"]: t["template"] for t in listed}
    )
    for path in [
        *folder.glob("chat_template.jinja"),
        *folder.glob("additional_chat_templates/*.jinja"),
    ]:
        templates["default" if path.parent == folder else path.stem] = path.read_text("utf-8")
    special_tokens = {
        name: value if isinstance(value, str) else value["content"]
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    return TokenizerFiles((folder / "tokenizer.json").read_text("utf-8"), templates, special_tokens)


def _eos_token_ids(
    configs: list[dict[str, Any]], files: TokenizerFiles, tokenizer: Tokenizer
) -> list[int]:
    """The tokenizer's own end token, and those of the first config that names any."""
    named: Any = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), [])
    ids = [
        tokenizer.token_to_id(files.special_tokens.get("eos_token", "")),
        *(named if isinstance(named, list) else [named]),
    ]
    return list(dict.fromkeys(id for id in ids if id is not None))
