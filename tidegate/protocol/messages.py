"""What a worker sends on a link."""

from typing import Literal, NamedTuple


class Refusal(NamedTuple):
    # `paused` and `invalid` hold for every worker; after the others, another may still accept.
    code: Literal["paused", "invalid", "overloaded", "unavailable"]
    message: str
    param: str | None = None
