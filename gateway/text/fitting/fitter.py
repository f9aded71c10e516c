"""From a conversation to its prompt's text, with the fewest rewrites that lose nothing.

1. Results are put behind their calls (pairing.py).
2. The template renders a stand-in for the conversation (outline.py). If all of that is in the
   prompt, the conversation is rendered as it is.
3. Otherwise every rewrite is applied to the stand-in (rewrites.py), and each is taken back that it
   can do without. Those that are left are applied to the conversation.

The outcome is remembered by the outline, so a request usually runs the template only once.
"""

import functools
import json
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.text.chat_template import CONTINUES_HERE, ChatTemplate, cannot_continue
from gateway.text.errors import TextError
from gateway.text.fitting.outline import Marks, Outline, outline_of, stand_in
from gateway.text.fitting.pairing import paired
from gateway.text.fitting.rewrites import (
    Rewrite,
    all_rewrites,
    rewritten,
    tags_hidden,
    thought_fields,
)
from gateway.text.fitting.tools import ToolFitter, Tools
from gateway.text.formats import ThoughtFormat
from gateway.text.json_size import excess_of
from gateway.text.template_samples import TOOL, Message, Variables

# These two bound the memory of what is remembered. Only a contrived outline is longer.
_MOST_REMEMBERED = 512
_LONGEST_REMEMBERED = 256


class _Setting(NamedTuple):
    """What a template is told beside the turns, as far as that decides which texts it shows."""

    has_tools: bool
    add_generation_prompt: bool
    continues: bool
    switches: tuple[tuple[str, bool], ...]


class Fitter:
    def __init__(self, template: ChatTemplate, thoughts: ThoughtFormat | None) -> None:
        self._template = template
        self._thoughts = thoughts
        self._tools = ToolFitter(template)
        self._rewrites = all_rewrites(self._around_thoughts())
        self._remembered = functools.lru_cache(_MOST_REMEMBERED)(self._find_rewrites)

    def render(
        self,
        messages: list[Message],
        *,
        tools: Tools | None,
        add_generation_prompt: bool,
        continues: bool,
        template_kwargs: Variables,
        max_chars: int | None,
    ) -> str:
        """Raises TextError, or Overflow past `max_chars`."""
        template = self._template
        tools = tools and self._tools.fitted(tools)
        variables = template.variables(tools, add_generation_prompt, template_kwargs)
        turns = self._turns(messages)
        if continues:
            _check_continuation(messages[-1], turns[-1], add_generation_prompt)
            turns[-1]["content"] += CONTINUES_HERE
        switches = tuple(
            (name, value)
            for name, value in template_kwargs.items()
            if isinstance(value, bool) and name in template.words
        )
        setting = _Setting(bool(tools), add_generation_prompt, continues, switches)
        outline = outline_of(turns, self._thoughts)
        find = self._remembered if len(outline) <= _LONGEST_REMEMBERED else self._find_rewrites
        turns = rewritten(turns, find(outline, setting))
        try:
            return template.render(turns, variables, continues=continues, max_chars=max_chars)
        except TextError:
            # No outline tells of a template that refuses a text for a tag in it.
            hidden = [tags_hidden(turn) for turn in turns]
            if hidden == turns:
                raise
        return template.render(hidden, variables, continues=continues, max_chars=max_chars)

    def _turns(self, messages: list[Message]) -> list[Message]:
        """Copies of the messages, paired, in the one form that all dialects come to."""
        if not messages:
            raise TextError("A conversation needs at least one message.")
        if not any(message.get("tool_calls") for message in messages):
            return [self._turn(message) for message in messages]
        _check_size_of_arguments(messages)
        return paired([self._turn(message) for message in messages])

    def _turn(self, message: Message) -> Message:
        # Templates test whether a key is present, and would take a null for a value.
        turn = {key: value for key, value in message.items() if value}
        if turn["role"] == "developer" and not self._template.knows_developer:
            turn["role"] = "system"
        if "reasoning_content" in turn:
            turn |= thought_fields(turn["reasoning_content"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [_with_parsed_arguments(call) for call in turn["tool_calls"]]
        elif "content" not in turn:
            turn["content"] = ""
        return turn

    def _find_rewrites(self, outline: Outline, setting: _Setting) -> tuple[Rewrite, ...]:
        marks = Marks()
        turns = stand_in(outline, marks, continues=setting.continues)
        tools = None
        if setting.has_tools:
            shown = marks.new() if self._template.samples.shows_tools else ""
            tools = [TOOL | {"function": TOOL["function"] | {"description": shown}}]

        def is_whole(turns: list[Message]) -> bool:
            opens = setting.add_generation_prompt
            given = dict(setting.switches)
            prompt = self._template.sample(turns, tools, opens, given, continues=setting.continues)
            return marks.are_in(prompt)

        if is_whole(turns):
            return ()
        needed = self._rewrites
        fitted = rewritten(turns, needed)
        if not is_whole(fitted):
            return ()  # it is made to leave texts out, or refuses everything
        before = None
        while needed != before:  # taking one back can make another needless
            before = needed
            for rewrite in before:
                others = tuple(each for each in needed if each is not rewrite)
                candidate = rewritten(turns, others)
                if candidate == fitted or is_whole(candidate):
                    needed = others
                    fitted = candidate
        return needed

    def _around_thoughts(self) -> tuple[str, str]:
        """What goes before and after a thought that is written into a turn's text."""
        if not self._thoughts:
            return "", "\n\n"
        mark = self._template.token_guard.add_marks
        return f"{mark(self._thoughts.open)}\n", f"\n{mark(self._thoughts.close)}\n\n"


def _check_continuation(message: Message, turn: Message, add_generation_prompt: bool) -> None:
    if add_generation_prompt:
        raise cannot_continue("add_generation_prompt must be false")
    if message.get("content") is None:
        raise cannot_continue("it has no content")
    if "tool_calls" in turn:
        raise cannot_continue("its tool calls would be cut off")


def _check_size_of_arguments(messages: list[Message]) -> None:
    """They come as strings, so the body's own limits have not counted what is in them."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    texts = [call["function"]["arguments"].encode(errors="replace") for call in calls]
    if excess := excess_of(*texts):
        raise TextError(f"The arguments of its tool calls have {excess}.")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    # A model can write arguments that are no JSON object, and clients send its calls back as they
    # came. Refusing those would end the conversation, so they stay a string.
    with suppress(ValueError, RecursionError):
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # no prompt could hold half of an emoji
        if isinstance(value, dict):
            arguments = value
    return {**call, "function": {**call["function"], "arguments": arguments}}
