"""Who may call: keys, and what stands in for them on a keyless server."""

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

Headers = Mapping[bytes, bytes]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def shows_key(headers: Headers, key: str | None) -> bool:
    """Whether the request carries `key`, as a Bearer token or as the password of Basic auth."""
    if not key:
        return False
    scheme, _, shown = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            shown = base64.b64decode(shown).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != b"bearer":
        return False
    return hmac.compare_digest(shown.strip(), key.encode())


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def from_another_site(headers: Headers, on_loopback: bool) -> bool:
    """Whether a browser sent this for a foreign page, which could otherwise drive a keyless server."""
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if origin is None and site is None:
        return False
    host = headers.get(b"host", b"")
    if site in (b"cross-site", b"same-site") or (
        origin is not None and origin.partition(b"://")[2] != host
    ):
        return True
    try:
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        return on_loopback and not is_loopback(
            urlsplit("//" + host.decode("latin-1")).hostname or ""
        )
    except ValueError:
        return True
