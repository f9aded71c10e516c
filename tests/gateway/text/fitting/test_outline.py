from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gateway.text.fitting.outline import outline_of, shortened
from gateway.text.fitting.past_thoughts import PastThoughts
from tests.gateway.text.splits import seeded

NO_THOUGHTS = PastThoughts(None, opened_by_prompt=False)


def outline(roles):
    return shortened(outline_of([{"role": role, "content": "text"} for role in roles], NO_THOUGHTS))


@seeded(60)
@given(st.lists(st.sampled_from(["system", "user", "assistant"]), min_size=2, max_size=40))
def test_a_shortened_outline_has_the_same_ends_and_the_same_neighbours(roles):
    kept = [kind.role for kind in outline(roles)]
    assert (kept[:2], kept[-1]) == (roles[:2], roles[-1])
    assert set(pairwise(kept)) == set(pairwise(roles))


def test_an_outline_stops_growing_with_its_conversation():
    assert outline(["user", "assistant"] * 10) == outline(["user", "assistant"] * 1000)
