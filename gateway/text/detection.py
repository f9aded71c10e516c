"""Which formats a model writes in, from its `response_template` or else its chat template."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.text.event_buffer import EventBuffer
from gateway.text.events import CallDelta
from gateway.text.formats import (
    CALL_FORMATS,
    THOUGHT_FORMATS,
    CallFormat,
    NamedCalls,
    TaggedCalls,
    ThoughtFormat,
)
from gateway.text.parsing.options import ParseOptions, ToolOptions
from gateway.text.parsing.parser import OutputParser
from gateway.text.template_samples import ANSWER, ARGUMENTS, TOOL_NAME, TemplateSamples

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SAMPLE_TYPES = {TOOL_NAME: {"text": frozenset({"string"})}}

# Removes the special tokens that a parser of this format would never see.
Hide = Callable[[str, CallFormat], str]


@dataclass(frozen=True, slots=True)
class ModelFormats:
    thoughts: ThoughtFormat | None
    calls: tuple[CallFormat, ...]  # those that fit the model's files, the best first

    def thoughts_for(self, parser: str) -> ThoughtFormat | None:
        """`parser` is the value of --reasoning-parser."""
        if parser == "auto":
            return self.thoughts
        return next((format for format in THOUGHT_FORMATS if parser in format.names), None)

    def calls_for(self, parser: str) -> CallFormat | None:
        """`parser` is the value of --tool-call-parser, which may name several formats."""
        if parser == "auto":
            return self.calls[0] if self.calls else None
        return next(format for format in (*self.calls, *CALL_FORMATS) if parser in format.names)


def detect_formats(
    response_template: str | None, sources: Iterable[str], samples: TemplateSamples, hide: Hide
) -> ModelFormats:
    """`sources` are the chat templates, and `samples` are from the one that is used with tools."""
    thoughts = None
    calls = []
    # It is a model's own file, in any shape, and its patterns may be for another regex library.
    with suppress(ValueError, LookupError, TypeError, AttributeError, re.error):
        fields = json.loads(response_template or "")["fields"]
        thoughts = _stated_thoughts(fields)
        calls = [format for format in CALL_FORMATS if _is_stated(format, fields["tool_calls"])]
    calls += [format for format in CALL_FORMATS if _reads_back(format, samples, hide)]
    if not calls:
        calls = [format for format in CALL_FORMATS if _is_taught(format, samples)]
    mentioned = _mentioned_thoughts("".join(sources))
    # Two stated tags would say nothing of the other messages' headers.
    if not thoughts or (mentioned and mentioned.framing):
        thoughts = mentioned
    return ModelFormats(thoughts, tuple(calls))


# From a response template


def _stated_thoughts(fields: dict[str, Any]) -> ThoughtFormat | None:
    field = next((fields[name] for name in _THOUGHT_FIELDS if name in fields), None)
    if field is None:
        return None
    for format in THOUGHT_FORMATS:
        example = f"{format.open}\nthought\n{format.close}"
        if _find(field, "open", example) and _find(field, "close", example):
            return format
    tags = [field.get("open"), field.get("close")]
    if all(isinstance(tag, str) and tag.strip() for tag in tags):
        return ThoughtFormat((), field["open"].strip(), field["close"].strip())
    return None


def _is_stated(format: CallFormat, field: dict[str, Any]) -> bool:
    """Whether the field's delimiters and kind of content fit the format's example."""
    opening = _find(field, "open", format.example)
    if not opening or format.example[: opening.start()].strip():
        return False
    if opening.groupdict().get("name", "name") != "name":
        return False
    if format.close and not _find(field, "close", format.example):
        return False
    body = format.example[opening.end() :].lstrip()
    if not isinstance(format, TaggedCalls):
        return field.get("content") == "json" and body.startswith(("{", "["))
    pattern = field.get("content_args", {}).get("tag_pattern")
    argument = re.search(pattern, body, re.DOTALL) if pattern else None
    return argument is not None and argument.groupdict().get("key") == "key"


def _find(field: dict[str, Any], side: str, text: str) -> re.Match[str] | None:
    """A delimiter is a pattern, a string, or a list of strings."""
    pattern = field.get(f"{side}_pattern")
    words = field.get(side)
    if words:
        pattern = "|".join(map(re.escape, [words] if isinstance(words, str) else words))
    return re.search(pattern, text, re.DOTALL) if pattern else None


# From a chat template


def _mentioned_thoughts(source: str) -> ThoughtFormat | None:
    for format in THOUGHT_FORMATS:
        # Some templates only cut past thoughts off. A plain `<|end|>` says nothing, though.
        if format.open in source or ("/" in format.close and format.close in source):
            return format
    return None


def _reads_back(format: CallFormat, samples: TemplateSamples, hide: Hide) -> bool:
    """Whether a call that the template rendered is read exactly, and leaves no markup behind."""
    if isinstance(format, NamedCalls) and format.before_arguments not in samples.call:
        return False  # its reader takes the family's older format too, but its grammar doesn't
    leftover, calls = _parse(format, hide(samples.call, format))
    try:
        arguments = json.loads("".join(call.arguments for call in calls))
    except ValueError:
        return False
    # A template may end each turn with words that are no special token.
    around_answers, _ = _parse(format, hide(samples.answer, format).replace(ANSWER, ""))
    return arguments == ARGUMENTS and leftover in ("", around_answers)


def _parse(format: CallFormat, text: str) -> tuple[str, list[CallDelta]]:
    """The answer without its white space, and the calls."""
    buffer = EventBuffer()
    parser = OutputParser(ParseOptions(tools=ToolOptions(format, _SAMPLE_TYPES)), buffer, ())
    parser.push(text)
    parser.end(cut_off=False)
    events = buffer.take()
    answer = "".join(event for event in events if isinstance(event, str))
    return "".join(answer.split()), [event for event in events if isinstance(event, CallDelta)]


def _is_taught(format: CallFormat, samples: TemplateSamples) -> bool:
    """Some templates tell the model how to call a tool, but render past calls badly or never."""
    return bool(format.taught_by and re.search(format.taught_by, samples.prompt))
