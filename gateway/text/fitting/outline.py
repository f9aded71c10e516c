"""A conversation's outline: the kinds of its turns, without their texts.

Whether a template shows a text depends on where the text stands, and hardly on what it says. So a
short stand-in with the same outline, whose every text is a numbered mark, tells what it would lose.
"""

import functools
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from gateway.text.chat_template import CONTINUES_HERE
from gateway.text.fitting.names import is_named
from gateway.text.fitting.pairing import results_behind
from gateway.text.fitting.past_thoughts import PastThoughts
from gateway.text.fitting.rewrites import thought_fields
from gateway.text.template_samples import Message, tool_call

_FIRST_NUMBER = 730_194_000_000
_MARK = re.compile(r"~\d+~|730194\d{6}")
# An outline of at most this many turns is not worth shortening.
_SHORT = 8


class Marks:
    """Texts that must all be in a prompt. No filter of a template changes them."""

    def __init__(self) -> None:
        self._made: dict[str, str] = {}  # each with the text that it takes the place of

    def new(self) -> str:
        mark = f"~{len(self._made)}~"
        self._made[mark] = ""
        return mark

    def new_number(self, replaced: str) -> int:
        """For a place where a template would treat a string differently."""
        number = _FIRST_NUMBER + len(self._made)
        self._made[str(number)] = replaced
        return number

    def are_in(self, text: str) -> bool:
        return bool(text) and self._made.keys() <= set(_MARK.findall(text))

    def removed_from(self, text: str) -> str:
        return _MARK.sub(lambda mark: self._made.get(mark[0], mark[0]), text)


class CallKind(NamedTuple):
    has_object: bool  # as its arguments
    has_result: bool
    result_has_text: bool


class TurnKind(NamedTuple):
    """A turn, and the results of its calls."""

    role: str
    has_text: bool
    # The role of the last turn of the user's or the assistant's that has no calls. Some templates
    # want those to alternate.
    last_speaker: str
    has_name: bool = False
    has_thought: bool = False
    thought_in_text: str = ""  # a stand-in for one that begins its text
    # A thought's tags in a text that must be kept whole. The first is "" if words precede them.
    tags: tuple[str, ...] = ()
    calls: tuple[CallKind, ...] = ()


Outline = tuple[TurnKind, ...]


class _Step(NamedTuple):
    """As much of a turn's kind as bears on which turns may stand beside it."""

    role: str  # or "calls"
    last_speaker: str
    is_complete: bool  # its last call has a result, or else it has a text
    # Templates treat past turns differently.
    precedes_question: bool
    precedes_answer: bool


_ANSWERED = CallKind(has_object=True, has_result=True, result_has_text=True)
# What agents send, with all that templates commonly object to.
AGENTS_OUTLINE: Outline = (
    TurnKind("system", True, ""),
    TurnKind("system", True, ""),
    TurnKind("user", True, ""),
    TurnKind("user", True, "user"),
    TurnKind("assistant", True, "user", has_thought=True, calls=(_ANSWERED, _ANSWERED)),
    TurnKind("assistant", True, "user"),
    TurnKind("user", True, "assistant"),
    TurnKind("assistant", True, "user", has_thought=True, calls=(_ANSWERED,)),
    TurnKind("system", True, "user"),
    TurnKind("user", True, "user"),
)

_kind = functools.lru_cache(1024)(TurnKind)  # several times faster than making one


def outline_of(turns: list[Message], past_thoughts: PastThoughts) -> Outline:
    """The turns must be paired."""
    kinds = []
    speaker = ""
    place = 0
    while place < len(turns):
        turn = turns[place]
        place += 1
        role = turn["role"]
        has_text = bool(turn.get("content"))
        has_name = "name" in turn and role != "tool" and is_named(turn)
        if role != "assistant":
            kinds.append(_kind(role, has_text, speaker, has_name))
            speaker = role if role == "user" else speaker
            continue
        calls: tuple[CallKind, ...] = ()
        if "tool_calls" in turn:
            results = results_behind(turns, place - 1)
            place += len(results)
            calls = _call_kinds(turn, results)
        has_thought = "reasoning_content" in turn
        thought_in_text, tags = past_thoughts.outline(turn) if has_text else ("", ())
        kind = _kind(role, has_text, speaker, has_name, has_thought, thought_in_text, tags, calls)
        kinds.append(kind)
        speaker = speaker if calls else role
    return tuple(kinds)


