"""From a conversation to its prompt's text, with the fewest rewrites that lose nothing.

1. Results are put behind their calls (pairing.py).
2. The template renders a stand-in for the conversation (outline.py). If all of that is in the
   prompt, the conversation is rendered as it is.
3. Otherwise every rewrite is applied to the stand-in (rewrites.py), and each is taken back that it
   can do without. Those that are left are applied to the conversation.
4. If that is not enough, the speakers' names are written into the texts (names.py), and it starts
   again.

The outcome is remembered by the outline, so a request usually runs the template only once.
"""

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.text.chat_template import CONTINUES_HERE, ChatTemplate, cannot_continue
from gateway.text.errors import TextError
from gateway.text.fitting.call_text import CallWriter
from gateway.text.fitting.names import names_as_text
from gateway.text.fitting.outline import (
    AGENTS_OUTLINE,
    Marks,
    Outline,
    outline_of,
    shortened,
    stand_in,
)
from gateway.text.fitting.pairing import paired
from gateway.text.fitting.past_thoughts import PastThoughts
from gateway.text.fitting.rewrites import (
    Rewrite,
    all_rewrites,
    calls_as_text,
    rewritten,
    tags_hidden,
    thought_fields,
)
from gateway.text.fitting.tools import ToolFitter, Tools
from gateway.text.formats import CallFormat, ThoughtFormat
from gateway.text.json_size import excess_of
from gateway.text.template_samples import QUESTION, TOOL, Message, Variables

# These two bound the memory of what is remembered.
_MOST_REMEMBERED = 512
_LONGEST_REMEMBERED = 256


_Switches = tuple[tuple[str, bool], ...]


class _Setting(NamedTuple):
    """All but the outline that decides which rewrites a request needs."""

    has_tools: bool
    add_generation_prompt: bool
    continues: bool
    switches: _Switches
    call_format: CallFormat


class Fitter:
    def __init__(self, template: ChatTemplate, thoughts: ThoughtFormat | None) -> None:
        self._template = template
        self._thoughts = thoughts
        self._tools = ToolFitter(template)
        self._past_thoughts = PastThoughts(thoughts, opened_by_prompt=self._opens_thoughts())
        self._all_rewrites = functools.cache(self._make_rewrites)
        self._shortened = functools.lru_cache(_MOST_REMEMBERED)(shortened)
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
        call_format: CallFormat,
        always_writes_calls: bool,
    ) -> str:
        """Raises TextError, or Overflow past `max_chars`.

        Past calls are written in `call_format` if the template loses them, or else always.
        """
        template = self._template
        tools = tools and self._tools.fitted(tools)
        variables = template.variables(tools, add_generation_prompt, template_kwargs)
        turns = self._turns(messages)
        if continues:
            _check_continuation(messages[-1], turns[-1], add_generation_prompt)
            turns[-1]["content"] += CONTINUES_HERE
        if always_writes_calls:
            writer = self._writer(call_format)
            turns = [calls_as_text(writer, turn) for turn in turns]
        switches = self._switches(template_kwargs) if template_kwargs else ()
        setting = _Setting(bool(tools), add_generation_prompt, continues, switches, call_format)
        rewrites = self._rewrites_for(turns, setting)
        if rewrites is None:
            turns = names_as_text(turns)
            rewrites = self._rewrites_for(turns, setting)
        # If there are still none, the template is made to leave texts out, or refuses everything.
        turns = rewritten(turns, rewrites or ())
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
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        if not calls:
            return list(map(self._turn, messages))
        _check_size_of_arguments(calls)
        return paired(list(map(self._turn, messages)))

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

    def _switches(self, given: Variables) -> _Switches:
        """The variables that may decide which texts the template shows."""
        flags = [(name, value) for name, value in given.items() if isinstance(value, bool)]
        return tuple(flag for flag in flags if flag[0] in self._template.words)

    def _rewrites_for(self, turns: list[Message], setting: _Setting) -> tuple[Rewrite, ...] | None:
        outline = outline_of(turns, self._past_thoughts)
        outline = (self._shortened if len(outline) <= _LONGEST_REMEMBERED else shortened)(outline)
        find = self._remembered if len(outline) <= _LONGEST_REMEMBERED else self._find_rewrites
        return find(outline, setting)

    def _find_rewrites(self, outline: Outline, setting: _Setting) -> tuple[Rewrite, ...] | None:
        """None if no rewrites make it whole."""
        has_tools, add_generation_prompt, continues, switches, call_format = setting
        marks = Marks()
        turns = stand_in(outline, marks, continues=continues)
        tools = None
        if has_tools:
            shown = marks.new() if self._template.samples.shows_tools else ""
            tools = [TOOL | {"function": TOOL["function"] | {"description": shown}}]

        def is_whole(turns: list[Message]) -> bool:
            prompt = self._template.sample(
                turns, tools, add_generation_prompt, dict(switches), continues=continues
            )
            return marks.are_in(prompt)

        if is_whole(turns):
            return ()
        starts = [self._all_rewrites(call_format)]
        if outline != AGENTS_OUTLINE:  # the few that it needs are mostly enough, and quicker to try
            starts.insert(0, self._remembered(AGENTS_OUTLINE, setting) or ())
        for rewrites in starts:
            if rewrites and is_whole(rewritten(turns, rewrites)):
                return _fewest(rewrites, turns, is_whole)
        return None

    def _make_rewrites(self, call_format: CallFormat) -> tuple[Rewrite, ...]:
        return all_rewrites(self._writer(call_format), self._around_thoughts(), self._past_thoughts)

    def _writer(self, format: CallFormat) -> CallWriter:
        # Marking looks for each of the model's special tokens, and a format has only a few tags.
        return CallWriter(format, functools.cache(self._template.token_guard.add_marks))

    def _opens_thoughts(self) -> bool:
        """Whether the prompt ends with a thought's opening tag, when thinking is on."""
        variables = self._template.thinking.variables(True, None)
        prompt = self._template.sample([QUESTION], None, True, variables)
        return bool(self._thoughts and prompt.rstrip().endswith(self._thoughts.open))

    def _around_thoughts(self) -> tuple[str, str]:
        """What goes before and after a thought that is written into a turn's text."""
        if not self._thoughts:
            return "", "\n\n"
        mark = self._template.token_guard.add_marks
        return f"{mark(self._thoughts.open)}\n", f"\n{mark(self._thoughts.close)}\n\n"


