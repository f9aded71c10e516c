"""Anthropic's /v1/messages and its count_tokens. The other messages_*.py have their parts."""

from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from gateway.api.dialect import Dialect, ParsedBody, ReplyOptions
from gateway.api.dialects.messages_blocks import BlockMessage, BlockReader, TextBlocks
from gateway.api.dialects.messages_reply import MessagesReply, error_body
from gateway.api.dialects.messages_tools import OWN_TOOLS, MessagesTool, Toolset
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Body, Count, bad, unsupported, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import (
    Conversation,
    conversation_prompt,
    conversation_request,
)
from gateway.api.validation.fields import Strings
from gateway.api.validation.item_fields import UNSUPPORTED_WITH_ITEMS, ItemFields, required
from gateway.api.validation.unknown_fields import (
    Unsupported,
    UnsupportedFields,
    all_of,
    check_unknown_fields,
)
from gateway.api.validation.validator import Validator

# Claude Code asks for these in its subagents and side tasks, whichever model it was given.
_CLAUDES_NAMES = ("claude-*",)
# Each leaves the thought out. The last two would show notes that only Claude writes.
_HIDING_DISPLAYS = ("omitted", "updates", "titles")
_UNSUPPORTED: UnsupportedFields = {
    **UNSUPPORTED_WITH_ITEMS,
    **all_of("container mcp_servers", OWN_TOOLS),
    "compaction": Unsupported(
        "ask the model for a summary, and send that in place of the messages"
    ),
    "resumption": Unsupported(
        "send a cut answer back as the last message", ({}, {"type": "disabled"})
    ),
    "thread": Unsupported("nothing is stored, so send the whole conversation in messages"),
    "output_config.task_budget": Unsupported("use max_tokens"),
    "tools[].allowed_callers": Unsupported(OWN_TOOLS, ([], ["direct"])),
    "tools[].input_examples": Unsupported("put them in the tool's description"),
    # OpenAI's names
    "instructions": Unsupported("use system"),
    "max_completion_tokens": Unsupported("use max_tokens"),
    "parallel_tool_calls": Unsupported("use tool_choice.disable_parallel_tool_use", (True,)),
    **all_of("reasoning reasoning_effort", "use output_config.effort"),
    "response_format": Unsupported("use output_config.format"),
    **all_of("stop stop_regex", "use stop_sequences"),
}


class MessagesToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSettings(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last two turn it off
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ItemFields):
    messages: Annotated[list[BlockMessage], Field(min_length=1)]
    system: TextBlocks | None = None
    stop: Strings | None = Field(None, alias="stop_sequences")
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    cache_control: dict[str, Any] | None = None  # every prefix is cached anyway


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    fields = validate(MessagesRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, _CLAUDES_NAMES, body=fields)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    _refuse_compaction(fields.other_fields.get("context_management"))
    tools = Toolset(fields.tools or [])
    if tools.has_hosted_search:
        ignored.append("tools[].defer_loading")
    request = conversation_request(_conversation(fields, tools, validator), fields, validator)
    hides_thoughts = fields.thinking is not None and fields.thinking.display in _HIDING_DISPLAYS
    make_reply = partial(MessagesReply, ReplyOptions.of(fields), hides_thoughts)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


def _refuse_compaction(context_management: object) -> None:
    """Its other edits only drop old thoughts and results, and Claude Code sends them unasked."""
    edits = context_management.get("edits") if isinstance(context_management, dict) else None
    for edit in edits if isinstance(edits, list) else ():
        if isinstance(edit, dict) and str(edit.get("type")).startswith("compact"):
            raise unsupported("context_management", _UNSUPPORTED["compaction"].advice)


def count_tokens(body: bytes, catalog: Catalog) -> bytes:
    fields = validate(MessagesRequest, catalog.load(body))
    validator = catalog.validator_for(fields.model, _CLAUDES_NAMES, body=fields)
    check_unknown_fields(fields, _UNSUPPORTED)
    fields.refuse_chats_fields()
    conversation = _conversation(fields, Toolset(fields.tools or []), validator)
    prompt = conversation_prompt(conversation, validator, validator.counting_limit)
    return orjson.dumps({"input_tokens": len(prompt)})


def _conversation(fields: MessagesRequest, tools: Toolset, validator: Validator) -> Conversation:
    turns = BlockReader(tools, validator).turns(fields.system or [], fields.messages)
    # A last turn of the assistant's is the start of the answer. One without text, as when a pause
    # has cut its thinking short, gives nothing to go on from.
    continues = False
    if turns and turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]:
        continues = bool(turns[-1]["content"])
        if not continues:
            turns.pop()
    format = fields.format_beside(_constraint(fields))
    if continues and format.grammar:
        raise bad(format.param, "holds for a whole answer, so the last message must be the user's")
    choice = fields.tool_choice or MessagesToolChoice(type="auto")
    if choice.name:
        tools.load_if_deferred(choice.name)
    thinking = fields.thinking
    return Conversation(
        turns=turns,
        tools=tools.shown,
        tool_choice=_neutral_choice(choice),
        parallel_calls=not choice.disable_parallel_tool_use,
        format=format,
        thinking=thinking.type in ("enabled", "adaptive") if thinking else None,
        thinking_budget=thinking.budget_tokens if thinking else None,
        effort=_effort(fields),
        continues_last_turn=continues,
        template_variables=fields.chat_template_kwargs or {},
    )


def _effort(fields: MessagesRequest) -> str | None:
    """A message may change it for the turns that follow."""
    configs = [fields.output_config, *(message.output_config for message in fields.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    return efforts[-1] if efforts else None


def _neutral_choice(choice: MessagesToolChoice) -> str | dict[str, str]:
    if choice.type == "tool":
        return {"name": required(choice.name, "tool_choice.name")}
    return "required" if choice.type == "any" else choice.type


def _constraint(fields: MessagesRequest) -> Constraint:
    if fields.output_config and fields.output_config.format:
        schema = fields.output_config.format.json_schema
        return constraints.of_schema(schema, strict=True, param="output_config.format")
    if fields.output_format:
        schema = fields.output_format.json_schema
        return constraints.of_schema(schema, strict=True, param="output_format")
    return Constraint()


DIALECT = Dialect(
    "/v1/messages", id_prefix="msg_", body=MessagesRequest, parse=parse, error_body=error_body
)
