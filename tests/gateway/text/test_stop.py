import time

from hypothesis import given
from hypothesis import strategies as st

from gateway.text.stop import StopStrings
from tests.gateway.text.splits import seeded, split

STOPS = st.lists(st.text("ab", min_size=1, max_size=5), max_size=3)
PIECES = split(st.text("abc", max_size=24))


def matcher_of(stops, tokens=(0,), *, include=False, min_tokens=0):
    return StopStrings(stops, None, tokens, include=include, min_tokens=min_tokens)


def first_match(text, stops, after=0):
    for end in range(after + 1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(found, key=len)
    return len(text), None


@seeded(200)
@given(PIECES, STOPS, st.booleans(), st.integers(0, 3))
def test_any_split_is_cut_at_the_first_armed_match(pieces, stops, include, unarmed):
    tokens = []
    matcher = matcher_of(stops, tokens, include=include, min_tokens=unarmed)
    shown = ""
    for piece in pieces:
        tokens.append(piece)
        shown += matcher.push(piece)
    text = "".join(pieces)
    end, stop = first_match(text, stops, after=len("".join(pieces[:unarmed])))
    assert matcher.matched == stop
    assert shown + matcher.flush() == text[: end if include else end - len(stop or "")]


@seeded(100)
@given(PIECES, STOPS)
def test_only_what_could_become_a_stop_is_held_back(pieces, stops):
    matcher = matcher_of(stops, min_tokens=1)
    text = shown = ""
    for piece in pieces:
        text += piece
        shown += matcher.push(piece)
        held = max(
            (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0
        )
        assert shown == text[: len(text) - held]


def test_an_empty_stop_string_stops_nothing():
    matcher = matcher_of([""])
    assert (matcher.push("abc"), matcher.matched) == ("abc", None)


def test_a_long_stop_string_takes_linear_time():
    started = time.process_time()
    matcher = matcher_of(["a" * 30_000 + "b", "a" * 20_000_000])
    shown = "".join(matcher.push("aaa") for _ in range(20_000)) + matcher.push("b")
    assert shown == "a" * 30_000
    assert time.process_time() - started < 2
