"""OpenAI's /v1/responses. The files beside this one have its body, tools, items and reply."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import orjson

from gateway.api.dialect import Dialect, Json, Lookup, ParsedBody, ReplyOptions, Storing
from gateway.api.dialects.responses_body import ResponsesRequest, ResponsesToolChoice, TextFormat
from gateway.api.dialects.responses_history import Found, History, referenced_names, stored_name
from gateway.api.dialects.responses_input import as_turns
from gateway.api.dialects.responses_overflow import error_stream, noting_tool_loop
from gateway.api.dialects.responses_reply import ResponseOptions, ResponsesReply
from gateway.api.dialects.responses_tools import CLIENT_RUNS_TOOLS, Toolbox, echo_choice, echo_tools
from gateway.api.validation import constraints
from gateway.api.validation.bodies import bad, unsupported, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import (
    Conversation,
    conversation_prompt,
    conversation_request,
)
from gateway.api.validation.item_fields import UNSUPPORTED_WITH_ITEMS, required
from gateway.api.validation.side_choice import NO_CONVERSATION, ConversationSoFar
from gateway.api.validation.unknown_fields import (
    Unsupported,
    UnsupportedFields,
    all_of,
    check_unknown_fields,
)
from gateway.api.validation.validator import Validator, or_default
from gateway.valid_request import ValidRequest
from tidegate.runtime.errors import ApiError

T = TypeVar("T")

_SEND_IT_ALL = "the gateway has --no-store, so send the whole conversation in input"
_UNSUPPORTED: UnsupportedFields = {
    **UNSUPPORTED_WITH_ITEMS,
    **all_of(
        "conversation previous_input_messages",
        "use previous_response_id, or send the whole conversation in input",
    ),
    "background": Unsupported("use stream and keep the connection open"),
    "context_management": Unsupported("ask the model for a summary, and send that as the input"),
    "enable_response_messages": Unsupported("use return_token_ids"),
    "prompt": Unsupported("send the prompt's text in instructions"),
    "reasoning.mode": Unsupported("use reasoning.effort", ("standard",)),
    **all_of(
        "tools[].allowed_callers tools[].tools[].allowed_callers",
        CLIENT_RUNS_TOOLS,
        ([], ["direct"]),
    ),
    **all_of("tools[].async tools[].tools[].async", "send each call's result before the next turn"),
    # Other routes' names
    **all_of("max_completion_tokens max_tokens", "use max_output_tokens", ()),
    **all_of("reasoning_effort thinking", "use reasoning.effort"),
    **all_of("output_config response_format", "use text.format"),
    "system": Unsupported("use instructions"),
}


class _Asked(NamedTuple):
    """A body that has passed its checks, with the stored items that it refers to."""

    fields: ResponsesRequest
    validator: Validator
    history: History
    toolbox: Toolbox
    conversation: Conversation
    ignored: list[str]


def parse(body: bytes, catalog: Catalog) -> ParsedBody | Lookup[ParsedBody]:
    return _read(_as_request, body, catalog)


def count_input_tokens(body: bytes, catalog: Catalog) -> bytes | Lookup[bytes]:
    return _read(_as_count, body, catalog)


def _read(finish: Callable[[_Asked], T], body: bytes, catalog: Catalog) -> T | Lookup[T]:
    as_sent = catalog.load(body)
    fields = validate(ResponsesRequest, as_sent)
    previous = fields.previous_response_id
    names = referenced_names(fields)
    if not previous and not names:
        return finish(_check(fields, as_sent, None, catalog))
    if catalog.settings.no_store:
        param = "previous_response_id" if previous else next(iter(names.values()))
        raise unsupported(param, _SEND_IT_ALL)
    previous_name = stored_name(previous) if previous else None
    needs_model = not (fields.model or fields.lora_path) or fields.model in catalog.splits
    return Lookup(previous_name, names, body, partial(_read_with_found, finish), needs_model)


def _read_with_found(finish: Callable[[_Asked], T], joined: bytes, catalog: Catalog) -> T:
    found, body = Found.split_from(joined)
    as_sent = catalog.load(body)
    return finish(_check(validate(ResponsesRequest, as_sent), as_sent, found, catalog))


def _check(
    fields: ResponsesRequest, as_sent: Json, found: Found | None, catalog: Catalog
) -> _Asked:
    so_far = NO_CONVERSATION
    if found:
        so_far = ConversationSoFar(found.previous_model, next(iter(referenced_names(fields)), None))
    name = fields.model or so_far.last_model
    validator = catalog.validator_for(name, body=fields, conversation=so_far)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    if "message.output_text.logprobs" in (fields.include or ()):
        raise unsupported("include", "for logprobs, use /v1/chat/completions")
    if fields.include:
        ignored.append("include")
    if fields.truncation == "auto":
        ignored.append("truncation")

    history = History.of(fields, as_sent, found, catalog)
    toolbox = Toolbox(fields.tools or [])
    # These three change which tools are shown, so they come first.
    turns = as_turns(fields.instructions, history.items, toolbox, validator)
    tool_choice = toolbox.choice(_choice_of(fields))
    allowed_tools = toolbox.allowed(_choice_of(fields))
    conversation = Conversation(
        turns=turns,
        tools=toolbox.functions(),
        tool_choice=tool_choice,
        allowed_tools=allowed_tools,
        parallel_calls=or_default(fields.parallel_tool_calls, True),
        format=fields.format_beside(_constraint(_format_of(fields))),
        effort=fields.reasoning.effort if fields.reasoning else None,
        template_variables=fields.chat_template_kwargs or {},
        param="input",
    )
    # The header has room for only so many, and a tool that was left out matters most.
    return _Asked(fields, validator, history, toolbox, conversation, [*toolbox.ignored, *ignored])


def _as_count(asked: _Asked) -> bytes:
    validator = asked.validator
    prompt = conversation_prompt(asked.conversation, validator, validator.counting_limit)
    return orjson.dumps({"object": "response.input_tokens", "input_tokens": len(prompt)})


def _as_request(asked: _Asked) -> ParsedBody:
    fields = asked.fields
    may_store = not asked.validator.settings.no_store
    if fields.store and not may_store:
        raise unsupported("store", "the gateway has --no-store, so leave it out")
    try:
        request = conversation_request(asked.conversation, fields, asked.validator)
    except ApiError as error:
        raise noting_tool_loop(error, fields.input or ()) from None
    storing = None
    if may_store and fields.store is not False:
        storing = Storing(asked.history.to_store(), is_demanded=bool(fields.store))
    options = ResponseOptions(
        echo=_echo(asked, request),
        callees=asked.toolbox.callees,
        store=storing is not None,
        marks_reasoning=fields.store is False
        or "reasoning.encrypted_content" in (fields.include or ()),
    )
    make_reply = partial(ResponsesReply, ReplyOptions.of(fields), options)
    stream = bool(fields.stream)
    return ParsedBody(request, stream, make_reply, fields.request_id, asked.ignored, storing)


def _echo(asked: _Asked, request: ValidRequest) -> dict[str, bytes]:
    episode = asked.validator.episode
    fields = episode.overrule(asked.fields) if episode else asked.fields
    echo = {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_tokens and request.sampling.max_tokens,
        "metadata": fields.metadata or {},
        "parallel_tool_calls": asked.conversation.parallel_calls,
        "previous_response_id": fields.previous_response_id,
        "reasoning": {"effort": asked.conversation.effort, "summary": None},
        "temperature": request.sampling.temperature,
        "text": {"format": _echo_format(_format_of(fields))},
        "tool_choice": echo_choice(_choice_of(fields)),
        "tools": echo_tools(fields.tools or []),
        "top_p": or_default(fields.top_p, request.sampling.top_p),
    }
    # A stream repeats these three times, and they may be long, so they are encoded here.
    return {name: orjson.dumps(value) for name, value in echo.items()}


_AUTO = ResponsesToolChoice(type="auto")
_PLAIN_TEXT = TextFormat(type="text", schema=None)


def _choice_of(fields: ResponsesRequest) -> ResponsesToolChoice:
    return fields.tool_choice or _AUTO


def _format_of(fields: ResponsesRequest) -> TextFormat:
    return (fields.text and fields.text.format) or _PLAIN_TEXT


def _constraint(format: TextFormat) -> Constraint:
    if format.type == "text":
        return Constraint()
    schema = None
    if format.type == "json_schema":
        schema = required(format.json_schema, "text.format.schema")
    elif format.json_schema:
        raise bad("text.format", "json_object takes no schema; use the type json_schema")
    return constraints.of_schema(schema, strict=bool(format.strict), param="text.format")


def _echo_format(format: TextFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    return {
        "type": format.type,
        "name": format.name or "response",
        "schema": format.json_schema,
        "strict": bool(format.strict),
    }


DIALECT = Dialect(
    "/v1/responses",
    id_prefix="resp_",
    body=ResponsesRequest,
    parse=parse,
    error_stream=error_stream,
)
