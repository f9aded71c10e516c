"""What parsing is told, and what it tells, when a body names a split (`gateway/api/splits/`)."""

from dataclasses import dataclass
from typing import NamedTuple

# OpenAI's field and the two that replace it, and Anthropic's. The first that is given counts.
USER_FIELDS = ("user", "safety_identifier", "metadata", "prompt_cache_key")


def user_in(field: str, value: object) -> str | None:
    """Whom a field of a body names, and so keeps on one side."""
    if field == "metadata":
        value = value.get("user_id") if isinstance(value, dict) else None
    return value if field in USER_FIELDS and isinstance(value, str) else None


class Chosen(NamedTuple):
    split: str
    side: str
    own_side: str  # the one that it would have had, were every side ready
    other_fleets: tuple[str, ...]  # those of the sides that could take it instead


@dataclass(slots=True)
class SideChoice:
    """One call's. Parsing sets `chosen`, which so outlasts an error in the rest of the body."""

    demands_version: bool = False  # by a header
    gives_token_ids: bool = False  # they are all that its reply is for
    reply_id: str = ""
    passed_over: frozenset[str] = frozenset()  # the sides that have failed it
    chosen: Chosen | None = None


class ConversationSoFar(NamedTuple):
    """What keeps a stored conversation on its side."""

    last_model: str | None = None  # that of the response that it goes on from
    first_response: str | None = None  # its stored name


NO_CONVERSATION = ConversationSoFar()
