"""Recognises a reply of ours in the conversation that an agent sends next.

A call is known by a key: a digest of its conversation, with its reply as the last turn. An agent
echoes a reply imperfectly, so a key leaves out what agents change without meaning to: the thought,
the calls' ids, white space, and how the arguments are spelled.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
import xxhash

from gateway.text.formats import ThoughtFormat
from gateway.text.json_size import excess_of
from gateway.text.template_samples import Message

_THOUGHT_BYTES = 4
_THOUGHTS_COMPARED = 64  # the latest, so that what is kept of a call doesn't grow with its episode
# No reply is longer, and splitting a text into words takes many times its memory.
_LONGEST_REPLY = 1 << 22

Defaults = dict[str, dict[str, Any]]  # of arguments, by the tool's name and then by their own


class Echo(NamedTuple):
    """A run of the assistant's turns, which may be a reply of ours."""

    key: bytes
    start: int
    end: int
    thoughts: list[str]  # a digest for it and for each earlier run; empty where there is none

    @property
    def exact_key(self) -> bytes:
        """An echoed thought tells apart two replies that say the same."""
        return digest_of(self.thoughts[-1], self.key) if self.thoughts[-1] else self.key

    def agrees_with(self, thoughts: list[str]) -> bool:
        """An agent may drop a thought, but one that it has changed is an edit."""
        pairs = zip(reversed(self.thoughts), reversed(thoughts), strict=False)
        return all(echoed in ("", written) for echoed, written in pairs)


@dataclass(slots=True)
class Transcript:
    """A conversation, as far as keys tell it from another. It pickles, and is small."""

    digest: bytes  # of all but `_run`
    thought_format: ThoughtFormat | None
    defaults: Defaults
    _run: list[Message] = field(default_factory=list)  # the assistant's turns at its end
    _thoughts: list[str] = field(default_factory=list)

    def read(self, turns: list[Message]) -> list[Echo]:
        """The turns must be paired, and their images named by digests."""
        echoes = []
        for place, turn in enumerate(turns):
            if turn["role"] == "assistant":
                self._run.append(turn)
                continue
            if self._run:
                echoes.append(self._echo(self._run, place))
                self.digest = echoes[-1].key
                self._thoughts = echoes[-1].thoughts
                self._run = []
            name = turn.get("name") if turn["role"] != "tool" else None
            self.digest = digest_of([turn["role"], name, turn["content"]], self.digest)
        if self._run:
            echoes.append(self._echo(self._run, len(turns)))
        return echoes

    def with_reply(self, reply: Message) -> Echo:
        """As the next call will find it. A reply joins the start that its caller has given it."""
        return self._echo([*self._run, reply], 0)

    def _echo(self, run: list[Message], end: int) -> Echo:
        inline_thought, text = self._split("".join(turn.get("content") or "" for turn in run))
        thought = "".join(turn.get("reasoning_content") or "" for turn in run) or inline_thought
        functions = (call["function"] for turn in run for call in turn.get("tool_calls") or ())
        calls = [(each["name"], self._arguments(each)) for each in functions]
        key = digest_of(["assistant", _spaced_alike(text), calls], self.digest)
        thought = _spaced_alike(thought)
        thought = thought and digest_of(thought)[:_THOUGHT_BYTES].hex()
        return Echo(key, end - len(run), end, [*self._thoughts, thought][-_THOUGHTS_COMPARED:])

    def _split(self, text: str) -> tuple[str, str]:
        """Some agents put the thought back between its tags, in front of the answer."""
        format = self.thought_format
        if format and text.lstrip().startswith(format.open) and format.close in text:
            thought, _, answer = text.partition(format.close)
            return thought.lstrip().removeprefix(format.open), answer
        return "", text

    def _arguments(self, function: dict[str, Any]) -> object:
        """Agents fill in defaults and drop nulls, and JavaScript writes 1.0 as 1."""
        text = function["arguments"].strip() or "{}"
        if excess_of(text.encode(errors="replace")):
            return text
        try:
            arguments = json.loads(text, parse_int=float)
            orjson.dumps([[[[arguments]]]])  # as deep as a key has them
        except (ValueError, RecursionError, orjson.JSONEncodeError):
            return text
        if not isinstance(arguments, dict):
            return text
        if list(arguments) == ["INVALID_JSON"]:  # as /v1/messages shows those that aren't JSON
            return str(arguments["INVALID_JSON"]).strip()
        defaults = self.defaults.get(function["name"], {})
        return {
            name: value
            for name, value in arguments.items()
            if value is not None and value != defaults.get(name)
        }


def _spaced_alike(text: str) -> str:
    return " ".join(text.split()) if len(text) <= _LONGEST_REPLY else text


def defaults_of(tools: Iterable[dict[str, Any]]) -> Defaults:
    defaults = {}
    for tool in tools:
        properties = (tool["function"].get("parameters") or {}).get("properties")
        if isinstance(properties, dict):
            defaults[tool["function"]["name"]] = {
                name: schema["default"]
                for name, schema in properties.items()
                if isinstance(schema, dict) and "default" in schema
            }
    return defaults


def digest_of(value: object, before: bytes = b"") -> bytes:
    """Of JSON, whatever the order of its keys."""
    try:
        encoded = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # half of a surrogate pair, a huge number, or deep nesting
        encoded = json.dumps(value, sort_keys=True).encode()
    # hashlib would give up the interpreter for each message, and then wait to get it back.
    return xxhash.xxh3_128_digest(before + encoded)
