"""When a stream's head, comments and end reach its client."""

import json

import pytest

from tests.support.calls import generate
from tests.tidegate.runtime.sockets import connect, post


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start(gateway={"keepalive_interval": 1}, step_ms=0)


def read_until(connection, ending):
    received = b""
    while not received.endswith(ending):
        piece = connection.recv(1 << 16)
        assert piece, received
        received += piece
    return received


def test_a_quick_reply_arrives_in_one_piece(started):
    whole = 0
    with connect(started.gateway.port) as connection:
        for _ in range(20):
            connection.sendall(post(generate(stream=True, max_tokens=1)))
            first_piece = connection.recv(1 << 16)
            assert first_piece.startswith(b"HTTP/1.1 200")
            if first_piece.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n"):
                whole += 1
            else:
                read_until(connection, b"\r\n0\r\n\r\n")
    assert whole >= 15  # a head goes alone if the clock strikes while it is held


def test_a_request_that_waits_gets_its_head_and_then_comments(started):
    gateway = started.gateway
    gateway.call("/pause", mode="keep")
    with connect(gateway.port) as connection:
        connection.sendall(post(generate(stream=True, max_tokens=1)))
        head = read_until(connection, b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200") and b"waiting" not in head
        for _ in range(2):
            assert read_until(connection, b"\n\n\r\n") == b"b\r\n: waiting\n\n\r\n"
        gateway.call("/resume")
        assert b'"finish_reason":"length"' in read_until(connection, b"\r\n0\r\n\r\n")


def test_a_response_that_waits_gets_events_since_codex_ignores_comments(started):
    gateway = started.gateway
    gateway.call("/pause", mode="keep")
    body = {"input": "a", "max_output_tokens": 1, "stream": True}
    with gateway.http.stream("POST", "/v1/responses", json=body) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data: "))
        events = (json.loads(line.removeprefix("data: ")) for line in lines)
        seen = [next(events) for _ in range(3)]
        gateway.call("/resume")
        seen += events
    types = [event["type"].removeprefix("response.") for event in seen]
    assert types[:3] == ["created", "in_progress", "in_progress"]
    assert types.count("created") == 1 and types[-1] == "incomplete"
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