def _call_kinds(turn: Message, results: list[Message]) -> tuple[CallKind, ...]:
    """Each kind once, but two calls if there are several."""
    kinds = []
    for place, call in enumerate(turn["tool_calls"]):
        has_object = isinstance(call["function"]["arguments"], dict)
        has_result = place < len(results)
        result_has_text = has_result and bool(results[place]["content"])
        kinds.append(CallKind(has_object, has_result, result_has_text))
    distinct = tuple(dict.fromkeys(kinds))
    return distinct if len(distinct) > 1 else tuple(kinds[:2])


def shortened(kinds: Outline) -> Outline:
    """Leaves out stretches that bring nothing new, without making new neighbours.

    So a conversation that goes on as it began keeps its outline.
    """
    if len(kinds) <= _SHORT:
        return kinds
    steps = _steps_of(kinds)
    needed = _needed_places(kinds, steps)
    first_kinds = dict(zip(reversed(steps), reversed(kinds), strict=True))
    kept = [kinds[0]]
    for start, end in pairwise(sorted(needed)):
        _, *between = _without_circles(steps[start:end])
        # Any turn with the same step would do. The first stays the same as a conversation grows.
        kept += [first_kinds[step] for step in between]
        kept.append(kinds[end])
    return tuple(kept)


def _without_circles(steps: list[_Step]) -> list[_Step]:
    """Where a step comes again, all since its first time is left out."""
    path: list[_Step] = []
    for step in steps:
        if step in path:
            del path[path.index(step) :]
        path.append(step)
    return path


def _steps_of(kinds: Outline) -> list[_Step]:
    last_places = {kind.role: place for place, kind in enumerate(kinds) if not kind.calls}
    last_question = last_places.get("user", 0)
    last_answer = last_places.get("assistant", 0)
    return [
        _Step(
            role="calls" if kind.calls else kind.role,
            last_speaker=kind.last_speaker,
            is_complete=kind.calls[-1].has_result if kind.calls else kind.has_text,
            precedes_question=place < last_question,
            precedes_answer=place < last_answer,
        )
        for place, kind in enumerate(kinds)
    ]


def _needed_places(kinds: Outline, steps: list[_Step]) -> set[int]:
    """Both ends, and the turns that bring a new kind or a new pair of neighbours."""
    needed = {0, len(kinds) - 1}
    neighbours = set()
    counts: Counter[tuple[TurnKind, _Step]] = Counter()
    for place, pair in enumerate(pairwise(steps), 1):
        kind = (kinds[place], steps[place])
        counts[kind] += 1
        # Twice, since some templates treat the first turn of a kind unlike the others.
        if pair not in neighbours or counts[kind] <= 2:
            neighbours.add(pair)
            needed.add(place)
    return needed


def stand_in(outline: Outline, marks: Marks, *, continues: bool) -> list[Message]:
    """A past thought is no mark, since templates drop those on purpose."""
    turns: list[Message] = []
    for place, kind in enumerate(outline):
        is_continued = continues and place == len(outline) - 1
        turn: Message = {"role": kind.role}
        if kind.has_text:
            # After a space, a tag counts as quoted.
            words = " ".join(tag + marks.new() for tag in kind.tags or ("",))
            turn["content"] = kind.thought_in_text + words
        elif not kind.calls:
            turn["content"] = ""
        if kind.has_name:
            turn["name"] = marks.new()
        if kind.has_thought:
            turn |= thought_fields(marks.new() if is_continued else "A thought.")
        turns.append(turn)
        for number, call in enumerate(kind.calls):
            id = f"stand_in_{place}_{number}"
            arguments = {"text": marks.new()} if call.has_object else marks.new()
            turn.setdefault("tool_calls", []).append(tool_call(id, marks.new(), arguments))
            if call.has_result:
                content = marks.new() if call.result_has_text else ""
                turns.append({"role": "tool", "tool_call_id": id, "content": content})
    if continues:
        turns[-1]["content"] += CONTINUES_HERE
    return turns
