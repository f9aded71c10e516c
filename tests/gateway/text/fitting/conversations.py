"""Random conversations in which no two texts are alike, and their bodies in each dialect."""

import json
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from gateway.api.dialects import messages, responses


@dataclass
class Call:
    id: str
    name: str
    value: str
    result: str
    description: str  # of its tool, if the request still offers that


@dataclass
class Turn:
    role: str
    text: str
    thought: str = ""
    calls: list[Call] = field(default_factory=list)
    answered: list[Call] = field(default_factory=list)  # the calls, as their results arrive
    name: str = ""


def random_turns(random):
    numbers = count(1000)
    offered = random.choice([0, 1, 1])

    def word(kind, chance=1.0):
        return f"{kind}{next(numbers)}" if random.random() < chance else ""

    def turn(kind):
        if kind == "assistant":
            return Turn(kind, word("answer", 0.9), word("thought", 0.3))
        if kind != "calls":
            return Turn(kind, word(kind))
        calls = [
            Call(
                word("call_id_"),
                word("tool"),
                word("value"),
                word("result", 0.9),
                word("about", offered),
            )
            for _ in range(random.choice([1, 1, 2, 3]))
        ]
        answered = random.sample(calls, len(calls))
        return Turn("assistant", word("words", 0.4), word("thought", 0.4), calls, answered)

    # Mostly what agents send, so that many conversations are whole in transformers too.
    usual = {
        "start": ["system", "user"],
        "system": ["user"],
        "developer": ["user"],
        "user": ["assistant", "calls"],
        "assistant": ["user"],
        "calls": ["assistant", "calls"],
    }
    any_kind = ["system", "developer", "user", "assistant", "calls"]
    oddness = random.choice([0, 0.2, 1])
    length = random.choice([1, 2, 3, 4, 6, 8, 16, 40])
    kinds = ["start"]
    # A last turn of the assistant's would be continued on /v1/messages.
    while len(kinds) <= length or kinds[-1] == "assistant":
        kinds.append(random.choice(any_kind if random.random() < oddness else usual[kinds[-1]]))
    return [turn(kind) for kind in kinds[1:]]


def with_names(turns, random):
    """A few speakers share each role, and some turns have no name."""
    names = [f"{random.choice('ABC')}_the_{turn.role}" for turn in turns]
    return [
        replace(turn, name=name) if random.random() < 0.7 else turn
        for turn, name in zip(turns, names, strict=True)
    ]


def calls_of(turns):
    return [call for turn in turns for call in turn.calls]


def texts_of(turns):
    """All that must be in the prompt."""
    texts = [text for turn in turns for text in (turn.text, turn.name)]
    for call in calls_of(turns):
        texts += [call.value, call.result, call.description]
    return [text for text in texts if text]


def functions_of(turns):
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    return [
        {"name": call.name, "description": call.description, "parameters": parameters}
        for call in calls_of(turns)
        if call.description
    ]


def chat_body(turns):
    sent = []
    for turn in turns:
        message = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.thought:
            message["reasoning_content"] = turn.thought
        if turn.calls:
            message["content"] = turn.text or None
            message["tool_calls"] = [_chat_call(call, json.dumps) for call in turn.calls]
        sent += [message, *map(_chat_result, turn.answered)]
    tools = [{"type": "function", "function": function} for function in functions_of(turns)]
    return {"messages": sent, "tools": tools, "tool_choice": "required" if tools else "none"}


def transformers_messages(turns, no_text, developer):
    """`no_text` has the fields of a turn of calls without words, and `developer` is that role."""
    sent = []
    for turn in turns:
        message = {"role": developer if turn.role == "developer" else turn.role}
        message |= no_text if turn.calls and not turn.text else {"content": turn.text}
        if turn.thought:
            message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], turn.thought)
        if turn.calls:
            message["tool_calls"] = [_chat_call(call, dict) for call in turn.calls]
        sent += [message, *map(_chat_result, turn.calls)]
    return sent


def responses_body(turns):
    items = []
    for turn in turns:
        if turn.thought:
            content = [{"type": "reasoning_text", "text": turn.thought}]
            items.append({"type": "reasoning", "summary": [], "content": content})
        if turn.text or not turn.calls:
            items.append({"role": turn.role, "content": turn.text})
        for call in turn.calls:
            function = _chat_call(call, json.dumps)["function"]
            items.append({"type": "function_call", "call_id": call.id, **function})
        for call in turn.answered:
            result = {"call_id": call.id, "output": call.result}
            items.append({"type": "function_call_output", **result})
    tools = [{"type": "function", **function} for function in functions_of(turns)]
    return {
        "dialect": responses.DIALECT,
        "input": items,
        "tools": tools,
        "tool_choice": "required" if tools else "none",
    }


def responses_can_say(turns):
    """A thought or a call that follows the assistant's text is a piece of the same answer there."""
    return not any(
        first.role == "assistant" and not first.calls and (then.thought or not then.text)
        for first, then in pairwise(turns)
    )


def messages_body(turns):
    sent = []
    for turn in turns:
        blocks = [{"type": "thinking", "thinking": turn.thought}] if turn.thought else []
        if turn.text:
            blocks.append({"type": "text", "text": turn.text})
        for call in turn.calls:
            use = {"id": call.id, "name": call.name, "input": {"text": call.value}}
            blocks.append({"type": "tool_use", **use})
        sent.append({"role": turn.role, "content": blocks})
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": call.result}
            for call in turn.answered
        ]
        if results:
            sent.append({"role": "user", "content": results})
    tools = [
        {"name": each["name"], "description": each["description"]}
        | {"input_schema": each["parameters"]}
        for each in functions_of(turns)
    ]
    body = {"messages": sent, "tools": tools, "tool_choice": {"type": "any" if tools else "none"}}
    return {"dialect": messages.DIALECT, **body}


def _chat_call(call, encode):
    function = {"name": call.name, "arguments": encode({"text": call.value})}
    return {"id": call.id, "type": "function", "function": function}


def _chat_result(call):
    return {"role": "tool", "tool_call_id": call.id, "content": call.result}
