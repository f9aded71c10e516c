"""What either end makes of a message that it can't read."""

from dataclasses import dataclass

from pydantic import ValidationError


@dataclass(frozen=True, slots=True)
class Malformed:
    """Stands in for the message, so that its own request fails and the link goes on."""

    keys: list[int]  # of the submit or the choices that it is about, as far as they can be read
    cause: str


def describe(error: Exception) -> str:
    """One line, without the input, which may hold a prompt."""
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"[:200]
    first = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(str(part) for part in first["loc"])
    return f"{place}: {first['msg']}"[:200]


def readable_keys(value: object) -> list[int]:
    """The whole numbers in what should be a key or a list of keys."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, int)]
