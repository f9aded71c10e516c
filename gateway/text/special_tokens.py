"""Tells a chat template's special tokens from the same characters typed by a caller.

Each special token in the template's own text gets a secret mark in front of it before rendering,
and only marked ones are tokenised as special. Callers' strings are never touched, so the template
sees them as they are, and however it cuts and joins them they can't make a special token.
"""

import re
import secrets
from collections.abc import Collection

_ROLE_TOKEN = re.compile(r"(.+?)(?:system|developer|user|assistant|tool)\W*", re.IGNORECASE)


class SpecialTokenGuard:
    def __init__(self, special_tokens: Collection[str]) -> None:
        # A template may pass the mark through filters such as `upper`, `trim` and `tojson`. It is
        # made of digits, which none of them changes.
        self.mark = f"{secrets.randbelow(10**24):024}"
        # One token can be the start of another, so the longest are always tried first.
        self._tokens = sorted(special_tokens, key=len, reverse=True)
        self._token_set = frozenset(special_tokens)
        self._lengths = sorted({len(token) for token in special_tokens}, reverse=True)
        self._role_prefixes = sorted(_role_prefixes(special_tokens), key=len, reverse=True)

    def add_marks(self, trusted: str) -> str:
        """Mark the special tokens in a string that came with the model."""
        patterns = [re.escape(token) for token in self._tokens if token in trusted]
        # Some templates build a role's token from pieces, as in '<|' + role + '|>', so the whole
        # token appears nowhere in them. A string that ends with the first piece is marked there.
        for prefix in self._role_prefixes:
            if trusted.endswith(prefix):
                patterns.append(re.escape(prefix) + r"\Z")
        if not patterns:
            return trusted
        return re.sub("|".join(patterns), lambda match: self.mark + match[0], trusted)

    def remove_marks(self, text: str) -> str:
        return text.replace(self.mark, "")

    def drop_stray_marks(self, rendered: str) -> tuple[str, list[str]]:
        """The text without the marks that precede no special token, and the tokens still marked."""
        first, *pieces = rendered.split(self.mark)
        kept = [first]
        tokens = []
        for piece in pieces:
            for length in self._lengths:
                start = piece[:length]
                if start in self._token_set:
                    kept.append(self.mark)
                    tokens.append(start)
                    break
            kept.append(piece)
        return "".join(kept), tokens


def _role_prefixes(special_tokens: Collection[str]) -> set[str]:
    """What comes before the role in tokens such as `<|user|>`."""
    matches = [_ROLE_TOKEN.fullmatch(token) for token in special_tokens]
    return {match[1] for match in matches if match}