def _fewest(
    rewrites: tuple[Rewrite, ...], turns: list[Message], is_whole: Callable[[list[Message]], bool]
) -> tuple[Rewrite, ...]:
    """The turns are not whole as they are, and are whole after all of `rewrites`."""
    verdicts = [(turns, False), (rewritten(turns, rewrites), True)]

    def is_whole_once(candidate: list[Message]) -> bool:
        """Different rewrites often come to the same turns, and rendering those is slow."""
        for known, verdict in verdicts:
            if known == candidate:
                return verdict
        verdict = is_whole(candidate)
        verdicts.append((candidate, verdict))
        return verdict

    while True:
        needed, needless = _sort_out(rewrites, turns, is_whole_once)
        if len(needed) == len(rewrites):
            return rewrites
        # One that changed nothing comes into play when another is taken back, for better or worse.
        # So those stay for as long as any other is taken back.
        if needless:
            rewrites = tuple(rewrite for rewrite in rewrites if rewrite not in needless)
        else:
            rewrites = tuple(needed)


def _sort_out(
    rewrites: tuple[Rewrite, ...], turns: list[Message], is_whole: Callable[[list[Message]], bool]
) -> tuple[list[Rewrite], list[Rewrite]]:
    """The needed ones, and those that the later ones make needless. The rest change nothing."""
    needed = []
    needless = []
    for place, rewrite in enumerate(rewrites):
        changed = rewritten(turns, [rewrite])
        if changed == turns:
            continue
        if is_whole(rewritten(turns, rewrites[place + 1 :])):
            needless.append(rewrite)
        else:
            needed.append(rewrite)
            turns = changed
    return needed, needless


def _check_continuation(message: Message, turn: Message, add_generation_prompt: bool) -> None:
    if add_generation_prompt:
        raise cannot_continue("add_generation_prompt must be false")
    if message.get("content") is None:
        raise cannot_continue("it has no content")
    if "tool_calls" in turn:
        raise cannot_continue("its tool calls would be cut off")


def _check_size_of_arguments(calls: list[dict[str, Any]]) -> None:
    """They come as strings, so the body's own limits have not counted what is in them."""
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
