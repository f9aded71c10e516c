"""OpenAI's /v1/responses, with nothing stored. responses_reply.py has the reply."""

from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyOptions
from gateway.api.dialects.responses_reply import ResponsesReply
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Body, Positive, bad, or_string, unsupported, validate
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import Conversation, Turn, conversation_request
from gateway.api.validation.item_fields import (
    UNSUPPORTED_WITH_ITEMS,
    ItemFields,
    TurnsBuilder,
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
from gateway.text.template_samples import tool_call

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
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


class InputPart(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


Parts = Annotated[
    list[InputPart], or_string(list[InputPart], lambda text: [{"type": "input_text", "text": text}])
]


class InputItem(Body):
    """A message, reasoning, a function_call or a function_call_output."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Parts | None = None


Input = Annotated[
    list[InputItem], or_string(list[InputItem], lambda text: [{"role": "user", "content": text}])
]


class ResponsesTool(Body):
    type: str
    name: Annotated[str, Field(min_length=1)] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ResponsesToolChoice(Body):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponsesTool] | None = None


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
    input: Input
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
        turns=_as_turns(fields.instructions, fields.input),
        tools=_allowed_tools(tools, choice),
        tool_choice=_neutral_choice(choice),
        parallel_calls=or_default(fields.parallel_tool_calls, True),
        format=fields.format_beside(_constraint(format)),
        effort=fields.reasoning.effort if fields.reasoning else None,
        template_variables=fields.chat_template_kwargs or {},
        param="input",
    )
    request = conversation_request(conversation, fields, validator)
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
    make_reply = partial(ResponsesReply, ReplyOptions.of(fields), encoded)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _as_turns(instructions: str | None, items: list[InputItem]) -> list[Turn]:
    builder = TurnsBuilder()
    if instructions:
        builder.add_text("system", instructions)
    for index, item in enumerate(items):
        if index and item.role == items[index - 1].role == "assistant":
            builder.add_text("assistant", "\n")  # between two messages, which become one turn
        _add_item(builder, item, f"input[{index}]")
    return builder.turns()


def _add_item(builder: TurnsBuilder, item: InputItem, param: str) -> None:
    is_reference = item.role is None and "id" in item.other_fields
    match item.type or ("item_reference" if is_reference else "message"):
        case "message":
            role = required(item.role, f"{param}.role")
            text = _text_of(item.content, f"{param}.content")
            # Beside `instructions` this would be a second system turn, which some templates refuse.
            builder.add_text("system" if role == "developer" else role, text)
        case "reasoning" if item.content:
            builder.add_thought(_text_of(item.content, f"{param}.content"))
        case "reasoning":
            builder.add_thought(_text_of(item.summary or [], f"{param}.summary"))
        case "function_call":
            call_id = required(item.call_id, f"{param}.call_id")
            name = required(item.name, f"{param}.name")
            builder.add_call(tool_call(call_id, name, item.arguments or "{}"))
        case "function_call_output":
            call_id = required(item.call_id, f"{param}.call_id")
            builder.add_result(call_id, _text_of(item.output, f"{param}.output"))
        case "item_reference":
            advice = "nothing is stored, so send the item itself, as clients do with store: false"
            raise unsupported(param, advice)
        case _:
            advice = "send message, reasoning, function_call or function_call_output items"
            raise unsupported(f"{param}.type", advice)


def _text_of(parts: list[InputPart] | None, param: str) -> str:
    texts = []
    for index, part in enumerate(required(parts, param)):
        if part.type == "refusal":
            texts.append(required(part.refusal, f"{param}[{index}].refusal"))
        elif part.type in _TEXT_TYPES:
            texts.append(required(part.text, f"{param}[{index}].text"))
        else:
            raise unsupported(f"{param}[{index}].type", "this server takes text only")
    return "\n".join(texts)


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


DIALECT = Dialect("/v1/responses", id_prefix="resp_", body=ResponsesRequest, parse=parse)
