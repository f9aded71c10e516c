"""Puts each result behind its call, since most templates pair the two by their order alone."""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

from gateway.text.template_samples import Message

_RESULT_LABEL = "The tool's result: "
# Stands for a missing result, where the next call's would otherwise take its place.
_NO_RESULT = "(no result)"


@dataclass(slots=True)
class _Round:
    """A turn that is no result, and the results that belong behind it."""

    turn: Message
    results: dict[int, Message] = field(default_factory=dict)  # by their calls' places
    unmatched: list[Message] = field(default_factory=list)  # which came here, and name no open call


def paired(turns: list[Message]) -> list[Message]:
    """Afterwards a turn's results follow it in the order of its calls, and no two ids are alike."""
    ordered: list[Message] = []
    used_ids: set[str] = set()
    follows_calls = False
    rounds = _rounds(turns)
    issued_ids = {call.get("id") for turn in turns for call in turn.get("tool_calls", ())}
    for round in rounds:
        strays = _match_by_order(round, issued_ids)
        if "tool_calls" in round.turn:
            ordered += _call_and_results(round, used_ids)
        elif round.turn:
            ordered.append(round.turn)
        if round.turn.get("role") == "assistant":
            follows_calls = "tool_calls" in round.turn
        # A template would take these for the results of the last calls.
        ordered += map(result_as_text, strays) if follows_calls else strays
    return ordered


def results_behind(turns: list[Message], place: int) -> list[Message]:
    """In paired turns, the results of the calls in `turns[place]`."""
    behind = turns[place + 1 : place + 1 + len(turns[place].get("tool_calls", ()))]
    return list(takewhile(lambda turn: turn["role"] == "tool", behind))


def result_as_text(result: Message) -> Message:
    return {"role": "user", "content": _RESULT_LABEL + result["content"]}


def _rounds(turns: list[Message]) -> list[_Round]:
    rounds = [_Round({})]  # for results that come first
    waiting: dict[str, deque[tuple[_Round, int]]] = {}
    for turn in turns:
        if turn["role"] == "tool":
            if calls := waiting.get(turn.get("tool_call_id", "")):
                round, place = calls.popleft()
                round.results[place] = turn
            else:
                rounds[-1].unmatched.append(turn)
            continue
        rounds.append(_Round(turn))
        issued: dict[str, deque[tuple[_Round, int]]] = {}
        for place, call in enumerate(turn.get("tool_calls", ())):
            if call.get("id"):
                issued.setdefault(call["id"], deque()).append((rounds[-1], place))
        waiting |= issued  # some clients number each turn's calls afresh
    return rounds


def _match_by_order(round: _Round, issued_ids: set[str | None]) -> list[Message]:
    """Results whose ids say nothing answer the calls that are left. Returns those left over."""
    places = range(len(round.turn.get("tool_calls", ())))
    unanswered = deque(place for place in places if place not in round.results)
    strays = []
    for result in round.unmatched:
        id = result.get("tool_call_id")
        if unanswered and not (id and id in issued_ids):
            round.results[unanswered.popleft()] = result
        else:
            strays.append(result)
    return strays


def _call_and_results(round: _Round, used_ids: set[str]) -> list[Message]:
    """Some templates look a result's call up by its id, in the whole conversation."""
    calls = []
    for call in round.turn["tool_calls"]:
        id = call.get("id")
        while not id or id in used_ids:
            id = f"{id or 'call'}_{len(used_ids)}"
        used_ids.add(id)
        calls.append(call | {"id": id})
    results = [
        round.results.get(place, {"role": "tool", "content": _NO_RESULT})
        | {"tool_call_id": calls[place]["id"]}
        for place in range(max(round.results, default=-1) + 1)
    ]
    return [round.turn | {"tool_calls": calls}, *results]
