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
        # Digits pass unchanged through filters such as `upper`, `trim` and `tojson`.
        self.mark = f"{secrets.randbelow(10**24):024}"
        self._tokens = sorted(special_tokens, key=len, reverse=True)
        self._token_set = frozenset(special_tokens)
        self._lengths = sorted({len(token) for token in special_tokens}, reverse=True)
        # Some templates build their role markers, as in '<|' + role + '|>'.
        openers = {match[1] for token in special_tokens if (match := _ROLE_TOKEN.fullmatch(token))}
        self._openers = sorted(openers, key=len, reverse=True)

    def add(self, trusted: str) -> str:
        """Mark the special tokens in a string that came with the model."""
        patterns = [re.escape(token) for token in self._tokens if token in trusted]
        patterns += [
            re.escape(opener) + r"\Z" for opener in self._openers if trusted.endswith(opener)
        ]
        if not patterns:
            return trusted
        return re.sub("|".join(patterns), lambda match: self.mark + match[0], trusted)

    def remove(self, text: str) -> str:
        return text.replace(self.mark, "")

    def settle(self, rendered: str) -> tuple[str, list[str]]:
        """The text without the marks that precede no special token, and the tokens that stay marked."""
        first, *pieces = rendered.split(self.mark)
        parts, tokens = [first], []
        for piece in pieces:
            for length in self._lengths:
                if piece[:length] in self._token_set:
                    parts.append(self.mark)
                    tokens.append(piece[:length])
                    break
            parts.append(piece)
        return "".join(parts), tokens
