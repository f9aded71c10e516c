"""Small conversations, rendered to see how a chat template writes tools, answers and calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Variables = dict[str, Any]
# Takes messages, tools, whether to add a generation prompt, and further variables. Gives "" if the
# template refuses.
Render = Callable[[list[Message], list[dict[str, Any]], bool, Variables], str]

TOOL_NAME = "sample_tool"
ARGUMENTS = {"count": 2, "items": [{"key": "a"}], "text": "sample_value"}
ANSWER = "sample_answer"
QUESTION: Message = {"role": "user", "content": "sample_question"}
TOOL: dict[str, Any] = {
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
_SHORT_ID = "a1b2c3d4e"  # which even Mistral's templates take


@dataclass(frozen=True, slots=True)
class TemplateSamples:
    prompt: str = ""  # with one tool
    # What the model would have written after it, for the template to render that turn.
    answer: str = ""
    call: str = ""

    @property
    def shows_tools(self) -> bool:
        return TOOL_NAME in self.prompt


def take_samples(render: Render) -> TemplateSamples:
    return TemplateSamples(
        prompt=render([QUESTION], [TOOL], True, {}),
        answer=_after_question(render, {"role": "assistant", "content": ANSWER}),
        call=sample_call(render),
    )


def sample_call(render: Render) -> str:
    """Some templates expect a turn of calls to have no content, and others need a string."""
    turn = {"role": "assistant", "tool_calls": [tool_call(_SHORT_ID, TOOL_NAME, ARGUMENTS)]}
    return _after_question(render, turn) or _after_question(render, turn | {"content": ""})


def tool_call(id: str, name: str, arguments: object) -> dict[str, Any]:
    """An item of a turn's `tool_calls`. Its id is respelled for a template that is particular."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _after_question(render: Render, turn: Message) -> str:
    prompt = render([QUESTION], [TOOL], True, {})
    text = render([QUESTION, turn], [TOOL], False, {})
    if prompt and text.startswith(prompt):
        return text.removeprefix(prompt)
    return text.rpartition(QUESTION["content"])[2]
