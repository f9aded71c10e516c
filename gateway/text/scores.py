"""Scores packed in a row. As Python objects they would take ten times the memory."""

import struct
from collections.abc import Iterator
from itertools import starmap

from tidegate.protocol.sampling import Score

_HEAD = struct.Struct("<dII")  # the logprob, the rank, and how many alternatives follow
_ALTERNATIVE = struct.Struct("<Id")  # the token and its logprob


def pack_score(score: Score) -> bytes:
    logprob, rank, alternatives = score
    head = _HEAD.pack(logprob, rank, len(alternatives))
    if not alternatives:
        return head
    return head + b"".join(starmap(_ALTERNATIVE.pack, alternatives))


def unpack_scores(packed: bytearray) -> Iterator[Score]:
    end = 0
    while end < len(packed):
        logprob, rank, count = _HEAD.unpack_from(packed, end)
        start = end + _HEAD.size
        end = start + count * _ALTERNATIVE.size
        alternatives = list(_ALTERNATIVE.iter_unpack(packed[start:end])) if count else []
        yield logprob, rank, alternatives
