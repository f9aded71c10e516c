"""What both directions of a link share: its version, its lines, and malformed messages."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

# The gateway lists its versions in the request that opens a link, and the worker names the one
# that they share in its response. A new capability is no new version, but a feature in a report.
VERSION = "5"
VERSION_HEADER = "tidegate-link-version"


class NoCommonVersion(Exception):
    pass


def check_version(peer_headers: Mapping[str, str]) -> None:
    listed = peer_headers.get(VERSION_HEADER, "1")
    if VERSION not in (version.strip() for version in listed.split(",")):
        raise NoCommonVersion(f"one end speaks link version {listed[:40]!r}, the other {VERSION!r}")


class LineSplitter:
    """Splits only at newlines. httpx's `aiter_lines` also splits at U+2028, which JSON may hold."""

    def __init__(self) -> None:
        self.unfinished_bytes = 0
        self._unfinished: list[bytes] = []

    def push(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes."""
        self._unfinished.append(data)
        if b"\n" not in data:
            self.unfinished_bytes += len(data)
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        self.unfinished_bytes = len(rest)
        return lines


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
    path = ".".join(str(step) for step in first["loc"])
    return f"{path}: {first['msg']}"[:200]


def readable_keys(value: object) -> list[int]:
    """The whole numbers in what should be a key or a list of keys."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, int)]
