"""Opening the listening socket."""

import math
import os
import socket
import sys

from tidegate.runtime.lifetime import Fatal

BACKLOG = 8192
_KEEPALIVE_PROBES = 3
_LONGEST_KEEPALIVE_SECONDS = 32767


def listen(host: str, port: int, inherited: int | None = None) -> socket.socket:
    """`inherited` is the descriptor of a socket that a supervisor has already bound."""
    if inherited:
        os.set_inheritable(inherited, False)
        listener = socket.socket(fileno=inherited)
    else:
        listener = _bind(host, port)
    # Every copy of a socket shares this mode, in every process, and `dup` sets it again from the
    # original. A blocking one in a supervisor would make its running children block in `accept`.
    listener.setblocking(False)
    return listener


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        dual_stack = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual_stack
        )
    except OSError as error:
        # Python appends "(while attempting to bind on ...)", which would repeat the address.
        cause = (error.strerror or str(error)).partition(" (while")[0]
        message = f"can't listen on {host}:{port}: {cause}; choose another with --port"
        raise Fatal(message) from error


def probe_silent_peers(listener: socket.socket, seconds: float) -> None:
    """Have the kernel end a connection about `seconds` after its peer has vanished.

    A client that waits for an unstreamed reply is sent nothing, so no stall would give it away.
    Accepted connections inherit these options.
    """
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        interval = min(math.ceil(seconds / (_KEEPALIVE_PROBES + 1)), _LONGEST_KEEPALIVE_SECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
