"""Hypothesis strategies and settings for text that arrives in pieces."""

from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


def joined(fragments, max_size):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


@st.composite
def split(draw, texts):
    text = draw(texts)
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
