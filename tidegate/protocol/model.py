"""What a worker tells a gateway about its model, before their link opens."""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from tidegate.protocol.experts import ExpertShape
from tidegate.protocol.images import ImageTokens
from tidegate.protocol.pooling import Pooling

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

# The tokenizer's `response_template` travels under this name among the chat templates, as JSON.
RESPONSE_TEMPLATE = "response_template"


@dataclass(frozen=True, slots=True)
class ModelCard:
    """The reply to `GET /model`: what a gateway must know to validate requests."""

    name: str
    digest: str
    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    # None beside `pooling`. A gateway that would take such a model for one that generates can't
    # read that, and so opens no link.
    logprobs_mode: LogprobsMode | None
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    capacity: int  # the choices that it can hold, running or waiting
    vllm_backend: str | None = None  # of vLLM's own weight transfer, where that is set up
    images: ImageTokens | None = None  # None if it takes none
    no_images: str | None = None  # why not, for callers, where the checkpoint itself could
    routed_experts: ExpertShape | None = None  # None unless it records them
    pooling: Pooling | None = None  # None if it generates


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    """The reply to `GET /tokenizer`, which spares the gateway a model setting and a hub token."""

    tokenizer_json: str
    # By name: "default", and "tool_use" where a model has one. Empty for a base model.
    chat_templates: dict[str, str]
    # What templates may name, such as {"bos_token": "<s>"}.
    special_tokens: dict[str, str]


parse_card = TypeAdapter(ModelCard).validate_json
parse_tokenizer_files = TypeAdapter(TokenizerFiles).validate_json
