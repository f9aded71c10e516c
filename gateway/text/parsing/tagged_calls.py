"""Reads `<function=f><parameter=key>value</parameter></function>` and its like.

Nothing in a value is escaped, so a value may quote a tag, and a model may forget one. What follows
a tag shows whether it ends the value.
"""

import re
from json.encoder import encode_basestring

from gateway.text.formats import TaggedCalls
from gateway.text.parsing.calls import CallReader
from gateway.text.parsing.literals import is_json, read_value
from gateway.text.parsing.options import WRITTEN_AS_JSON, Types
from gateway.text.parsing.python_strings import escaping
from gateway.text.parsing.reader import Reading
from gateway.text.parsing.scanners import Sink, UntilQuote, discard
from gateway.text.parsing.value_types import as_typed_json
from gateway.text.tool_schema import Schema

_KEY = re.compile(r'[^<>\n"]*')
_MARK = re.compile(r"[^<>\n]*")
_AFTER_UNMARKED_KEY = '">'  # where a model forgets its format's type mark
_STRING: Types = frozenset({"string"})


class TaggedCallReader(CallReader):
    _name: str  # of the call that is being read
    _keys_to_come: set[str]  # those of its tool that it hasn't given yet

    @property
    def _format(self) -> TaggedCalls:
        assert isinstance(self.tools.format, TaggedCalls)
        return self.tools.format

    def read(self) -> Reading[bool]:
        reader = self.reader
        format = self._format
        yield from reader.skip_space()
        if not (yield from reader.accept(format.before_name)):
            return False
        name = yield from self.known_name()
        if name is None or not (yield from reader.accept(format.after_name)):
            return False
        yield from reader.skip_space()
        if not (yield from reader.sees("<")):
            return False
        self._name = name
        self._keys_to_come = set(self.tools.types[name])
        sink = self.begin_call(name)
        sink("{")
        # Arguments that were cut off stay open, so that no client takes them for all of them.
        if (yield from self._arguments(sink)):
            sink("}")
        yield from reader.accept_closing(format.after_arguments)
        yield from reader.accept_closing(format.close)
        reader.taken()
        return True

    def _arguments(self, sink: Sink) -> Reading[bool]:
        reader = self.reader
        format = self._format
        key_ends = (
            (format.after_key, _AFTER_UNMARKED_KEY) if format.type_marks else (format.after_key,)
        )
        comma = ""
        while (yield from reader.accept_after_space(format.before_key)):
            pieces: list[str] = []
            key_end = yield from reader.until(key_ends, pieces.append)
            if not key_end:
                return False
            if not (yield from reader.accept_after_space(format.before_value)):
                return False
            key = "".join(pieces)
            self._keys_to_come.discard(key)
            sink(f"{comma}{encode_basestring(key)}: ")
            comma = ", "
            is_marked = format.type_marks and key_end == format.after_key
            if not (yield from (self._marked_value if is_marked else self._value)(key, sink)):
                return False
        if (yield from reader.sees(format.after_arguments or format.close)) or not reader.cut_off:
            return True
        reader.take_rest()  # the start of a tag
        return False

    def _types(self, key: str) -> Types:
        return self.tools.types[self._name].get(key, frozenset())

    def _value(self, key: str, sink: Sink) -> Reading[bool]:
        types = self._types(key)
        schema = None if types == WRITTEN_AS_JSON else self.tools.schemas.get(self._name)
        return (yield from self._typed_value(key, types, schema, sink))

    def _marked_value(self, key: str, sink: Sink) -> Reading[bool]:
        """The model's mark decides among the types that the schema allows."""
        reader = self.reader
        types = self._types(key)
        mark = yield from reader.take_while(_MARK)
        yield from reader.accept(">")
        if not mark.lower().startswith("false"):
            types = _STRING if not types or types >= _STRING else types
        elif types != WRITTEN_AS_JSON and (yield from reader.sees('"')):
            return (yield from self._quoted_value(sink))
        else:
            types = types - _STRING or types
        return (yield from self._typed_value(key, types, None, sink))

    def _quoted_value(self, sink: Sink) -> Reading[bool]:
        """A JSON string, or else a text that begins with a quote."""
        pieces: list[str] = []
        is_whole = yield from self._text(pieces.append, padding="")
        if is_whole:
            text = "".join(pieces)
            sink(text if is_json(text) else encode_basestring(text))
        return is_whole

    def _typed_value(
        self, key: str, types: Types, schema: Schema | None, sink: Sink
    ) -> Reading[bool]:
        reader = self.reader
        format = self._format
        padding = format.padding if (yield from reader.accept(format.padding)) else ""
        if types == _STRING:
            sink('"')
            is_whole = yield from self._text(escaping(sink), padding)
            sink('"' if is_whole else "")
            return is_whole
        pieces: list[str] = []
        if types == WRITTEN_AS_JSON:
            yield from reader.skip_space()
            if (yield from reader.peek()) in ('"', "{", "["):
                yield from read_value(reader, sink)  # a string in it may hold the closing tag
                return bool((yield from reader.until((format.after_value,), discard)))
            is_whole = bool((yield from reader.until((format.after_value,), pieces.append)))
        else:
            is_whole = yield from self._text(pieces.append, padding)
        if is_whole:
            sink(as_typed_json(key, "".join(pieces), types, schema))
        return is_whole

    def _text(self, sink: Sink, padding: str) -> Reading[bool]:
        """Read a value and its closing tag. `padding` is what the value began with."""
        reader = self.reader
        format = self._format
        closing_tags = (format.padding + format.after_value, format.after_value)
        after_call = format.after_arguments or format.close
        tags = (*closing_tags, padding + format.before_key, padding + after_call)
        while True:
            text = UntilQuote(format.strict_value_ends if self.tools.in_grammar else tags, sink)
            yield from reader.run(text)
            if not text.found or self.tools.in_grammar:
                return bool(text.found)
            reader.taken()
            reader.remember(text.found)
            reader.rewind()
            if text.found in closing_tags:
                is_end = yield from self._is_closed_here(text.found, padding)
            else:
                is_end = yield from self._was_left_open()
            reader.rewind()
            if not is_end:
                sink(reader.take(len(text.found)))
                continue
            if text.found in closing_tags:
                reader.take(len(text.found))
            return True

    # These look ahead, and their caller rewinds.

    def _is_closed_here(self, tag: str, padding: str) -> Reading[bool]:
        reader = self.reader
        format = self._format
        reader.take(len(tag))
        space = yield from reader.skip_space()
        is_mid_line = padding and "\n" not in tag + space
        if (yield from reader.accept_closing(format.before_key)):
            return not is_mid_line or (yield from self._names_key_to_come())
        if (yield from reader.accept_closing(format.close)):
            return True
        inner_tag = format.after_arguments
        if not inner_tag or not (yield from reader.accept_closing(inner_tag)):
            return False
        if (yield from reader.accept_closing(format.close)) or (yield from self._no_text_follows()):
            return True
        # A call without its outer tags may be followed by words, but hardly by more markup.
        has_own_line = tag.startswith("\n") and space == "\n"
        return has_own_line and (yield from reader.peek()) != "<"

    def _was_left_open(self) -> Reading[bool]:
        reader = self.reader
        format = self._format
        if (yield from reader.accept_after_space(format.before_key)):
            return (yield from self._names_key_to_come())
        yield from reader.accept_closing(format.after_arguments)
        has_outer_tag = yield from reader.accept_closing(format.close)
        has_both_tags = has_outer_tag and bool(format.after_arguments)
        return has_both_tags or (yield from self._no_text_follows())

    def _names_key_to_come(self) -> Reading[bool]:
        key = yield from self.reader.take_while(_KEY)
        if not (yield from self.reader.peek()):
            return True
        return key in self._keys_to_come and (yield from self.reader.accept(self._format.after_key))

    def _no_text_follows(self) -> Reading[bool]:
        """Whether another call comes next, or nothing."""
        format = self._format
        if (yield from self.reader.accept_closing(format.open)):
            return True
        inner_tag = format.before_name
        return bool(inner_tag) and (yield from self.reader.accept_closing(inner_tag))
