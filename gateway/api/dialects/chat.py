"""OpenAI's /v1/chat/completions."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import PlainValidator

from gateway.api.dialect import Dialect, Json, ParsedBody, ReplyOptions
from gateway.api.dialects.choices_reply import ChoicesReply, finish_reason
from gateway.api.validation import constraints
from gateway.api.validation.bodies import Count, Positive, bad, validate
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.chat_messages import ConversationFields, Messages, as_conversation
from gateway.api.validation.conversation import conversation_request
from gateway.api.validation.experts import ExpertFields, as_either_asks
from gateway.api.validation.fields import OpenAIFields
from gateway.api.validation.unknown_fields import (
    ANYWHERE,
    IN_CONVERSATIONS,
    Unsupported,
    UnsupportedFields,
    all_of,
    check_unknown_fields,
)
from gateway.api.validation.validator import check_at_most, or_default
from gateway.text.event_buffer import ANSWER, THOUGHT
from gateway.text.events import CallDelta, Delta
from gateway.text.lazy_json import lazy_if_long
from tidegate.protocol.sampling import Score

_UNSUPPORTED: UnsupportedFields = {
    **ANYWHERE,
    **IN_CONVERSATIONS,
    **all_of("reasoning thinking", "use reasoning_effort"),
    **all_of("instructions system", "send a system message"),
    "output_config": Unsupported("use response_format and reasoning_effort"),
    "messages[].prefix": Unsupported("use continue_final_message"),
    "messages[].tools": Unsupported("put them in the request's tools"),
}
_NAMED_FUNCTION = '{"type": "function", "function": {"name": ...}}'


class ChosenTools(NamedTuple):
    choice: str | dict[str, str] = "auto"
    allowed: frozenset[str] | None = None


def _as_tool_choice(value: Any) -> ChosenTools:
    match value:
        case "none" | "auto" | "required":
            return ChosenTools(value)
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
            if mode in ("auto", "required"):
                return ChosenTools(mode, frozenset(map(_function_name, tools)))
        case {"function": _}:
            return ChosenTools({"name": _function_name(value)})
    raise ValueError(
        f'expected "none", "auto", "required", {_NAMED_FUNCTION} or {{"type": "allowed_tools", '
        '"allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
    )


def _function_name(value: Any) -> str:
    match value:
        case {"function": {"name": str(name)}} if value.get("type") in ("function", None):
            return name
    raise ValueError(f"expected {_NAMED_FUNCTION}")


ToolChoice = Annotated[
    ChosenTools,
    PlainValidator(
        _as_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | dict[str, Any]
    ),
]


class ChatRequest(OpenAIFields, ConversationFields, ExpertFields):
    messages: Messages
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


def parse(body: bytes, catalog: Catalog) -> ParsedBody:
    as_sent = catalog.load(body)
    fields = validate(ChatRequest, as_sent)
    validator = catalog.validator_for(fields.model, body=fields)
    ignored = check_unknown_fields(fields, _UNSUPPORTED)
    if fields.top_logprobs and not fields.logprobs:
        raise bad("top_logprobs", "needs logprobs to be true")
    check_at_most("top_logprobs", fields.top_logprobs, validator.settings.max_top_logprobs)
    chosen = fields.tool_choice or ChosenTools()
    conversation = replace(
        as_conversation(fields.messages, fields, as_sent.get("tools"), validator),
        tool_choice=chosen.choice,
        allowed_tools=chosen.allowed,
        parallel_calls=or_default(fields.parallel_tool_calls, True),
        format=constraints.of_format(fields.response_format, fields.structured_outputs),
        shows_reasoning=or_default(fields.include_reasoning, True),
    )
    request = conversation_request(
        conversation,
        fields,
        validator,
        logprobs=(fields.top_logprobs or 0) if fields.logprobs else None,
        logprob_token_ids=fields.logprob_token_ids,
    )
    request = as_either_asks(request, fields, validator, stream=fields.stream)
    options = ReplyOptions.of(fields, tokens_as_ids=fields.return_tokens_as_token_ids)
    parsing = request.text.parsing if request.text else None
    if parsing and parsing.thoughts and not parsing.shows_reasoning and fields.is_trainers:
        # The tokens would give the thought away, so vLLM leaves them out too.
        options = replace(options, token_ids=False)
        unscored = replace(request.sampling, logprobs=None, logprob_token_ids=[])
        request = request._replace(sampling=unscored)
    make_reply = partial(ChatReply, options)
    return ParsedBody(request, bool(fields.stream), make_reply, fields.request_id, ignored)


class ChatReply(ChoicesReply):
    counts_reasoning = True

    def envelope(self, version: str) -> Json:
        kind = "chat.completion.chunk" if self.options.stream else "chat.completion"
        return self.openai_envelope(kind, version)

    def opening_entry(self, index: int) -> Json:
        # The SDK's stream helper counts a choice's first chunk's logprobs twice, so this has none.
        entry = _bare_entry(index, {"role": "assistant", "content": ""})
        if self.options.token_ids:
            entry["token_ids"] = []
        return entry

    def text_entry(self, index: int, text: object, section: int = ANSWER) -> Json:
        if section == ANSWER:
            return _bare_entry(index, {"content": text})
        if section == THOUGHT:
            return _bare_entry(index, _reasoning(text))
        return _bare_entry(
            index, {"tool_calls": [{"index": section, "function": {"arguments": text}}]}
        )

    def entry(self, delta: Delta) -> Json | None:
        entry: Json = {"index": delta.index}
        if self.options.stream:
            entry["delta"] = _as_delta(delta)
        else:
            entry["message"] = _as_message(delta)
        entry["logprobs"] = self._logprobs(delta) if self.has_logprobs else None
        entry["finish_reason"] = finish_reason(delta)
        if self.options.token_ids:
            entry["token_ids"] = delta.tokens
        says_something = (
            delta.finish or entry["delta"] or delta.packed_scores or self.options.token_ids
        )
        return entry if says_something else None

    def _logprobs(self, delta: Delta) -> Json:
        tokens = or_default(delta.scored_tokens, delta.tokens)
        content = map(self._scored_token, tokens, delta.scores())
        return {"content": lazy_if_long(content, len(tokens)), "refusal": None}

    def _scored_token(self, token: int, score: Score) -> Json:
        logprob, _, alternatives = score
        if self.request.sampling.logprob_token_ids:
            alternatives = [(token, logprob), *(each for each in alternatives if each[0] != token)]
        top = [self._token(id, value) for id, value in alternatives]
        return self._token(token, logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self.token_name(token),
            "logprob": logprob,
            "bytes": list(self.codec.token_bytes(token)),
        }


def _bare_entry(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _reasoning(text: object) -> Json:
    """Clients read one name or the other."""
    return {"reasoning": text, "reasoning_content": text}


def _as_delta(delta: Delta) -> Json:
    fields = _reasoning(delta.reasoning) | {"content": delta.text, "tool_calls": _tool_calls(delta)}
    return {name: value for name, value in fields.items() if value}


def _as_message(delta: Delta) -> Json:
    message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
    reasoning = delta.reasoning
    if reasoning:
        message |= _reasoning(reasoning)
    calls = _tool_calls(delta)
    if calls:
        for call in calls:
            del call["index"]  # only the pieces in a stream need it
        message["content"] = message["content"] or None
        message["tool_calls"] = calls
    return message


def _tool_calls(delta: Delta) -> list[Json]:
    """One item for each call that the delta has a piece of."""
    calls: dict[int, Json] = {}
    for piece in delta.events:
        if not isinstance(piece, CallDelta):
            continue
        call = calls.setdefault(piece.index, {"index": piece.index, "function": {"arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.name is not None:
            call["id"] = f"call_{secrets.token_hex(12)}"
            call["type"] = "function"
            call["function"]["name"] = piece.name
    return list(calls.values())


DIALECT = Dialect("/v1/chat/completions", id_prefix="chatcmpl-", body=ChatRequest, parse=parse)
