"""Who has sent a control call, in words for /status and the history. It proves nothing."""

from starlette.requests import Request

from tidegate.protocol.commands import SOLE_CALLER

_HEADER = "x-tidegate-client"
_LONGEST = 200


def sender_of(request: Request) -> str:
    text = request.headers.get(_HEADER) or _describe(request)
    # Starlette reads headers as Latin-1, and clients that send more than ASCII send UTF-8.
    text = text[:_LONGEST].encode("latin-1", errors="replace").decode(errors="replace")
    # It is shown in terminals, which act on control characters.
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _describe(request: Request) -> str:
    caller = request.state.access.caller
    words = []
    if caller is not SOLE_CALLER:
        words.append(f"{caller.name} at")
    words.append(request.client.host if request.client else "an unknown address")
    if agent := request.headers.get("user-agent"):
        words.append(f"({agent})")
    return " ".join(words)
