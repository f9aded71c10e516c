"""Small conversations, rendered to see what a chat template can do and how to make it think."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Message = dict[str, Any]
Variables = dict[str, Any]
# Takes messages, tools, whether to add a generation prompt, and further variables. Gives "" if the
# template refuses.
Render = Callable[[list[Message], list[dict[str, Any]], bool, Variables], str]

TOOL_NAME = "sample_tool"
ARGUMENTS = {"count": 2, "items": [{"key": "a"}], "text": "sample_value"}
ANSWER = "sample_answer"

_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A text."}},
        },
    },
}
_QUESTION: Message = {"role": "user", "content": "sample_question"}
_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_SYSTEM: Message = {"role": "system", "content": "sample_instruction"}
_OTHER_SYSTEM: Message = {"role": "system", "content": "other_instruction"}
_SHORT_ID = "a1b2c3d4e"

# The variable by which a template turns thinking on and off.
Switch = Literal["enable_thinking", "thinking", "reasoning_effort"]


@dataclass(frozen=True, slots=True)
class TemplateSamples:
    prompt: str = ""  # with one tool
    # What the model would have written after it, for the template to render that turn.
    answer: str = ""
    call: str = ""
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    shows_parallel_calls: bool = False
    needs_short_ids: bool = False
    shows_second_system_turn: bool = False  # directly after the first
    shows_later_system_turns: bool = False
    thinking_switch: Switch | None = None


def take_samples(render: Render) -> TemplateSamples:
    def after_question(*turns: Message) -> str:
        text = render([_QUESTION, *turns], [_TOOL], False, {})
        if prompt and text.startswith(prompt):
            return text.removeprefix(prompt)
        return text.rpartition(_QUESTION["content"])[2]

    def shows_all(*turns: Message) -> bool:
        text = render(list(turns), [_TOOL], True, {})
        return all(turn["content"] in text for turn in turns)

    def prompt_with(variables: Variables) -> str:
        return render([_QUESTION], [_TOOL], True, variables)

    prompt = prompt_with({})
    call = tool_call(_SHORT_ID, TOOL_NAME, ARGUMENTS)
    other_call = tool_call(_SHORT_ID[::-1], TOOL_NAME, {"text": "other_value"})
    result = {"role": "tool", "tool_call_id": _SHORT_ID, "content": "sample_result"}
    with_call = after_question(_calling(call))
    with_long_id = after_question(_calling(tool_call("call_" + _SHORT_ID, TOOL_NAME, ARGUMENTS)))
    return TemplateSamples(
        prompt=prompt,
        answer=after_question(_ANSWERED),
        call=with_call,
        shows_tools=TOOL_NAME in prompt,
        shows_calls=TOOL_NAME in with_call,
        shows_results="sample_result" in after_question(_calling(call), result),
        shows_parallel_calls="other_value" in after_question(_calling(call, other_call)),
        needs_short_ids=bool(with_call) and not with_long_id,
        shows_second_system_turn=shows_all(_SYSTEM, _OTHER_SYSTEM, _QUESTION),
        shows_later_system_turns=shows_all(_SYSTEM, _QUESTION, _ANSWERED, _OTHER_SYSTEM, _QUESTION),
        thinking_switch=_find_switch(prompt_with),
    )


def tool_call(id: str, name: str, arguments: object) -> dict[str, Any]:
    """An item of a turn's `tool_calls`. Its id is respelled for a template that is particular."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _calling(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "tool_calls": list(calls)}


def _find_switch(prompt_with: Callable[[Variables], str]) -> Switch | None:
    """`prompt_with` renders a sample, and gives "" if the template refuses."""
    flags: tuple[Switch, ...] = ("enable_thinking", "thinking")
    for flag in flags:
        if prompt_with({flag: True}) != prompt_with({flag: False}):
            return flag
    # Some templates take any word for an effort, and "none" means nothing to their models.
    if prompt_with({"reasoning_effort": "unheard_of"}):
        return None
    knows_both = all(prompt_with({"reasoning_effort": effort}) for effort in ("none", "high"))
    return "reasoning_effort" if knows_both else None


def thinking_variables(
    switch: Switch | None, thinking: bool | None, effort: str | None
) -> Variables:
    """Without `thinking`, an effort of "none" turns it off, and any other turns it on."""
    if thinking is None and not effort:
        return {}
    if thinking is None:
        thinking = effort != "none"
    variables: Variables = {"enable_thinking": thinking}
    if switch == "reasoning_effort":
        effort = (effort or "high") if thinking else "none"
    elif switch:
        variables[switch] = thinking
        if effort == "none":
            effort = None  # the switch has said it, and some templates refuse the word
    if effort:
        variables["reasoning_effort"] = effort
    return variables
