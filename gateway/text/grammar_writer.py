"""Writes a Lark grammar, rule by rule. Each method returns an expression for use in later rules."""

import re
from collections.abc import Iterable

from gateway.text.errors import TextError
from gateway.text.interruption import stop_if_asked
from gateway.text.tool_schema import Schema
from tidegate.protocol.lark import NO_FORCING, as_expression, json_grammar, quoted

GAP = "GAP?"  # a little white space
TEXT = "TEXT"
TEXT_BUT_NO_OBJECT = "TEXT_BUT_NO_OBJECT"  # it doesn't begin with a brace

_TERMINALS = r"""GAP: /[ \n]{1,2}/
TEXT: /(?s:.+)/
TEXT_BUT_NO_OBJECT: /[ \t\r\n]+/ | /[ \t\r\n]*[^{ \t\r\n](?s:.*)/
"""
_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


class GrammarWriter:
    def __init__(self, control_tokens: dict[str, int], max_length: int) -> None:
        self._control_tokens = control_tokens
        self._max_length = max_length
        self._length = 0
        self._rules: dict[tuple[str, str], str] = {}  # names, by options and right side

    def finish(self, start: str) -> str:
        rules = [f"{name}{options}: {body}\n" for (options, body), name in self._rules.items()]
        return f"{NO_FORCING}start: {start}\n{''.join(rules)}{_TERMINALS}"

    def rule(self, body: str, options: str = "") -> str:
        """Raises TextError as soon as the grammar is too long."""
        stop_if_asked()
        self._length += 0 if (options, body) in self._rules else len(body)
        if self._length > self._max_length:
            raise TextError(f"the grammar is longer than the limit of {self._max_length}")
        return self._rules.setdefault((options, body), f"rule{len(self._rules)}")

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def json(self, schema: Schema, *, strict: bool = True) -> str:
        return self.rule(as_expression(json_grammar(schema, strict=strict)))

    def markup(self, text: str) -> str:
        """A format's own text, in which a tag is its token if the model has one."""
        pieces = []
        for piece in filter(None, _TAG.split(text)):
            token = self._control_tokens.get(piece)
            pieces.append(quoted(piece) if token is None else f"<[{token}]>")
        return " ".join(pieces)

    def until(self, tag: str, text: str = TEXT) -> str:
        """Some text and then `tag`. The parser can't tell a tag's token from its spelling."""
        spelled = self.rule(f"{text}? {quoted(tag)}", "[lazy]")
        as_tokens = self.markup(tag)
        return self.one_of([spelled, f"{text}? {as_tokens}"]) if "<[" in as_tokens else spelled
