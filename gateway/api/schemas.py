"""Request bodies. These models validate requests and generate /openapi.json.

Null stands for "not given" in every optional field. Limits that depend on a flag or on the model are
checked in planning.py.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token_ids(value: object) -> list[int]:
    if isinstance(value, list):
        ids = [_whole(item) for item in value] if float in set(map(type, value)) else value
        if set(map(type, ids)) <= {int}:
            return ids  # type: ignore[return-value]
    raise ValueError("expected a list of token ids")


def _prompts(value: object) -> list[str] | list[list[int]]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds == {str}:
            return value
        if kinds == {list}:
            return [_token_ids(item) for item in value]
        if kinds <= {int, float}:
            return [_token_ids(value)]
    raise ValueError("expected a string, a list of token ids, or a list of either")


def _strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not set(map(type, items)) <= {str}:
        raise ValueError("expected a string or a list of strings")
    return [str(item) for item in items if item]


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("expected a string or a list of text parts")
    texts = []
    for part in value:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            raise ValueError(
                f"parts of type {str(kind)[:40]!r} are not supported; this server takes text only"
            )
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string in {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


def _tool_choice(value: Any) -> str | dict[str, str]:
    if value in ("none", "auto", "required"):
        return str(value)
    named = (
        isinstance(value, dict)
        and value.get("type") in ("function", None)
        and value.get("function")
    )
    if isinstance(named, dict) and isinstance(named.get("name"), str):
        return {"name": named["name"]}
    raise ValueError(
        'expected "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    )


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class TextPart(Body):
    type: Literal["text"]
    text: str


_Whole = BeforeValidator(_whole)
Count = Annotated[int, Field(ge=0), _Whole]
Positive = Annotated[int, Field(ge=1), _Whole]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIds = Annotated[list[int], PlainValidator(_token_ids, json_schema_input_type=list[int])]
Strings = Annotated[list[str], PlainValidator(_strings, json_schema_input_type=str | list[str])]
Text = Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[TextPart])]
Prompts = Annotated[
    list[str] | list[list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]
ToolChoice = Annotated[
    str | dict[str, str],
    PlainValidator(
        _tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | dict[str, Any]
    ),
]
# Reports the first bad item only, so that a long bad list costs no more than a good one.
_FAIL_FAST = Field(fail_fast=True)


class StreamOptions(Body):
    include_usage: bool | None = None


class JsonSchemaFormat(Body):
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], _FAIL_FAST] | None = None


class SamplingFields(Body):
    n: Positive | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), _Whole] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1), _Whole] | None = None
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


class Envelope(Body):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63), _Whole] | None = None
    request_id: Annotated[str, Field(max_length=512)] | None = None


class OpenAIFields(SamplingFields, Envelope):
    max_completion_tokens: Positive | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None
    user: str | None = None


class CompletionRequest(OpenAIFields):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool | None = None


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], _FAIL_FAST] | None = None


class Function(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] | None = None
    function: Function


class ConversationFields(Body):
    tools: Annotated[list[Tool], _FAIL_FAST] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class ChatRequest(OpenAIFields, ConversationFields):
    messages: Messages
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None


class GenerateSampling(SamplingFields):
    logprobs: Count | None = None


class GenerateRequest(Envelope):
    token_ids: TokenIds
    sampling_params: GenerateSampling | None = None


class TokenizeRequest(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


Label = Annotated[str, Field(min_length=1, max_length=256)]
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]


class AbortRequest(Body):
    # A misspelt field must not read as "abort everything".
    model_config = ConfigDict(extra="forbid")
    request_ids: Annotated[list[str], _FAIL_FAST] | None = None


class DiskUpdateRequest(Body):
    model_path: Location
    weight_version: Label | None = None


class InitInfo(Body):
    master_address: Annotated[str, Field(min_length=1, max_length=255)]
    master_port: Annotated[int, Field(ge=1, le=65535), _Whole]
    rank_offset: Annotated[int, Field(ge=1, le=65535), _Whole]
    world_size: Positive
    backend: Literal["gloo", "nccl"] | None = None
    format: Literal["tidegate"] | None = (
        None  # without it, a fleet of vLLM workers expects vLLM's own
    )


class InitTransferRequest(Body):
    init_info: InitInfo


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), _Whole]


class UpdateInfo(Body):
    path: Location | None = None
    names: Annotated[list[str], _FAIL_FAST] | None = None
    dtype_names: Annotated[list[str], _FAIL_FAST] | None = None
    shapes: (
        Annotated[list[list[Annotated[int, Field(ge=0, lt=2**31), _Whole]]], _FAIL_FAST] | None
    ) = None
    checksums: Annotated[list[Int64], _FAIL_FAST] | None = None


class UpdateCall(Body):
    update_id: Annotated[int, _Whole] | None = None


class PartRequest(UpdateCall):
    update_info: UpdateInfo


class FinishRequest(UpdateCall):
    weight_version: Label | None = None
    partial: bool | None = None


class RelabelRequest(Body):
    new_version: Label
