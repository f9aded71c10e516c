"""The card that a worker shows for its model, whichever backend runs it."""

from dataclasses import dataclass
from typing import Any

import orjson
import xxhash

from engine_worker.checkpoints.config import ModelConfig
from engine_worker.checkpoints.tokenizer import TextSettings
from tidegate.protocol.model import LogprobsMode, ModelCard
from tidegate.runtime.worker_settings import WorkerSettings

# In the order in which they are hashed. A new field of `ModelConfig` stays out of the digest.
_DIGESTED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
    "rope_scaling",
    "sliding_windows",
    "qkv_bias",
    "output_bias",
    "mlp_bias",
    "qk_norm",
    "tie_word_embeddings",
)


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
    return ModelCard(
        name=settings.served_model_name or source,
        digest=model_digest(config, text.files.tokenizer_json, settings.engine),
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


def model_digest(config: ModelConfig | dict[str, Any], tokenizer_json: str, engine: str) -> str:
    """A worker whose digest differs from the fleet's exits, so what goes in must never change."""
    if isinstance(config, ModelConfig):
        described: object = {name: _sorted(getattr(config, name)) for name in _DIGESTED_FIELDS}
    else:
        described = _sorted(config)
    identity = [described, tokenizer_json, engine == "simulated"]
    return xxhash.xxh3_64_hexdigest(orjson.dumps(identity))


def _sorted(value: object) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
