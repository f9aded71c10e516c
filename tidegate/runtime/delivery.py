"""Whether a client is taking what is sent to it."""

import asyncio
import contextlib
import math
import socket
import struct
import sys

# From Linux's `struct tcp_info`: tcpi_unacked, tcpi_bytes_acked and tcpi_notsent_bytes.
_TCP_INFO = struct.Struct("=24xI92xQ16xI")
_KEEPALIVE_PROBES = 3
_LONGEST_KEEPALIVE_SECONDS = 32767


class StallClock:
    """Times how long output has waited while the client has taken none of it.

    The kernel buffers megabytes, which is minutes of a stream, before the transport holds anything
    back. So the kernel is asked what the client has acknowledged.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._acknowledged = 0
        self._buffered = 0
        self._stalled_since: float | None = None

    def read(self, now: float) -> float:
        """Seconds since the first of the readings in a row that found no progress."""
        acknowledged, kernel_has_output = _ask_kernel(self._transport)
        buffered = self._transport.get_write_buffer_size()
        progressed = acknowledged > self._acknowledged or buffered < self._buffered
        self._acknowledged = acknowledged
        self._buffered = buffered
        if not buffered and not kernel_has_output:
            self._stalled_since = None
            return 0
        if progressed or self._stalled_since is None:
            self._stalled_since = now
        return now - self._stalled_since


def _ask_kernel(transport: asyncio.Transport) -> tuple[int, bool]:
    """The bytes acknowledged so far, and whether any wait. Only Linux tells."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            connection = transport.get_extra_info("socket")
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            packets_in_flight, acknowledged, unsent = _TCP_INFO.unpack(info)
            return acknowledged, bool(packets_in_flight or unsent)
    return 0, False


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
