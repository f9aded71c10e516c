"""The body of /v1/responses."""

from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from gateway.api.dialect import Json, ParsedBody
from gateway.api.dialects.items_reply import ItemsOptions
from gateway.api.dialects.responses.items import Input, as_turns
from gateway.api.dialects.responses.reply import ResponsesReply
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Body, Positive, bad, unsupported, validate
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import Conversation, conversation_request
from gateway.api.validation.item_fields import (
    UNSUPPORTED_WITH_ITEMS,
    ItemFields,
    function_tool,
    required,
)
from gateway.api.validation.unknown_fields import (
    Unsupported,
    UnsupportedFields,
    all_of,
    check_unknown_fields,
)
from gateway.api.validation.validator import Catalog, or_default

_SEND_IT_ALL = "nothing is stored, so send the whole conversation in input"
_ONLY_FUNCTIONS = "this server runs no tools, so send tools of type function and run them yourself"
_UNSUPPORTED: UnsupportedFields = {
    **UNSUPPORTED_WITH_ITEMS,
    **all_of("conversation previous_input_messages previous_response_id", _SEND_IT_ALL),
    "background": Unsupported("nothing is stored, so use stream and keep the connection open"),
    "context_management": Unsupported("ask the model for a summary, and send that as the input"),
    "enable_response_messages": Unsupported("use return_token_ids"),
    "prompt": Unsupported("nothing is stored, so send the prompt's text in instructions"),
    "reasoning.mode": Unsupported("use reasoning.effort", ("standard",)),
    "tools[].allowed_callers": Unsupported(_ONLY_FUNCTIONS, ([], ["direct"])),
    "tools[].async": Unsupported("send each call's result before the next turn"),
    # Other routes' names
    **all_of("max_completion_tokens max_tokens", "use max_output_tokens", ()),
    **all_of("reasoning_effort thinking", "use reasoning.effort"),
    **all_of("output_config response_format", "use text.format"),
    "system": Unsupported("use instructions"),
}

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class ResponsesTool(Body):
    type: str
    name: Annotated[str, Field(min_length=1)] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


Tools = list[ResponsesTool]


class ResponsesToolChoice(Body):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Tools | None = None


def _as_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


ToolChoice = Annotated[
    ResponsesToolChoice,
    BeforeValidator(_as_choice, json_schema_input_type=str | ResponsesToolChoice),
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
    input: Input
    instructions: str | None = None
    max_tokens: Positive | None = Field(None, alias="max_output_tokens")
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Metadata | None = None
    user: str | None = None


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(ResponsesRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    if "message.output_text.logprobs" in (fields.include or ()):
        raise unsupported("include", "for logprobs, use /v1/chat/completions")
    if fields.include:
        ignored.append("include")
    if fields.truncation == "auto":
        ignored.append("truncation")
    tools = _functions(fields.tools or [], "tools")
    choice = fields.tool_choice or ResponsesToolChoice(type="auto")
    format = (fields.text and fields.text.format) or TextFormat(type="text", schema=None)
    conversation = Conversation(
        turns=as_turns(fields.instructions, fields.input),
        tools=_allowed_tools(tools, choice),
        tool_choice=_neutral_choice(choice),
        parallel_calls=or_default(fields.parallel_tool_calls, True),
        format=fields.format_beside(_constraint(format)),
        effort=fields.reasoning.effort if fields.reasoning else None,
        template_variables=fields.chat_template_kwargs or {},
        param="input",
    )
    request = conversation_request(conversation, fields, validator, max_tokens=fields.max_tokens)
    echo = {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_tokens and request.sampling.max_tokens,
        "metadata": fields.metadata or {},
        "parallel_tool_calls": conversation.parallel_calls,
        "reasoning": {"effort": conversation.effort, "summary": None},
        "temperature": request.sampling.temperature,
        "text": {"format": _echo_format(format)},
        "tool_choice": _echo_choice(choice),
        "tools": [_echo_tool(tool) for tool in tools],
        "top_p": or_default(fields.top_p, request.sampling.top_p),
    }
    # A stream repeats these three times, and they may be long, so they are encoded here.
    encoded = {name: orjson.dumps(value) for name, value in echo.items()}
    make_reply = partial(ResponsesReply, ItemsOptions.of(fields), encoded)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _functions(tools: list[ResponsesTool], param: str) -> list[Json]:
    functions = []
    for index, tool in enumerate(tools):
        if tool.type != "function":
            raise unsupported(f"{param}[{index}].type", _ONLY_FUNCTIONS)
        name = required(tool.name, f"{param}[{index}].name")
        functions.append(function_tool(name, tool.description, tool.parameters, tool.strict))
    return functions


def _allowed_tools(tools: list[Json], choice: ResponsesToolChoice) -> list[Json]:
    if choice.type != "allowed_tools":
        return tools
    listed = _functions(required(choice.tools, "tool_choice.tools"), "tool_choice.tools")
    names = {tool["function"]["name"] for tool in listed}
    unknown = names - {tool["function"]["name"] for tool in tools}
    if unknown:
        raise bad("tool_choice", f"the function {min(unknown)[:80]!r} is not among the tools")
    return [tool for tool in tools if tool["function"]["name"] in names]


def _neutral_choice(choice: ResponsesToolChoice) -> str | dict[str, str]:
    match choice.type:
        case "none" | "auto" | "required":
            return choice.type
        case "allowed_tools":
            return choice.mode or "auto"
        case "function":
            return {"name": required(choice.name, "tool_choice.name")}
    raise unsupported("tool_choice", "use none, auto, required, a function or allowed_tools")


def _constraint(format: TextFormat) -> Constraint:
    if format.type == "text":
        return Constraint()
    schema = None
    if format.type == "json_schema":
        schema = required(format.json_schema, "text.format.schema")
    elif format.json_schema:
        raise bad("text.format", "json_object takes no schema; use the type json_schema")
    return constraints.of_schema(schema, strict=bool(format.strict), param="text.format")


def _echo_tool(tool: Json) -> Json:
    return {"type": "function", "parameters": None, "strict": False, **tool["function"]}


def _echo_choice(choice: ResponsesToolChoice) -> str | Json:
    if choice.type == "function":
        return {"type": "function", "name": choice.name}
    if choice.type == "allowed_tools":
        tools = [{"type": "function", "name": tool.name} for tool in choice.tools or ()]
        return {"type": "allowed_tools", "mode": choice.mode or "auto", "tools": tools}
    return choice.type


def _echo_format(format: TextFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    return {
        "type": format.type,
        "name": format.name or "response",
        "schema": format.json_schema,
        "strict": bool(format.strict),
    }
