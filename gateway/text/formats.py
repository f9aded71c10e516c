"""The formats in which models write their thoughts and their calls. A new family is a row here.

A row's class is its syntax, which has a reader in parsing/ and a rule in grammar.py. Its
`names` are vLLM's, for `--reasoning-parser` and `--tool-call-parser`.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    names: tuple[str, ...]
    open: str
    close: str
    # Whether a thought may follow a part of the answer. Not where an answer may quote the tag.
    anywhere: bool = False

    @property
    def ending(self) -> str:
        """What a model writes between a thought and whatever follows it."""
        return f"{END}{START}assistant" if self == HARMONY else self.close


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    names: tuple[str, ...]
    example: str  # a call of `name`, with "value" for `key`
    open: str
    close: str = ""
    taught_by: str | None = None  # a pattern in the prompts that describe this format


@dataclass(frozen=True, slots=True, kw_only=True)
class JsonCalls(CallFormat):
    """A call is a JSON object, with its name and its arguments."""

    arguments_key: str = "arguments"
    listed: bool = False  # all calls are in one JSON array
    bare: bool = False  # at the start of an answer, calls need no opening tag


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedCalls(CallFormat):
    """A call is its name, and then its arguments in JSON."""

    before_id: str
    before_arguments: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TaggedCalls(CallFormat):
    """Each argument is between tags. Strings have no quotes, so only the schema tells the types."""

    before_name: str = ""
    after_name: str = ""
    before_key: str
    after_key: str
    before_value: str = ""
    after_value: str
    padding: str = ""  # on both sides of a value, and no part of it
    after_arguments: str = ""

    @property
    def strict_value_ends(self) -> tuple[str, ...]:
        """What ends a bare value under a grammar. With padding, it may quote the tag mid-line."""
        ends = (self.padding + self.after_value, self.after_value + self.padding)
        return tuple(dict.fromkeys(ends))


@dataclass(frozen=True, slots=True, kw_only=True)
class LiteralCalls(CallFormat):
    """A call is its name, and then its arguments as a programming language might write them."""

    before_name: str = ""
    brackets: str
    assign: str
    comma: str
    quote: str = ""  # around a string in which nothing is escaped
    sorts_keys: bool = False
    listed: bool = False  # all calls are within one pair of tags, a line each
    in_list: bool = False  # or else in a Python list there

    @property
    def is_python(self) -> bool:
        return not self.quote


@dataclass(frozen=True, slots=True, kw_only=True)
class HarmonyCalls(CallFormat):
    """A call is a message whose header names a function."""


# In gpt-oss's Harmony, thoughts, calls and the answer are all messages, each with a header.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MESSAGE_ENDS = (END, "<|call|>", "<|return|>")
HARMONY = ThoughtFormat(("openai_gptoss",), f"{CHANNEL}analysis{MESSAGE}", END)

THOUGHT_FORMATS = (
    HARMONY,
    ThoughtFormat(("gemma4",), "<|channel>thought", "<channel|>", anywhere=True),
    ThoughtFormat(("mistral",), "[THINK]", "[/THINK]", anywhere=True),
    ThoughtFormat(
        ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "olmo3"),
        "<think>",
        "</think>",
    ),
)

# A model whose template knows no tools is told to write this one.
HERMES = JsonCalls(
    names=("hermes", "qwen3_json"),
    example='<tool_call>\n{"name": "name", "arguments": {"key": "value"}}\n</tool_call>',
    open="<tool_call>",
    close="</tool_call>",
    taught_by=r"""<tool_call>\s*\{\s*["'](name|arguments)["']\s*:""",
)

CALL_FORMATS = (
    HERMES,
    TaggedCalls(
        names=("qwen3_xml", "qwen3_coder"),
        example="<tool_call>\n<function=name>\n<parameter=key>\nvalue\n</parameter>\n"
        "</function>\n</tool_call>",
        open="<tool_call>",
        before_name="<function=",
        after_name=">",
        before_key="<parameter=",
        after_key=">",
        padding="\n",
        after_value="</parameter>",
        after_arguments="</function>",
        close="</tool_call>",
    ),
    TaggedCalls(
        names=("glm45", "glm47"),
        example="<tool_call>name\n<arg_key>key</arg_key>\n<arg_value>value</arg_value>\n"
        "</tool_call>",
        open="<tool_call>",
        before_key="<arg_key>",
        after_key="</arg_key>",
        before_value="<arg_value>",
        after_value="</arg_value>",
        close="</tool_call>",
    ),
    JsonCalls(
        names=("llama3_json", "llama4_json"),
        example='{"name": "name", "parameters": {"key": "value"}}',
        open="<|python_tag|>",
        arguments_key="parameters",
        bare=True,
        taught_by=r'\{"name":[^,]*,\s*"parameters":',
    ),
    NamedCalls(
        names=("mistral",),
        example='[TOOL_CALLS]name[ARGS]{"key": "value"}',
        open="[TOOL_CALLS]",
        before_id="[CALL_ID]",
        before_arguments="[ARGS]",
    ),
    JsonCalls(
        names=("mistral",),
        example='[TOOL_CALLS][{"name": "name", "arguments": {"key": "value"}}]',
        open="[TOOL_CALLS]",
        listed=True,
    ),
    HarmonyCalls(
        names=("openai",),
        example=f' to=functions.name{CHANNEL}commentary json{MESSAGE}{{"key": "value"}}<|call|>',
        open="to=functions.",
    ),
    LiteralCalls(
        names=("gemma4",),
        example='<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>',
        open="<|tool_call>",
        before_name="call:",
        brackets="{}",
        assign=":",
        comma=",",
        quote='<|"|>',
        sorts_keys=True,
        close="<tool_call|>",
    ),
    LiteralCalls(
        names=("olmo3",),
        example='<function_calls>name(key="value")</function_calls>',
        open="<function_calls>",
        brackets="()",
        assign="=",
        comma=", ",
        listed=True,
        close="</function_calls>",
    ),
    LiteralCalls(
        names=("lfm2",),
        example='<|tool_call_start|>[name(key="value")]<|tool_call_end|>',
        open="<|tool_call_start|>",
        brackets="()",
        assign="=",
        comma=", ",
        in_list=True,
        close="<|tool_call_end|>",
        taught_by=r"List of tools: (<\|tool_list_start\|>)?\[",
    ),
)

# What any model is made to write when a request forces a call.
FORCED_CALLS = JsonCalls(
    names=(),
    example='[{"name": "name", "arguments": {"key": "value"}}]',
    open="",
    listed=True,
    bare=True,
)

TOOL_PARSERS = tuple(sorted({name for format in CALL_FORMATS for name in format.names}))
REASONING_PARSERS = tuple(sorted({name for format in THOUGHT_FORMATS for name in format.names}))

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


def tags_of(format: ThoughtFormat | CallFormat) -> set[str]:
    """The parts of a format that may be special tokens. The parser must see those."""
    if format == HARMONY or isinstance(format, HarmonyCalls):
        return {START, CHANNEL, CONSTRAIN, MESSAGE, *MESSAGE_ENDS}
    words = [format.open, format.close]
    if isinstance(format, CallFormat):
        words.append(format.example)
    if isinstance(format, NamedCalls):
        words.append(format.before_id)
    return {format.open, format.close, *_TAG.findall(" ".join(words))}
