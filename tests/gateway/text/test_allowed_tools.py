"""`allowed_tools` narrows what the model may call, and leaves the prompt as it is."""

import json

import pytest

from tests.support.scripted_model import published_model, tool
from tidegate.runtime.errors import ApiError

TOOLS = [tool("read"), tool("delete")]


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    return {"tools": TOOLS, "tool_choice": choice}


def call(name):
    return json.dumps({"name": name, "arguments": {}})


def test_only_the_allowed_tools_can_be_called():
    model = published_model("qwen3")
    auto = allowing("auto", "read")
    assert model.prompt(**auto) == model.prompt(tools=TOOLS)
    assert model.may_write("No need.", **auto)
    assert model.may_write(f"<tool_call>\n{call('read')}\n</tool_call>", **auto)
    assert not model.may_write(f"<tool_call>\n{call('delete')}\n</tool_call>", **auto)

    required = allowing("required", "read")
    assert model.may_write(f"[{call('read')}]", **required)
    assert not model.may_write(f"[{call('delete')}]", **required)
    assert not model.may_write("No need.", **required)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (allowing("auto", "write"), "'write' is not among the tools"),
        (allowing("required"), "needs tools"),
        (allowing("sometimes", "read"), '"auto" or "required"'),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(body, message):
    with pytest.raises(ApiError, match=message):
        published_model("qwen3").parse(**body)
