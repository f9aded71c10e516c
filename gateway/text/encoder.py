"""From text to token ids, within a limit."""

from tokenizers import AddedToken, Tokenizer

from gateway.text.errors import TextError, TooLong
from gateway.text.interruption import stop_if_asked
from gateway.text.special_tokens import SpecialTokenGuard

# Setting up a batch costs more than it saves on a text this short.
_SHORT_CHARS = 32
_CHUNK_CHARS = 32_768
# Cutting a text changes only the tokens next to the cut, and adds fewer than this many.
_TOKENS_PER_CUT = 64
# A text with at most this many characters per allowed token is cheap enough to encode at once.
_USUAL_CHARS_PER_TOKEN = 5


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, special_ids: dict[str, int], token_guard: SpecialTokenGuard
    ) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._special = frozenset(special_ids.values())
        self._token_guard = token_guard
        pieces = map(tokenizer.id_to_token, range(tokenizer.get_vocab_size()))
        self.longest_token = max(len(piece) for piece in pieces if piece)
        self.prefix, self.suffix = _surrounding_ids(tokenizer)
        self._twin, self._real_ids = _marked_twin(tokenizer, self._special, token_guard.mark)

    def encode(self, text: str, *, add_special_tokens: bool, limit: int | None) -> list[int]:
        """A raw prompt's ids. The text of a special token is that token."""
        return self._finish(self._encode_within(text, limit), add_special_tokens, limit)

    def encode_marked(self, text: str, *, add_special_tokens: bool, limit: int | None) -> list[int]:
        """Encode a text in which only marked special tokens count, and the rest are plain text."""
        text, marked_tokens = self._token_guard.drop_stray_marks(text)
        ids = self._encode_within(self._token_guard.remove_marks(text), limit)
        found = [token for token in ids if token in self._special]
        expected = [self._special_ids[token] for token in marked_tokens]
        if found != expected:
            ids = self._encode_with_twin(text)
        return self._finish(ids, add_special_tokens, limit)

    def _encode_with_twin(self, marked_text: str) -> list[int]:
        """For a text in which a caller has typed a special token.

        Encoding the runs between the marks one by one would go wrong, because SentencePiece puts a
        space before each text that it is given. The twin tokenizer takes the whole text at once.
        """
        ids: list[int] = []
        for twin_id in _ids(self._twin, marked_text):
            ids += self._real_ids.get(twin_id, (twin_id,))
        return ids

    def _encode_within(self, text: str, limit: int | None) -> list[int]:
        if limit is not None and len(text) > max(_CHUNK_CHARS, limit * _USUAL_CHARS_PER_TOKEN):
            self._refuse_if_surely_too_long(text, limit)
        return _ids(self._tokenizer, text)

    def _refuse_if_surely_too_long(self, text: str, limit: int) -> None:
        """Counts in chunks, because encoding takes over a hundred bytes of memory per character."""
        cannot_fit = len(text) > limit * self.longest_token
        at_least = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            at_least += len(_ids(self._tokenizer, chunk)) - _TOKENS_PER_CUT
            if at_least > limit or cannot_fit:
                estimate = at_least * len(text) // (start + len(chunk))
                raise TooLong(limit, f"about {max(estimate, limit + 1)}")

    def _finish(self, ids: list[int], add_special_tokens: bool, limit: int | None) -> list[int]:
        if add_special_tokens:
            # A chat template may have written the prefix already, and it must not appear twice.
            if ids[: len(self.prefix)] != self.prefix:
                ids = self.prefix + ids
            ids = ids + self.suffix
        if limit is not None and len(ids) > limit:
            raise TooLong(limit, str(len(ids)))
        return ids


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    stop_if_asked()
    try:
        if len(text) <= _SHORT_CHARS:
            return tokenizer.encode(text, add_special_tokens=False).ids
        # `encode` holds the GIL, so a long prompt would stall every other thread. This releases it,
        # and a batch of one still runs on the calling thread.
        return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    except (TypeError, UnicodeError) as error:
        message = "The text is not valid Unicode: it has half of a surrogate pair."
        raise TextError(message) from error


def _surrounding_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before and after a text, such as BOS."""
    sample = tokenizer.encode("a", add_special_tokens=True)
    # The tokens that were added belong to no input sequence.
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    if not own:
        return sample.ids, []
    prefix = sample.ids[: own[0]]
    suffix = sample.ids[own[-1] + 1 :]
    return prefix, suffix


def _marked_twin(
    tokenizer: Tokenizer, special: frozenset[int], mark: str
) -> tuple[Tokenizer, dict[int, list[int]]]:
    """A tokenizer that takes a special token's text for that token only after the mark.

    Some of its ids differ from the real ones. The dictionary gives the real ids for each of those.
    """
    model = tokenizer.model  # shared, not copied
    twin = Tokenizer(model)
    twin.normalizer = tokenizer.normalizer
    twin.pre_tokenizer = tokenizer.pre_tokenizer
    added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
    unknown_token = getattr(model, "unk_token", None)

    real_ids: dict[int, list[int]] = {}
    for token in special:
        original = added[token]
        # A vocabulary can also hold a special token as an ordinary piece, which a caller's text
        # could then still produce. Such a piece is replaced by its single characters.
        if model.id_to_token(token) is not None and original.content != unknown_token:
            real_ids[token] = []
            for char in original.content:
                real_ids[token] += [piece.id for piece in model.tokenize(char)]
        added[token] = AddedToken(
            mark + original.content,
            lstrip=original.lstrip,
            rstrip=original.rstrip,
            normalized=False,
        )

    twin.add_tokens(list(added.values()))
    for token, added_token in added.items():
        twin_id = twin.token_to_id(added_token.content)
        if twin_id is not None:
            real_ids[twin_id] = [token]
    return twin, real_ids
