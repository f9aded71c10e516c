"""A conversation in no dialect, and the request that it makes: a prompt, and rules for the turn."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gateway.api.validation.bodies import bad
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.episode_prompt import EpisodePrompt
from gateway.api.validation.fields import V1Fields
from gateway.api.validation.validator import Validator, blaming, or_default
from gateway.text.arguments import argument_types, schema_for_doubts, strict_arguments
from gateway.text.fitting.tools import with_tools_described
from gateway.text.formats import (
    FORCED_CALLS,
    HERMES,
    CallFormat,
    TaggedCalls,
    ThoughtFormat,
)
from gateway.text.grammar import GrammarWriter, turn_grammar
from gateway.text.parsing.options import ParseOptions, Start, ToolOptions, Types
from gateway.text.tool_schema import Tool, required_schema
from gateway.valid_request import ThoughtLimit, TurnStart, ValidRequest
from tidegate.protocol.lark import json_grammar
from tidegate.protocol.sampling import Fallback, GrammarSource
from tidegate.runtime.errors import ApiError

# Enough to hold a thought's tag, even at a token for each byte.
_PROMPT_END_TOKENS = 48

# As templates expect it: "role" (system, developer, user, assistant or tool) and "content", which
# only the assistant may leave None. Then any of "name", "tool_call_id", "reasoning_content" and
# "tool_calls", whose arguments are JSON text.
Turn = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    turns: list[Turn]
    # As templates expect them: {"type": "function", "function": {"name", "description",
    # "parameters", "strict"}}. Only the name is required, and a template shows the keys in order.
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, str] = "auto"  # "none", "auto", "required" or {"name": ...}
    allowed_tools: frozenset[str] | None = None  # the names of the only ones that may be called
    parallel_calls: bool = True
    format: Constraint = field(default_factory=Constraint)  # see `constraints.of_schema`
    thinking: bool | None = None  # None leaves it to `effort`, and then to the template
    effort: str | None = None  # "none" turns thinking off, and any other turns it on
    thinking_budget: int | None = None  # in tokens
    shows_reasoning: bool = True  # if not, thoughts are counted but give no events
    continues_last_turn: bool = False
    add_generation_prompt: bool | None = None  # by default, unless it continues the last turn
    add_special_tokens: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    param: str = "messages"  # the caller's name for the turns, for errors


@dataclass(frozen=True, slots=True)
class _CallRules:
    """Which tools the model may call in this turn, and how."""

    tools: list[Tool]
    format: CallFormat
    parallel: bool
    restricted: bool = False  # the prompt shows other tools too

    @property
    def forced(self) -> bool:
        return self.format == FORCED_CALLS


def left_out_of_result(kind: str) -> str:
    """An agent sends a result again with every turn, so a refusal would end its conversation."""
    return f"[The {kind[:40]} was left out, since this model can't read it.]"


def conversation_request(
    conversation: Conversation,
    fields: V1Fields,
    validator: Validator,
    *,
    logprobs: int | None = None,
    logprob_token_ids: list[int] | None = None,
) -> ValidRequest:
    """Raises ApiError, and under an episode `EarlierWanted`."""
    episode = validator.episode
    if episode:
        fields = episode.overrule(fields)
    rules = _call_rules(conversation, validator)
    prompt, turn_start = _prompt(conversation, rules, validator, validator.card.max_model_len)
    thinking = _thinking(conversation, prompt, validator)
    if logprobs is not None and not fields.is_trainers:
        thinking = replace(thinking, scores_answer_alone=True)
    constraint = _turn_constraint(thinking, rules, conversation.format, validator)
    neutral = episode is not None and episode.fixes_distribution
    sampling = validator.sampling(fields, constraint, logprobs=logprobs, neutral=neutral)
    sampling = validator.with_named_tokens(sampling, logprob_token_ids)
    request = validator.request(
        fields,
        fields,
        prompts=[prompt],
        prompt_param=conversation.param,
        sampling=sampling,
        constraint=constraint,
        continues_prompt=conversation.continues_last_turn,
        images=[validator.images.placed_in(prompt)] if validator.images else (),
    )
    if turn_start:
        request = request._replace(turn_start=turn_start)
    if conversation.thinking_budget is None or not thinking.thoughts:
        return request
    ending = validator.encode("thinking", thinking.thoughts.ending, add_special_tokens=False)
    return request._replace(thought_limit=ThoughtLimit(conversation.thinking_budget, ending))


def conversation_prompt(conversation: Conversation, validator: Validator, limit: int) -> list[int]:
    """The tokens that `conversation_request` would send. Raises ApiError past `limit` of them."""
    # To count tokens, nobody has to be able to read the model's calls.
    automatic = conversation.tool_choice == validator.settings.tool_call_parser == "auto"
    needs_no_format = automatic and validator.codec.shows_tools
    rules = None if needs_no_format else _call_rules(conversation, validator)
    prompt, _ = _prompt(conversation, rules, validator, limit)
    return prompt


def _prompt(
    conversation: Conversation, rules: _CallRules | None, validator: Validator, limit: int
) -> tuple[list[int], TurnStart | None]:
    continues = conversation.continues_last_turn
    messages = conversation.turns
    call_format = rules.format if rules else _format_under_auto(validator) or HERMES
    teaches_format = bool(rules and messages and not validator.codec.shows_tools)
    if teaches_format:
        messages = with_tools_described(messages, conversation.tools, call_format.example)
    variables = validator.codec.thinking.variables(conversation.thinking, conversation.effort)
    variables = variables | conversation.template_variables
    encode_chat = partial(
        validator.codec.encode_chat,
        tools=conversation.tools,
        add_generation_prompt=or_default(conversation.add_generation_prompt, not continues),
        continue_final_message=continues,
        add_special_tokens=conversation.add_special_tokens,
        template_kwargs=variables,
        limit=limit,
        images=validator.images,
        call_format=call_format,
        teaches_format=teaches_format,
    )
    with blaming(conversation.param):
        if validator.images:
            messages = validator.images.settled(messages, limit)
        if not validator.episode:
            return encode_chat(messages), None
        options = [variables, conversation.add_special_tokens]
        in_episode = EpisodePrompt(
            validator.episode, validator, encode_chat, conversation.tools, options, continues
        )
        return in_episode.of(messages)


def _thinking(conversation: Conversation, prompt: list[int], validator: Validator) -> ParseOptions:
    codec = validator.codec
    format = codec.formats.thoughts_for(validator.settings.reasoning_parser)
    start: Start = "turn"
    if conversation.continues_last_turn:
        start = _start_within(conversation.turns[-1]["content"] or "", format)
    elif format and not format.framing:
        end = codec.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False).rstrip()
        if end.endswith(format.open):
            start = "thought"
        elif end.endswith(format.close):
            start = "after_thought"
    return ParseOptions(format, start=start, shows_reasoning=conversation.shows_reasoning)


def _start_within(content: str, format: ThoughtFormat | None) -> Start:
    """For a turn that the caller has begun, perhaps with the start of a thought."""
    if not format or format.framing or format.close in content:
        return "answer"
    return "thought" if content.lstrip().startswith(format.open) else "answer"


def _call_rules(conversation: Conversation, validator: Validator) -> _CallRules | None:
    tools = [Tool.of(tool) for tool in conversation.tools]
    choice = conversation.tool_choice
    allowed = conversation.allowed_tools
    restricted = False
    if allowed is not None:
        if unknown := allowed - {tool.name for tool in tools}:
            raise _not_among_tools(min(unknown))
        restricted = any(tool.name not in allowed for tool in tools)
        tools = [tool for tool in tools if tool.name in allowed]
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto":
        return _CallRules(tools, _own_format(validator), conversation.parallel_calls, restricted)
    if isinstance(choice, dict):
        named = [tool for tool in tools if tool.name == choice["name"]]
        if not named:
            raise _not_among_tools(choice["name"])
        return _CallRules(named[:1], FORCED_CALLS, parallel=False)
    if not tools:
        raise bad("tool_choice", '"required" needs tools')
    return _CallRules(tools, FORCED_CALLS, conversation.parallel_calls)


def _not_among_tools(name: str) -> ApiError:
    return bad("tool_choice", f"the function {name[:80]!r} is not among the tools")


def _format_under_auto(validator: Validator) -> CallFormat | None:
    codec = validator.codec
    parser = validator.settings.tool_call_parser
    if parser == "auto" and not codec.shows_tools:
        return HERMES
    return codec.formats.calls_for(parser)


def _own_format(validator: Validator) -> CallFormat:
    if format := _format_under_auto(validator):
        return format
    raise bad(
        "tool_choice",
        "this model's chat template teaches a call format that this server can't parse, so "
        '"auto" can\'t work without --tool-call-parser; use "required" or name a function',
    )


def _turn_constraint(
    thinking: ParseOptions, rules: _CallRules | None, answer: Constraint, validator: Validator
) -> Constraint:
    """`thinking` says what is to be done about thoughts, and `answer` is the caller's format."""
    if rules and rules.forced:
        # There is no answer then, and so nothing for a format to apply to.
        strict = any(tool.strict for tool in rules.tools)
        schema = required_schema(rules.tools, parallel=rules.parallel)
        answer = Constraint(json_grammar(schema, strict=strict), "tools", exact=True)
    parsing = thinking
    if answer.grammar:
        parsing = replace(parsing, answer_grammar="json" if answer.grammar[0] == "json" else "text")
    tools = _tools_in_grammar(rules, answer)
    if rules:
        with blaming("tools"):
            parsing = replace(parsing, tools=_tool_options(rules, in_grammar=bool(tools)))
    constraint = replace(answer, parsing=parsing if parsing.thoughts or rules else None)

    has_frame = parsing.thoughts or parsing.framing
    needs_frame = answer.grammar and has_frame and parsing.start in ("turn", "thought")
    if not tools and not needs_frame:
        return constraint
    param = "tools" if any(tool.strict for tool in tools) else answer.param or "tools"
    writer = GrammarWriter(validator.codec.control_tokens, validator.settings.max_grammar_size)
    with blaming(param):
        only_calls = rules and rules.forced and tools
        grammar = turn_grammar(writer, parsing, None if only_calls else answer.grammar, tools)
    fallback = _fallback(parsing, rules, answer.grammar)
    return replace(constraint, grammar=grammar, param=param, fallback=fallback)


