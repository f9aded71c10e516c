"""Writes past calls as the model is to write its next one, since it imitates them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway.text.formats import (
    CallFormat,
    HarmonyCalls,
    JsonCalls,
    LiteralCalls,
    NamedCalls,
    TaggedCalls,
)

Call = tuple[str, dict[str, Any]]  # its name and its arguments


@dataclass(frozen=True, slots=True)
class CallWriter:
    format: CallFormat
    # Lets a text's special tokens be special. It gets the format's tags, never a caller's text.
    trusted: Callable[[str], str]

    def write(self, calls: list[Call], *, follows_words: bool) -> str:
        format = self.format
        if not format.framing:
            return self._unframed(calls, follows_words)
        before_name, _, after_name = map(
            self.trusted, format.framing.call_header.partition("{name}")
        )
        messages = [
            before_name + call[0] + after_name + self._unframed([call], follows_words=False)
            for call in calls
        ]
        # Harmony's calls have an end of their own.
        between = (
            format.framing.start if isinstance(format, HarmonyCalls) else format.framing.between
        )
        return self.trusted(between).join(messages)

    def _unframed(self, calls: list[Call], follows_words: bool) -> str:
        format = self.format
        match format:
            case JsonCalls():
                return self._json_calls(format, calls, follows_words)
            case NamedCalls():
                open, between = self.trusted(format.open), self.trusted(format.before_arguments)
                return "".join(open + name + between + _json(given) for name, given in calls)
            case TaggedCalls():
                texts = [self._tagged_call(format, *call) for call in calls]
                groups = ["".join(texts)] if format.listed else texts
                return "\n".join(self._in_tags(f"{group}\n") for group in groups)
            case LiteralCalls():
                return self._literal_calls(format, calls)
            case _:
                return "".join(_json(given) + self.trusted("<|call|>") for _, given in calls)

    def _in_tags(self, text: str) -> str:
        return self.trusted(self.format.open) + text + self.trusted(self.format.close)

    def _json_calls(self, format: JsonCalls, calls: list[Call], follows_words: bool) -> str:
        objects = [{"name": name, format.arguments_key: given} for name, given in calls]
        if format.listed:
            return self._in_tags(_json(objects))
        if format.bare and len(calls) == 1 and not follows_words:
            return _json(objects[0])
        padding = "\n" if format.close else ""
        return "\n".join(self._in_tags(padding + _json(each) + padding) for each in objects)

    def _tagged_call(self, format: TaggedCalls, name: str, arguments: dict[str, Any]) -> str:
        tag = self.trusted
        lines = ["", tag(format.before_name) + name + format.after_name]
        if not format.before_name:
            lines = [name]
        before_value = f"\n{tag(format.before_value)}" if format.before_value else ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else _json(value)
            label = tag(format.before_key) + key + tag(format.after_key)
            if format.type_marks:
                as_string, as_json = format.type_marks
                label += as_string if isinstance(value, str) else as_json
            padded = format.padding + text + format.padding
            lines.append(label + before_value + padded + tag(format.after_value))
        if format.after_arguments:
            lines.append(tag(format.after_arguments))
        return "\n".join(lines)

    def _literal_calls(self, format: LiteralCalls, calls: list[Call]) -> str:
        left, right = format.brackets[0], format.brackets[1]
        texts = []
        for name, arguments in calls:
            keys = sorted(arguments) if format.sorts_keys else arguments
            pairs = [key + format.assign + self._literal(format, arguments[key]) for key in keys]
            texts.append(format.before_name + name + left + format.comma.join(pairs) + right)
        if format.in_list:
            return self._in_tags(f"[{format.comma.join(texts)}]")
        if format.listed:
            return self._in_tags("\n".join(texts))
        return "".join(map(self._in_tags, texts))

    def _literal(self, format: LiteralCalls, value: object) -> str:
        """In Python, unless the format has a quote of its own."""
        if isinstance(value, list):
            return f"[{format.comma.join(self._literal(format, item) for item in value)}]"
        if isinstance(value, dict):
            pairs = [
                (f"{key}:" if format.quote else f"{_json(key)}: ") + self._literal(format, item)
                for key, item in value.items()
            ]
            return f"{{{format.comma.join(pairs)}}}"
        if isinstance(value, str):
            quote = format.quote and self.trusted(format.quote)
            return quote + value + quote if quote else _json(value)
        return _json(value) if format.quote else repr(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
