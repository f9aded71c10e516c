"""Requests as bytes, for tests that misuse a connection in ways that no HTTP client would."""

import contextlib
import http.client
import json
import socket

from tests.support.calls import GENERATE

LIVE = b"GET /live HTTP/1.1\r\nhost: a\r\n\r\n"


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 30)


def post(body, path=GENERATE):
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(content)}\r\n\r\n"
    return head.encode() + content


def read_status(connection):
    """Reads one whole reply."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received
