"""The ids of texts and of pairs of texts, for a model that embeds or classifies.

They are those that transformers' tokenizer gives with `truncation="longest_first"`. It isn't asked
to cut or to pair them: its limit is shared by every thread, and it would encode a query again for
each document.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tokenizers import Tokenizer

from gateway.text.errors import TextError
from gateway.text.interruption import stop_if_asked

Side = Literal["left", "right"]  # from which tokens are dropped

# Encoding takes over a hundred bytes of memory per character, so it goes in pieces of this size.
_BATCH_CHARS = 32_768
_MOST_CHARS_READ = 1 << 21
_USUAL_CHARS_PER_TOKEN = 5
# Cutting a text changes only the tokens next to the cut, and fewer than this many.
_TOKENS_PER_CUT = 128


class Encoded(NamedTuple):
    """A text's own tokens, with no special ones added."""

    ids: list[int]  # no more than were asked for
    length: int  # of the whole text
    is_estimate: bool = False  # a text that is far too long isn't read to its end


class Frame(NamedTuple):
    """The special tokens around a text, or around and between a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many tokens of a pair have the type 0, besides the first text's. None if all have it.
    of_first_type: int | None = None

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: Sequence[int] = ()) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def second_start(self, first: int, second: int) -> int:
        """Where type 1 begins in a pair of these lengths, or 0 if no token has it."""
        if self.of_first_type is None or self.of_first_type == self.size + second:
            return 0
        return self.of_first_type + first

    def is_around(self, ids: list[int]) -> bool:
        begins = ids[: len(self.before)] == self.before
        return begins and len(ids) >= self.size and ids[len(ids) - len(self.after) :] == self.after


class InputEncoder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _pair_frames(self) -> dict[bool, Frame]:
        return {special: self._find_pair_frame(special) for special in (False, True)}

    def pair_frame(self, *, add_special_tokens: bool) -> Frame:
        return self._pair_frames[add_special_tokens]

    def encode_each(self, texts: Sequence[str], most: int, side: Side) -> Iterator[Encoded]:
        """Each is encoded little before it is asked for, so a refusal wastes little work."""
        done = 0
        for batch in _batches(texts):
            if len(batch[0]) > _BATCH_CHARS:
                yield self._encode_long(done, batch[0], most, side)
            else:
                yield from (Encoded(cut(ids, most, side), len(ids)) for ids in self._ids_of(batch))
            done += len(batch)

    def shortened(self, text: str, most: int, side: Side) -> str:
        """The text of its first or last so many tokens."""
        if len(text.encode()) < most:
            return text
        part, _ = self._enough_of(text, most, side)
        offsets = self._tokenizer.encode_batch([part], add_special_tokens=False)[0].offsets
        if len(offsets) <= most:
            return part
        return part[offsets[-most][0] :] if side == "left" else part[: offsets[most - 1][1]]

    def _encode_long(self, index: int, text: str, most: int, side: Side) -> Encoded:
        try:
            part, ids = self._enough_of(text, most, side)
        except TextError as error:
            raise TextError(f"item {index}: {error.message}") from None
        length = len(ids) * len(text) // len(part)
        return Encoded(cut(ids, most, side), length, is_estimate=len(part) < len(text))

    def _enough_of(self, text: str, most: int, side: Side) -> tuple[str, list[int]]:
        """The text's start or end, with all of the tokens that will be kept, and its ids."""
        chars = max(_BATCH_CHARS, min(most * _USUAL_CHARS_PER_TOKEN, _MOST_CHARS_READ))
        while True:
            part = text[-chars:] if side == "left" else text[:chars]
            (ids,) = self._ids_of([part])
            if len(part) == len(text) or len(ids) >= most + _TOKENS_PER_CUT:
                return part, ids
            if chars >= _MOST_CHARS_READ:
                raise TextError(
                    f"only {_MOST_CHARS_READ} characters of a text are read, and here those have "
                    "too few tokens to cut it after them; shorten it"
                )
            chars = min(2 * chars, _MOST_CHARS_READ)

    def _ids_of(self, texts: list[str]) -> list[list[int]]:
        stop_if_asked()
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _find_pair_frame(self, add_special_tokens: bool) -> Frame:
        sample = self._tokenizer.encode("a", "a", add_special_tokens=add_special_tokens)
        ids = sample.ids
        own = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        first, second = own[: len(own) // 2], own[len(own) // 2 :]
        return Frame(
            before=ids[: first[0]],
            between=ids[first[-1] + 1 : second[0]],
            after=ids[second[-1] + 1 :],
            of_first_type=sample.type_ids.index(1) - len(first) if 1 in sample.type_ids else None,
        )


def cut(ids: list[int], most: int, side: Side) -> list[int]:
    if len(ids) <= most:
        return ids
    return ids[len(ids) - most :] if side == "left" else ids[:most]


def share_out(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens two texts of these lengths keep. The longer gives way first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """A text that is longer than a batch is alone in its own."""
    batch: list[str] = []
    chars = 0
    for text in texts:
        if batch and chars + len(text) > _BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
        batch.append(text)
        chars += len(text)
    if batch:
        yield batch
