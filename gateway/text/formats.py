"""The formats in which models write their thoughts and their calls. A new family is a row here.

A row's class is its syntax, which has a reader in parsing/ and a rule in grammar.py. Its
`names` are vLLM's, for `--reasoning-parser` and `--tool-call-parser`.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Framing:
    """Where a turn is a row of messages: thoughts, words and calls, each with a header."""

    start: str  # of every message but the first, whose start is in the prompt
    ends: tuple[str, ...]  # the first is for a message that another follows
    header_ends: tuple[str, ...]
    thought_header: str
    words_header: str  # of words before a call
    answer_header: str
    call_header: str  # with "{name}" for the tool's
    closes_last: bool = False  # the turn's end token doesn't take the place of a message's end

    @property
    def between(self) -> str:
        return self.ends[0] + self.start


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    names: tuple[str, ...]
    open: str
    close: str
    # Whether a thought may follow a part of the answer. Not where an answer may quote the tag.
    anywhere: bool = False
    framing: Framing | None = None

    @property
    def ending(self) -> str:
        """What a model writes between a thought and whatever follows it."""
        return self.framing.between if self.framing else self.close


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    names: tuple[str, ...]
    example: str  # a call of `name`, with "value" for `key`
    open: str
    close: str = ""
    taught_by: str | None = None  # a pattern in the prompts that describe this format
    framing: Framing | None = None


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
    listed: bool = False  # several calls may be within one pair of outer tags
    # What follows `after_key` to say that the value is a string, and that it is JSON.
    type_marks: tuple[str, str] | None = None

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
HARMONY_FRAMING = Framing(
    start=f"{START}assistant",
    ends=(END, "<|call|>", "<|return|>"),
    header_ends=(MESSAGE,),
    thought_header=f"{CHANNEL}analysis{MESSAGE}",
    words_header=f"{CHANNEL}commentary{MESSAGE}",
    answer_header=f"{CHANNEL}final{MESSAGE}",
    call_header=f" to=functions.{{name}}{CHANNEL}commentary json{MESSAGE}",
)
MUSE_FRAMING = Framing(
    start=f"{START}assistant",
    ends=("<|eom|>", "<|eot|>"),
    header_ends=(MESSAGE,),
    thought_header=f" to=self{MESSAGE}",
    words_header=f" to=commentary{MESSAGE}",
    answer_header=f" to=user{MESSAGE}",
    call_header=f" to={{name}}{MESSAGE}",
)
INKLING_FRAMING = Framing(
    start="<|message_model|>",
    ends=("<|end_message|>", "<|content_model_end_sampling|>"),
    header_ends=(
        *("<|content_thinking|>", "<|content_text|>", "<|content_tool_error|>"),
        *("<|content_invoke_tool_json|>", "<|content_invoke_tool_text|>"),
    ),
    thought_header="<|content_thinking|>",
    words_header="<|content_text|>",
    answer_header="<|content_text|>",
    call_header="{name}<|content_invoke_tool_json|>",
    closes_last=True,
)
# One token, which stands inside each tag of DeepSeek V4's calls.
DSML = "\uff5cDSML\uff5c"


def _thought_message(name: str, framing: Framing) -> ThoughtFormat:
    return ThoughtFormat((name,), framing.thought_header.lstrip(), framing.ends[0], framing=framing)


def _dsml_calls(name: str, calls: str, invoke: str, parameter: str) -> TaggedCalls:
    """DeepSeek's releases differ in the words of their tags."""
    return TaggedCalls(
        names=(name,),
        example=f'<{DSML}{calls}>\n<{DSML}{invoke} name="name">\n'
        f'<{DSML}{parameter} name="key" string="true">value</{DSML}{parameter}>\n'
        f"</{DSML}{invoke}>\n</{DSML}{calls}>",
        open=f"<{DSML}{calls}>",
        before_name=f'<{DSML}{invoke} name="',
        after_name='">',
        before_key=f'<{DSML}{parameter} name="',
        after_key='" string="',
        type_marks=('true">', 'false">'),
        after_value=f"</{DSML}{parameter}>",
        after_arguments=f"</{DSML}{invoke}>",
        listed=True,
        close=f"</{DSML}{calls}>",
    )


THOUGHT_FORMATS = (
    _thought_message("openai_gptoss", HARMONY_FRAMING),
    _thought_message("muse_glimmer", MUSE_FRAMING),
    _thought_message("inkling", INKLING_FRAMING),
    ThoughtFormat(("gemma4",), "<|channel>thought", "<channel|>", anywhere=True),
    ThoughtFormat(("mistral",), "[THINK]", "[/THINK]", anywhere=True),
    ThoughtFormat(
        (
            *("qwen3", "glm45", "glm47", "nemotron_v3", "olmo3"),
            *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"),
        ),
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
        framing=HARMONY_FRAMING,
    ),
    _dsml_calls("deepseek_v4", "tool_calls", "invoke", "parameter"),
    _dsml_calls("deepseek_v41", " calls", " invoke", " parameter"),
    TaggedCalls(
        names=("muse_glimmer",),
        example=f' to=name{MESSAGE}<atem:function_calls>\n<atem:invoke name="name">\n'
        '<atem:parameter name="key">value</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        open="<atem:function_calls>",
        before_name='<atem:invoke name="',
        after_name='">',
        before_key='<atem:parameter name="',
        after_key='">',
        after_value="</atem:parameter>",
        after_arguments="</atem:invoke>",
        close="</atem:function_calls>",
        framing=MUSE_FRAMING,
    ),
    JsonCalls(
        names=("inkling",),
        example='name<|content_invoke_tool_json|>{"name": "name", "args": {"key": "value"}}',
        open="",
        arguments_key="args",
        framing=INKLING_FRAMING,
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
    if format.framing == HARMONY_FRAMING:
        return {START, CHANNEL, CONSTRAIN, MESSAGE, *HARMONY_FRAMING.ends}
    words = [format.open, format.close]
    if format.framing:
        words += [format.framing.start, *format.framing.ends, *format.framing.header_ends]
    if isinstance(format, CallFormat):
        words.append(format.example)
    if isinstance(format, NamedCalls):
        words.append(format.before_id)
    inner = [DSML] if DSML in format.open else []
    return {format.open, format.close, *inner, *_TAG.findall(" ".join(words))}
