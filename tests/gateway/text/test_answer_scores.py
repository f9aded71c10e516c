"""Chat's logprobs are those of the content's tokens, unless a trainer asks."""

import pytest

from tests.support.scripted_model import published_model, tool

TOOLS = [tool("get")]
CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'


def scored_text(entries):
    return bytes(byte for entry in entries for byte in entry["bytes"]).decode()


@pytest.mark.parametrize(
    ("family", "output", "content"),
    [
        ("qwen3", "<think>\nthink <\n</think>\n\nthink << é🌊", "think << é🌊<|im_end|>"),
        ("qwen3", "Four.", "Four.<|im_end|>"),
        ("qwen3", f"<think>Hmm.</think>So.{CALL}", "So."),
        ("qwen3", f"{CALL}\n{CALL}", ""),
        ("qwen3", "<think>Hmm.", ""),
        ("qwen3", "A <tool_call>no call", "A <tool_call>no call<|im_end|>"),
        ("mistral_large_4", "A [THINK]hmm[/THINK]B", "A B</s>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Four.",
            "Four.<|return|>",
        ),
    ],
)
@pytest.mark.parametrize("include_reasoning", [True, False])
def test_only_the_contents_tokens_are_scored(family, output, content, include_reasoning):
    model = published_model(family)
    body = {"logprobs": True, "tools": TOOLS, "include_reasoning": include_reasoning}
    entries = model.reply(output, **body)["choices"][0]["logprobs"]["content"]
    assert scored_text(entries) == content
    assert [entry["logprob"] for entry in entries] == [-id / 4 for id in model.encode(content)]
    pieces = [chunk["choices"][0]["logprobs"] for chunk in model.chunks(output, **body)]
    assert [entry for piece in pieces if piece for entry in piece["content"]] == entries


def test_a_trainer_gets_a_score_for_every_token():
    output = f"<think>Hmm.</think>So.{CALL}"
    reply = published_model("qwen3").reply(
        output, logprobs=True, tools=TOOLS, return_token_ids=True
    )
    assert scored_text(reply["choices"][0]["logprobs"]["content"]) == output + "<|im_end|>"
