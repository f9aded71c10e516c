"""The ways to say the same conversation more plainly. None loses a text, or changes its argument.

Together they leave only texts of the user's and the assistant's, in alternation, which every chat
template shows. They take paired turns.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, takewhile

from gateway.text.chat_template import TAG_BREAK
from gateway.text.fitting.call_text import CallWriter
from gateway.text.fitting.pairing import result_as_text, results_behind
from gateway.text.fitting.past_thoughts import PastThoughts, is_continued
from gateway.text.template_samples import Message

Rewrite = Callable[[list[Message]], Iterable[Message]]

_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ
_SYSTEM_ROLES = ("system", "developer")
_TAG_START = re.compile(r"<(?=[^<>\s]{3,40}>)")
_SHORT_ID_LENGTH = 9


def all_rewrites(
    writer: CallWriter, thought_tags: tuple[str, str], past_thoughts: PastThoughts
) -> tuple[Rewrite, ...]:
    """In the order in which they apply. The earlier one stands, the harder it is avoided."""
    return (
        _each(partial(calls_as_text, writer)),
        results_as_text,
        all_system_turns_as_text,
        later_system_turns_as_text,
        stray_results_as_text,
        words_before_calls_apart,
        words_before_past_calls_apart,
        _each(words_before_calls_in_thought),
        one_call_per_turn,
        _each(partial(continued_thought_in_text, *thought_tags)),
        opening_system_turns_joined,
        neighbours_joined,
        user_first,
        alternating_around_calls,
        _each(partial(quoted_tags_hidden, past_thoughts)),
        _each(arguments_as_objects),
        _each(short_ids),
        _each(space_for_no_text),
        _each(empty_text_beside_calls),
    )


def rewritten(turns: list[Message], rewrites: Iterable[Rewrite]) -> list[Message]:
    for rewrite in rewrites:
        turns = list(rewrite(turns))
    return turns


def thought_fields(thought: str) -> dict[str, str]:
    return dict.fromkeys(_THOUGHT_KEYS, thought)


def _each(rewrite: Callable[[Message], Message]) -> Rewrite:
    return partial(map, rewrite)


def _without(turn: Message, *keys: str) -> Message:
    return {key: value for key, value in turn.items() if key not in keys}


# Roles that a template has no place for


def calls_as_text(writer: CallWriter, turn: Message) -> Message:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in arguments_as_objects(turn)["tool_calls"]]
    calls = [(function["name"], function["arguments"]) for function in functions]
    words = turn.get("content")
    # An argument may quote a tag at which the template cuts texts.
    text = _hidden(writer.write(calls, follows_words=bool(words)))
    return _without(turn, "tool_calls") | {"content": f"{words}\n{text}" if words else text}


def results_as_text(turns: list[Message]) -> Iterator[Message]:
    return _as_the_users(turns, lambda turn: turn["role"] == "tool")


def stray_results_as_text(turns: list[Message]) -> Iterator[Message]:
    answers = {id(each) for place in range(len(turns)) for each in results_behind(turns, place)}
    return _as_the_users(turns, lambda turn: turn["role"] == "tool" and id(turn) not in answers)


def all_system_turns_as_text(turns: list[Message]) -> Iterator[Message]:
    return _as_the_users(turns, _is_system)


def later_system_turns_as_text(turns: list[Message]) -> list[Message]:
    opening = list(takewhile(_is_system, turns))
    return [*opening, *_as_the_users(turns[len(opening) :], _is_system)]


def _is_system(turn: Message) -> bool:
    return turn["role"] in _SYSTEM_ROLES


def _as_the_users(turns: list[Message], chosen: Callable[[Message], bool]) -> Iterator[Message]:
    """The chosen turns become the user's, and join any of the user's turns beside them."""
    for from_caller, group in groupby(turns, lambda turn: turn["role"] == "user" or chosen(turn)):
        run = list(group)
        if from_caller and any(map(chosen, run)):
            texts = [result_as_text(turn) if turn["role"] == "tool" else turn for turn in run]
            yield {"role": "user", "content": _joined(texts, "content")}
        else:
            yield from run


# Turns that hold more than a template shows


def words_before_calls_apart(turns: list[Message]) -> Iterator[Message]:
    for turn in turns:
        if "tool_calls" in turn and turn.get("content"):
            yield _without(turn, "tool_calls")
            yield _without(turn, "content", *_THOUGHT_KEYS)
        else:
            yield turn


def words_before_past_calls_apart(turns: list[Message]) -> list[Message]:
    """Only before the last answer, so that the calls since then keep their thoughts."""
    answers = [place for place, turn in enumerate(turns) if _speaker(turn) == "assistant"]
    end = answers[-1] if answers else 0
    return [*words_before_calls_apart(turns[:end]), *turns[end:]]


def words_before_calls_in_thought(turn: Message) -> Message:
    """gpt-oss's template has one place for both."""
    if not ("tool_calls" in turn and turn.get("content") and "reasoning_content" in turn):
        return turn
    thought = f"{turn['reasoning_content']}\n{turn['content']}"
    return _without(turn, "content") | thought_fields(thought)


