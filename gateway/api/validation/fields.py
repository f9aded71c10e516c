"""Fields that several dialects have. Limits that depend on a flag are in validator.py."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from gateway.api.validation.bodies import AllowsFloat, Body, Count, Int64, Positive, as_int_if_whole

LONGEST_VERSION = 256


def as_token_ids(value: object) -> list[int]:
    """A list may have millions of items, so they are checked by their set of types."""
    if isinstance(value, list):
        has_floats = float in set(map(type, value))
        ids: list[Any] = [as_int_if_whole(item) for item in value] if has_floats else value
        if set(map(type, ids)) <= {int}:
            return ids
    raise ValueError("expected a list of token ids")


def _as_strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not set(map(type, items)) <= {str}:
        raise ValueError("expected a string or a list of strings")
    return [str(item) for item in items if item]


TokenIds = Annotated[list[int], PlainValidator(as_token_ids, json_schema_input_type=list[int])]
Strings = Annotated[list[str], PlainValidator(_as_strings, json_schema_input_type=str | list[str])]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1), AllowsFloat]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Body):
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class SamplingFields(Body):
    n: Positive | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), AllowsFloat] | None = None
    min_p: Share | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop: Strings | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Count | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens

    @property
    def fixed_seed(self) -> int | None:
        """To vLLM and llama.cpp, -1 asks for a random one."""
        return None if self.seed == -1 else self.seed


class Envelope(Body):
    model: str | None = None
    lora_path: str | list[str | None] | None = None  # SGLang's place for an adapter's name
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: Int64 | None = None
    request_id: Annotated[str, Field(max_length=512)] | None = None
    weight_version: Annotated[str, Field(min_length=1, max_length=LONGEST_VERSION)] | None = None

    @property
    def is_trainers(self) -> bool:
        """Only trainers use the routes outside /v1."""
        return True

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def continuous_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.continuous_usage_stats)


class V1Fields(SamplingFields, Envelope):
    """What every route under /v1 takes."""

    return_token_ids: bool | None = None
    return_weight_versions: bool | None = None

    @property
    def is_trainers(self) -> bool:
        return bool(self.return_token_ids or self.return_weight_versions)


class OpenAIFields(V1Fields):
    max_completion_tokens: Positive | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprob_token_ids: TokenIds | None = None
    user: str | None = None

    @property
    def is_trainers(self) -> bool:
        return super().is_trainers or bool(self.return_tokens_as_token_ids)

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
