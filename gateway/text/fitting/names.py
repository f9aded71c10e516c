"""Says who spoke in the turns' texts, for a template that doesn't show a turn's `name`.

A model imitates its own past turns. So the assistant's name never goes into those, but into the
user's turn before them.
"""

from gateway.text.template_samples import Message


def is_named(turn: Message) -> bool:
    """Some frameworks name a turn after its role, which the prompt shows anyway."""
    return turn.get("name") not in (None, "", turn["role"])


def names_as_text(turns: list[Message]) -> list[Message]:
    """The turns must be paired. A result keeps its name, which only repeats its call's."""
    shown: list[Message] = []
    speaker = "assistant"
    for turn in turns:
        if turn["role"] == "tool":
            shown.append(turn)
            continue
        nameless = {key: value for key, value in turn.items() if key != "name"}
        if turn["role"] == "assistant":
            # Some frameworks name an agent's answers, but not its calls.
            name = turn.get("name", speaker if "tool_calls" in turn else "assistant")
            if name != speaker:
                _announce(name, shown)
            speaker = name
        elif is_named(turn):
            nameless["content"] = f"{turn['name']}: {turn['content']}"
        shown.append(nameless)
    return shown


def _announce(name: str, turns: list[Message]) -> None:
    line = f"[Next speaker: {name}]"
    if turns and turns[-1]["role"] == "user":
        turns[-1]["content"] += f"\n\n{line}"
    else:
        turns.append({"role": "user", "content": line})
