"""Chat, through OpenAI's SDK with strict validation."""

import openai

from tests.gateway.api.dialects.answers import ARGUMENTS, REPORT, THOUGHT, TWO_TURNS, Port, Report

TOOLS = [openai.pydantic_function_tool(Port, name="tide")]
QUESTION = {"role": "user", "content": TWO_TURNS}


def test_create_gives_thinking_and_a_call(openai_client):
    reply = openai_client.chat.completions.create(model="gpt-5", messages=[QUESTION], tools=TOOLS)
    (choice,) = reply.choices
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == ARGUMENTS


def test_stream_and_parse_complete_a_tool_loop_with_a_typed_result(openai_client):
    options = {"model": "gpt-5", "tools": TOOLS, "response_format": Report}
    completions = openai_client.chat.completions
    with completions.stream(messages=[QUESTION], **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (called,) = message.tool_calls
    assert called.function.parsed_arguments == Port(port="Brest")
    result = {"role": "tool", "tool_call_id": called.id, "content": "7"}
    reply = completions.parse(messages=[QUESTION, message, result], **options)
    assert reply.choices[0].message.parsed == Report.model_validate_json(REPORT)
