"""Tidegate's own headers on the inference routes."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import Message, Send

from gateway.api.validation.bodies import bad
from gateway.api.validation.fields import LONGEST_VERSION
from gateway.valid_request import ValidRequest

_WEIGHT_VERSION = "x-tidegate-weight-version"
_RAW_WEIGHT_VERSION = _WEIGHT_VERSION.encode()
_IGNORED_FIELDS = b"x-tidegate-ignored-fields"
# A proxy may refuse a reply whose head is over 4 KiB.
_MOST_NAMES = 16
_LONGEST_NAME = 100


def naming_ignored_fields(send: Send, paths: list[str]) -> Send:
    """A `send` that adds their header to the reply. Each path is percent-encoded."""
    names = [quote(path, safe="[]")[:_LONGEST_NAME] or '""' for path in paths[:_MOST_NAMES]]
    if len(paths) > _MOST_NAMES:
        names.append("(more)")
    header = (_IGNORED_FIELDS, ", ".join(names).encode())

    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], header]}
        await send(message)

    return send_with_header


def with_version_of_header(
    request: ValidRequest, headers: Iterable[tuple[bytes, bytes]]
) -> ValidRequest:
    """Some clients, such as lm-eval, can add a header but no field."""
    for name, value in headers:
        if name != _RAW_WEIGHT_VERSION:
            continue
        try:
            version = value.decode()
        except UnicodeDecodeError:
            raise bad(_WEIGHT_VERSION, "the header is not UTF-8") from None
        if not 0 < len(version) <= LONGEST_VERSION:
            raise bad(_WEIGHT_VERSION, f"the header must have 1 to {LONGEST_VERSION} characters")
        if request.weight_version not in (None, version):
            raise bad(_WEIGHT_VERSION, "the request also demands another version")
        request = request._replace(weight_version=version)
    return request