def _tool_options(rules: _CallRules, *, in_grammar: bool) -> ToolOptions:
    types: dict[str, dict[str, Types]] = {tool.name: {} for tool in rules.tools}
    schemas = {}
    if isinstance(rules.format, TaggedCalls):
        for tool in rules.tools:
            types[tool.name] = _types(tool, rules.format)
            if schema := schema_for_doubts(tool, types[tool.name]):
                schemas[tool.name] = schema
    return ToolOptions(rules.format, types, rules.parallel, schemas, in_grammar)


def _types(tool: Tool, format: TaggedCalls) -> dict[str, Types]:
    if not tool.strict:
        return argument_types(tool)
    return {each.key: each.types for each in strict_arguments(tool, format.after_value)}


def _tools_in_grammar(rules: _CallRules | None, answer: Constraint) -> list[Tool]:
    """The tools whose calls need rules of their own."""
    if not rules:
        return []
    strictness = {tool.strict for tool in rules.tools}
    if rules.forced:
        # One schema holds them all, but it is either strict or lenient as a whole.
        return rules.tools if len(strictness) > 1 else []
    return rules.tools if answer.grammar or rules.restricted or True in strictness else []


def _fallback(
    parsing: ParseOptions, rules: _CallRules | None, answer: GrammarSource | None
) -> Fallback | None:
    """For a backend with no Lark: the answer's grammar alone, unless that would be misread."""
    if answer and (parsing.start == "thought" or (rules and not rules.forced)):
        return None
    return Fallback(answer)
