"""The body of a request to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gateway.api.validation.bodies import Body, Positive, or_string
from gateway.api.validation.item_fields import ItemFields

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SingleTool(Body):
    type: str
    name: Annotated[str, Field(min_length=1)] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    defer_loading: bool | None = None


class ResponsesTool(SingleTool):
    tools: list[SingleTool] | None = None  # of a namespace
    execution: Literal["server", "client"] | None = None  # of a tool_search


class InputPart(Body):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | None = None
    detail: str | None = None  # the model's own processor sizes an image


Parts = Annotated[
    list[InputPart], or_string(list[InputPart], lambda text: [{"type": "input_text", "text": text}])
]


class InputItem(Body):
    """A message, reasoning, a call, a call's output, or more tools."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    execution: Literal["server", "client"] | None = None
    output: Parts | None = None
    tools: list[ResponsesTool] | None = None

    @property
    def kind(self) -> str:
        if self.type:
            return self.type
        return "item_reference" if self.role is None and "id" in self.other_fields else "message"


def as_items(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


Input = Annotated[list[InputItem], or_string(list[InputItem], as_items)]


class ChosenTool(ResponsesTool):
    namespace: str | None = None


class ResponsesToolChoice(Body):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTool] | None = None


ToolChoice = Annotated[
    ResponsesToolChoice, or_string(ResponsesToolChoice, lambda kind: {"type": kind})
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextSettings(Body):
    format: TextFormat | None = None


class ReasoningSettings(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(ItemFields):
    input: Input | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    instructions: str | None = None
    max_tokens: Positive | None = Field(None, alias="max_output_tokens")
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Metadata | None = None
    user: str | None = None