def one_call_per_turn(turns: list[Message]) -> Iterator[Message]:
    """Each further call of a turn moves to a turn of its own, just before its result."""
    place = 0
    while place < len(turns):
        turn = turns[place]
        results = results_behind(turns, place)
        place += 1 + len(results)
        if "tool_calls" not in turn:
            yield turn
        for number, call in enumerate(turn.get("tool_calls", ())):
            yield ({"role": "assistant"} if number else turn) | {"tool_calls": [call]}
            yield from results[number : number + 1]


def continued_thought_in_text(before: str, after: str, turn: Message) -> Message:
    if not ("reasoning_content" in turn and is_continued(turn)):
        return turn
    content = before + turn["reasoning_content"] + after + turn["content"]
    return _without(turn, *_THOUGHT_KEYS) | {"content": content}


# Orders that a template refuses


def opening_system_turns_joined(turns: list[Message]) -> list[Message]:
    opening = list(takewhile(_is_system, turns))
    if len(opening) < 2:
        return turns
    return [opening[0] | {"content": _joined(opening, "content")}, *turns[len(opening) :]]


def neighbours_joined(turns: list[Message]) -> Iterator[Message]:
    for speaker, group in groupby(turns, _speaker):
        run = list(group)
        if speaker and len(run) > 1:
            thought = _joined(run, "reasoning_content")
            turn = run[0] | {"content": _joined(run, "content")}
            yield turn | thought_fields(thought) if thought else turn
        else:
            yield from run


def user_first(turns: list[Message]) -> list[Message]:
    place = len(list(takewhile(_is_system, turns)))
    if place < len(turns) and turns[place]["role"] == "user":
        return turns
    return [*turns[:place], _empty_turn("user", place), *turns[place:]]


def alternating_around_calls(turns: list[Message]) -> Iterator[Message]:
    """Where one side speaks both before and after calls, the other gets an empty turn between."""
    last_speaker = None
    follows_calls = False
    for place, turn in enumerate(turns):
        speaker = _speaker(turn)
        if speaker:
            if follows_calls and speaker == last_speaker:
                yield _empty_turn("assistant" if speaker == "user" else "user", place)
            last_speaker = speaker
        if not _is_system(turn):
            follows_calls = not speaker
        yield turn


def _speaker(turn: Message) -> str | None:
    is_speech = turn["role"] in ("user", "assistant") and "tool_calls" not in turn
    return turn["role"] if is_speech else None


def _empty_turn(role: str, place: int) -> Message:
    # Mistral Nemo's template repeats the tools before each turn that equals the user's last one.
    return {"role": role, "content": "", "place": place}


def _joined(turns: list[Message], key: str) -> str:
    return "\n\n".join(turn[key] for turn in turns if turn.get(key))


# Values that a template refuses or cuts


def tags_hidden(turn: Message) -> Message:
    """The template no longer finds any tag in the turn's texts, but the prompt has them as ever."""
    keys = [key for key in ("content", *_THOUGHT_KEYS) if key in turn]
    return turn | {key: _hidden(turn[key]) for key in keys}


def quoted_tags_hidden(past_thoughts: PastThoughts, turn: Message) -> Message:
    if turn["role"] != "assistant":
        return turn
    thought, rest = past_thoughts.split(turn)
    return turn | {"content": thought + _hidden(rest)} if thought else tags_hidden(turn)


def _hidden(text: str) -> str:
    return _TAG_START.sub(f"<{TAG_BREAK}", text)


def arguments_as_objects(turn: Message) -> Message:
    """For those that were cut off. A reply on /v1/messages has them in the same form."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        function = call["function"]
        if not isinstance(function["arguments"], dict):
            function = function | {"arguments": {"INVALID_JSON": function["arguments"]}}
        calls.append(call | {"function": function})
    return turn | {"tool_calls": calls}


def short_ids(turn: Message) -> Message:
    """Mistral's older templates take nine characters."""
    if "tool_calls" in turn:
        calls = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
        return turn | {"tool_calls": calls}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))}
    return turn


def _short_id(id: str) -> str:
    if len(id) == _SHORT_ID_LENGTH:
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]


def space_for_no_text(turn: Message) -> Message:
    """An answer that was cut off in its thought has no text, which some templates refuse."""
    is_empty = turn["role"] == "assistant" and not turn.get("content") and "tool_calls" not in turn
    return turn | {"content": " "} if is_empty else turn


def empty_text_beside_calls(turn: Message) -> Message:
    return turn if "content" in turn else turn | {"content": ""}
