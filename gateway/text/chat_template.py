"""From a conversation to its prompt's text, with the template's own special tokens marked."""

import json
import re
from contextlib import suppress
from typing import Any

from jinja2 import Template, TemplateError

from gateway.text import past_turns
from gateway.text.errors import TextError
from gateway.text.json_size import excess_of
from gateway.text.sandbox import compile_template
from gateway.text.special_tokens import SpecialTokenGuard
from gateway.text.template_samples import Message, take_samples

_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)
# Appended to a message that is to be continued, to find where it ends in the rendered text.
_END_OF_MESSAGE = "TIDEGATE_CONTINUES_HERE"
# A template's error may quote a whole message, so it is cut to this length.
_LONGEST_CAUSE = 500
# A caller may leave these out of a tool, but some templates fail without them.
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE: Message = {"role": "user", "content": "sample_question"}


class Overflow(Exception):
    """The rendered text passed the length that the caller allowed."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], token_guard: SpecialTokenGuard
    ) -> None:
        self._token_guard = token_guard
        self._special_tokens = {
            name: token_guard.add_marks(token) for name, token in special_tokens.items()
        }
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        self._template: Template | TemplateError
        try:
            self._template = compile_template(source, token_guard.add_marks)
        except TemplateError as error:
            # A model with a broken template can still serve completions. So the error is kept,
            # and only chat requests report it.
            self._template = error
        # Some multimodal models' templates read only lists of parts, and show nothing of a string.
        self._needs_parts = not self._shows(_PROBE) and self._shows(_in_parts(_PROBE))
        self.samples = take_samples(self._render_sample)

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        template_kwargs: dict[str, Any],
        max_chars: int | None,
    ) -> str:
        for name in template_kwargs:
            if name in _RESERVED_VARIABLES or name in self._special_tokens:
                raise TextError(f"chat_template_kwargs can't set '{name}'.", "chat_template_kwargs")
        if not messages:
            raise TextError("A conversation needs at least one message.")
        _check_size_of_arguments(messages)
        variables = self._variables(tools, add_generation_prompt, template_kwargs)
        turns = past_turns.fitted([self._turn(message) for message in messages], self.samples)
        if not continue_final_message:
            return self._render_turns(turns, variables, max_chars)
        if add_generation_prompt:
            raise _cannot_continue("add_generation_prompt must be false")
        return self._render_unfinished(turns, variables, max_chars)

    def _variables(
        self, tools: list[dict[str, Any]] | None, add_generation_prompt: bool, given: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            "documents": None,
            **given,
            **self._special_tokens,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }

    def _shows(self, turn: Message) -> bool:
        variables = self._variables(None, True, {}) | {"messages": [turn]}
        with suppress(TextError):
            return _PROBE["content"] in self._run(variables, None)
        return False

    def _render_sample(
        self,
        turns: list[Message],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        given: dict[str, Any],
    ) -> str:
        variables = self._variables(tools, add_generation_prompt, given)
        try:
            text = self._render_turns(turns, variables, None)
        except TextError:
            return ""
        return self._token_guard.remove_marks(text)

    def _turn(self, message: Message) -> Message:
        """A copy of the message, in the form that templates expect."""
        # Templates test whether a key is present, and would take a null for a value.
        turn = {key: value for key, value in message.items() if value is not None}
        if turn["role"] == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if "reasoning_content" in turn:
            turn |= dict.fromkeys(past_turns.REASONING_KEYS, turn["reasoning_content"])
        if turn.get("tool_calls"):
            turn["tool_calls"] = [_with_parsed_arguments(call) for call in turn["tool_calls"]]
        else:
            turn.pop("tool_calls", None)
        return turn

    def _render_unfinished(
        self, turns: list[Message], variables: dict[str, Any], max_chars: int | None
    ) -> str:
        """The text up to the end of the last turn's content, for the model to continue."""
        if "content" not in turns[-1]:
            raise _cannot_continue("it has no content")
        # A template that trims content would have trimmed the message's real end, which the marker
        # now shields. The space after the marker shows whether this template is one of those.
        turns[-1]["content"] += _END_OF_MESSAGE + " "
        rendered = self._render_turns(turns, variables, max_chars)
        text, found, rest = rendered.rpartition(_END_OF_MESSAGE)
        if not found:
            raise _cannot_continue("the model's chat template leaves it out")
        trims_content = not rest.startswith(" ")
        return text.rstrip() if trims_content else text

    def _render_turns(
        self, turns: list[Message], variables: dict[str, Any], max_chars: int | None
    ) -> str:
        refusals = []
        for variant in past_turns.variants(turns):
            messages = list(map(_in_parts, variant)) if self._needs_parts else variant
            try:
                return self._run({**variables, "messages": messages}, max_chars)
            except TextError as refusal:
                refusals.append(refusal)
        tools = variables["tools"] or ()
        if any(None in map(tool["function"].get, _TOOL_DEFAULTS) for tool in tools):
            filled = [_with_defaults(tool) for tool in tools]
            return self._render_turns(turns, variables | {"tools": filled}, max_chars)
        # The first may only be about a turn without content, which the caller can't help.
        raise refusals[:2][-1] if any("content" not in turn for turn in turns) else refusals[0]

    def _run(self, variables: dict[str, Any], max_chars: int | None) -> str:
        if isinstance(self._template, TemplateError):
            raise TextError(f"The model's chat template is not valid Jinja: {self._template}")
        pieces = []
        length = 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                length += len(piece)
                if max_chars is not None and length > max_chars:
                    raise Overflow
        except Overflow:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = self._token_guard.remove_marks(str(error))[:_LONGEST_CAUSE]
            # The cause may quote half of a surrogate pair, which no reply could carry.
            cause = cause.encode(errors="replace").decode()
            message = f"The model's chat template refused the conversation: {cause}"
            raise TextError(message) from error
        return "".join(pieces)


def _in_parts(turn: Message) -> Message:
    if not isinstance(turn.get("content"), str):
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _cannot_continue(reason: str) -> TextError:
    return TextError(f"The final message can't be continued: {reason}.", "continue_final_message")


def _with_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    missing = {name: value for name, value in _TOOL_DEFAULTS.items() if function.get(name) is None}
    return tool | {"function": function | missing}


def _check_size_of_arguments(messages: list[Message]) -> None:
    """They come as strings, so the body's own limits have not counted what is in them."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    texts = [call["function"]["arguments"].encode(errors="replace") for call in calls]
    if excess := excess_of(*texts):
        raise TextError(f"The arguments of its tool calls have {excess}.")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    # A model can write arguments that are not JSON, and clients send its calls back as they came.
    # Refusing those would end the conversation, so they stay a string.
    with suppress(ValueError, RecursionError):
        arguments = _parsed(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _parsed(arguments: str) -> object:
    """Raises ValueError for what no prompt could hold, such as an escaped half of an emoji."""
    value = json.loads(arguments)
    json.dumps(value, ensure_ascii=False).encode()
    return value
