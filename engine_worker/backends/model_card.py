"""The card that a worker shows for its model, whichever backend runs it."""

from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.tokenizer import TextSettings
from tidegate.protocol.model import LogprobsMode, ModelCard
from tidegate.runtime.worker_settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """The part of the card that the engine decides."""

    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    logprobs_mode: LogprobsMode
    max_num_seqs: int
    vllm_backend: str | None = None


def make_card(
    source: str,
    config: ModelConfig | dict[str, Any],
    text: TextSettings,
    facts: EngineFacts,
    settings: WorkerSettings,
) -> ModelCard:
    # A worker whose digest differs from the fleet's exits, so what goes in must never change.
    identity = [config, text.files.tokenizer_json, settings.engine == "simulated"]
    return ModelCard(
        name=settings.served_model_name or source,
        digest=xxhash.xxh3_64_hexdigest(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)),
        max_model_len=facts.max_model_len,
        vocab_size=facts.vocab_size,
        dtype=facts.dtype,
        device=facts.device,
        logprobs_mode=facts.logprobs_mode,
        eos_token_ids=text.eos_token_ids,
        sampling_defaults=text.sampling_defaults,
        capacity=facts.max_num_seqs + settings.max_waiting,
        vllm_backend=facts.vllm_backend,
    )
