"""A conversation in no dialect, and the request that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.api.validation.constraints import Constraint
from gateway.api.validation.fields import V1Fields
from gateway.api.validation.turn_constraints import CallRules, call_rules, of_turn
from gateway.api.validation.validator import (
    Validator,
    blaming,
    or_default,
    text_options,
)
from gateway.text.formats import HARMONY, ThoughtFormat
from gateway.text.parsing.options import ParseOptions, Start
from gateway.text.past_turns import with_tools_described
from gateway.text.template_samples import thinking_variables
from gateway.text.tool_schema import Tool
from gateway.valid_request import ValidRequest

# Enough to hold a thought's tag, even at a token for each byte.
_PROMPT_END_TOKENS = 48


@dataclass(frozen=True, slots=True)
class PastCall:
    id: str  # any string; it is respelled for a template that is particular about ids
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class Turn:
    role: str  # system, developer, user, assistant or tool
    content: str | None  # only the assistant's may be None
    reasoning: str | None = None
    calls: Sequence[PastCall] = ()
    call_id: str | None = None  # of the call that a tool's turn answers
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    turns: list[Turn]
    # As templates expect them: {"type": "function", "function": {"name", "description",
    # "parameters", "strict"}}. Only the name is required, and a template shows the keys in order.
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, str] = "auto"  # "none", "auto", "required" or {"name": ...}
    parallel_calls: bool = True
    format: Constraint = field(default_factory=Constraint)  # see `constraints.of_schema`
    thinking: bool | None = None  # None leaves it to `effort`, and then to the template
    effort: str | None = None  # "none" turns thinking off, and any other turns it on
    shows_reasoning: bool = True  # if not, thoughts are counted but give no events
    continues_last_turn: bool = False
    add_generation_prompt: bool | None = None  # by default, unless it continues the last turn
    add_special_tokens: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    param: str = "messages"  # the caller's name for the turns, for errors


def conversation_request(
    conversation: Conversation,
    fields: V1Fields,
    validator: Validator,
    *,
    max_tokens: int | None,
    logprobs: int | None = None,
    logprob_token_ids: list[int] | None = None,
) -> ValidRequest:
    """Raises ApiError."""
    rules = _call_rules(conversation, validator)
    prompt = _prompt(conversation, rules, validator, validator.card.max_model_len)
    thinking = _thinking(conversation, prompt, validator)
    constraint = of_turn(thinking, rules, conversation.format, validator)
    sampling = validator.sampling(fields, constraint, max_tokens=max_tokens, logprobs=logprobs)
    sampling = validator.with_named_tokens(sampling, logprob_token_ids)
    if constraint.fallback:
        sampling = replace(sampling, fallback=constraint.fallback)
    return validator.request(
        fields,
        fields,
        prompts=[prompt],
        prompt_param=conversation.param,
        sampling=sampling,
        constraint=constraint,
        text=text_options(fields, continues_prompt=conversation.continues_last_turn),
    )


def conversation_prompt(conversation: Conversation, validator: Validator, limit: int) -> list[int]:
    """The tokens that `conversation_request` would send. Raises ApiError past `limit` of them."""
    # To count tokens, nobody has to be able to read the model's calls.
    automatic = conversation.tool_choice == validator.settings.tool_call_parser == "auto"
    rules = None if automatic else _call_rules(conversation, validator)
    return _prompt(conversation, rules, validator, limit)


def _call_rules(conversation: Conversation, validator: Validator) -> CallRules | None:
    tools = [Tool.of(tool) for tool in conversation.tools]
    return call_rules(tools, conversation.tool_choice, conversation.parallel_calls, validator)


def _prompt(
    conversation: Conversation, rules: CallRules | None, validator: Validator, limit: int
) -> list[int]:
    continues = conversation.continues_last_turn
    messages = [_for_template(turn) for turn in conversation.turns]
    if rules and messages and not validator.codec.shows_tools:
        messages = with_tools_described(messages, conversation.tools, rules.format.example)
    switch = validator.codec.thinking_switch
    variables = thinking_variables(switch, conversation.thinking, conversation.effort)
    with blaming(conversation.param):
        return validator.codec.encode_chat(
            messages,
            tools=conversation.tools,
            add_generation_prompt=or_default(conversation.add_generation_prompt, not continues),
            continue_final_message=continues,
            add_special_tokens=conversation.add_special_tokens,
            template_kwargs=variables | conversation.template_variables,
            limit=limit,
        )


def _thinking(conversation: Conversation, prompt: list[int], validator: Validator) -> ParseOptions:
    codec = validator.codec
    format = codec.formats.thoughts_for(validator.settings.reasoning_parser)
    start: Start = "turn"
    if conversation.continues_last_turn:
        start = _start_within(conversation.turns[-1].content or "", format)
    elif format and format != HARMONY:
        end = codec.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False).rstrip()
        if end.endswith(format.open):
            start = "thought"
        elif end.endswith(format.close):
            start = "after_thought"
    return ParseOptions(format, start=start, shows_reasoning=conversation.shows_reasoning)


def _start_within(content: str, format: ThoughtFormat | None) -> Start:
    """For a turn that the caller has begun, perhaps with the start of a thought."""
    if not format or format == HARMONY or format.close in content:
        return "answer"
    return "thought" if content.lstrip().startswith(format.open) else "answer"


def _for_template(turn: Turn) -> dict[str, Any]:
    return {
        "role": turn.role,
        "content": turn.content,
        "name": turn.name,
        "tool_call_id": turn.call_id,
        "reasoning_content": turn.reasoning,
        "tool_calls": [_call_for_template(call) for call in turn.calls],
    }


def _call_for_template(call: PastCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
