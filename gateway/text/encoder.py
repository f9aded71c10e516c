"""From text to token ids, within a limit."""

from tokenizers import AddedToken, Tokenizer

from gateway.text.errors import TextError, TooLong
from gateway.text.special_tokens import SpecialTokenGuard

_CHUNK_CHARS = 32_768
# Cutting a text changes only the tokens next to the cut, and adds fewer than this many.
_TOKENS_PER_CUT = 64
# A text with at most this many characters per allowed token is cheap enough to encode at once.
_USUAL_CHARS_PER_TOKEN = 5


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, special_ids: dict[str, int], marks: SpecialTokenGuard
    ) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._special = frozenset(special_ids.values())
        self._marks = marks
        pieces = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
        self.longest_token = max(map(len, filter(None, pieces)))
        self._prefix, self._suffix = _surrounding_ids(tokenizer)
        self._marked_tokenizer, self._real_ids = _marked_twin(tokenizer, self._special, marks.mark)

    def encode(self, text: str, *, add_special_tokens: bool, limit: int | None) -> list[int]:
        """Encode a text in which every special token counts as one."""
        return self._finish(self._encode_within(text, limit), add_special_tokens, limit)

    def encode_marked(self, text: str, *, add_special_tokens: bool, limit: int | None) -> list[int]:
        """Encode a text in which only the marked special tokens count, and the rest are plain text."""
        text, marked = self._marks.settle(text)
        ids = self._encode_within(self._marks.remove(text), limit)
        if [token for token in ids if token in self._special] != [
            self._special_ids[t] for t in marked
        ]:
            # One pass over the whole text, since SentencePiece would put a space before each part of it.
            twin_ids = _ids(self._marked_tokenizer, text)
            ids = [real for token in twin_ids for real in self._real_ids.get(token, (token,))]
        return self._finish(ids, add_special_tokens, limit)

    def _encode_within(self, text: str, limit: int | None) -> list[int]:
        # Encoding takes over a hundred bytes per character, so a long text is first counted in chunks.
        if limit is not None and len(text) > max(_CHUNK_CHARS, limit * _USUAL_CHARS_PER_TOKEN):
            if len(text) > limit * self.longest_token:
                raise TooLong(limit)
            at_least = 0
            for start in range(0, len(text), _CHUNK_CHARS):
                at_least += (
                    len(_ids(self._tokenizer, text[start : start + _CHUNK_CHARS])) - _TOKENS_PER_CUT
                )
                if at_least > limit:
                    raise TooLong(limit)
        return _ids(self._tokenizer, text)

    def _finish(self, ids: list[int], add_special_tokens: bool, limit: int | None) -> list[int]:
        if add_special_tokens:
            has_prefix = ids[: len(self._prefix)] == self._prefix
            ids = (ids if has_prefix else self._prefix + ids) + self._suffix
        if limit is not None and len(ids) > limit:
            raise TooLong(limit)
        return ids


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        # Unlike `encode`, this releases the GIL. A batch of one runs on the calling thread.
        return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    except (TypeError, UnicodeError) as error:
        raise TextError(
            "The text is not valid Unicode: it has half of a surrogate pair."
        ) from error


def _surrounding_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before and after a text, such as BOS."""
    sample = tokenizer.encode("a", add_special_tokens=True)
    text = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: text[0]], sample.ids[text[-1] + 1 :]) if text else (sample.ids, [])


def _marked_twin(
    tokenizer: Tokenizer, special: frozenset[int], mark: str
) -> tuple[Tokenizer, dict[int, list[int]]]:
    """A tokenizer that knows special tokens only behind the mark, and the real ids of those it renumbers."""
    model = tokenizer.model  # shared, not copied
    twin = Tokenizer(model)
    twin.normalizer = tokenizer.normalizer
    twin.pre_tokenizer = tokenizer.pre_tokenizer
    added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
    # A vocabulary can also hold a special token as an ordinary piece. Then it is spelled out.
    real_ids = {
        token: [piece.id for char in added[token].content for piece in model.tokenize(char)]
        for token in special
        if model.id_to_token(token) is not None
        and added[token].content != getattr(model, "unk_token", None)
    }
    for token in special:
        old = added[token]
        added[token] = AddedToken(
            mark + old.content, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
        )
    twin.add_tokens(list(added.values()))
    for token, new in added.items():
        if (twin_id := twin.token_to_id(new.content)) is not None:
            real_ids[twin_id] = [token]
    return twin, real_ids
