"""The HTTP server and its guard, around routes that misbehave on purpose."""

import asyncio
import contextlib
import re
import socket

import httpx
import pytest
import uvloop
from starlette import routing
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tests.tidegate.runtime.sockets import LIVE, connect, post, read_status, read_until_closed
from tidegate.runtime.errors import ApiError
from tidegate.runtime.guard import BodyLimits, Guard
from tidegate.runtime.listener import listen
from tidegate.runtime.server import serving
from tidegate.runtime.threads import in_thread


class Panic(BaseException):
    """Like the one that a Rust library raises."""


def panic():
    raise Panic


async def ok(request):
    return Response(b"ok")


def check_access(route, headers):
    if route == "/private":
        raise ApiError(401, "this route needs a key")


def run(handler, client):
    """Serve `handler` at /, and return what `client` makes of a port, on a thread."""
    routes = [Route("/", handler, methods=["POST"]), Route("/live", ok), Route("/private", ok)]
    app = Guard(routes, check_access, BodyLimits(max_bytes=64 << 20, seconds=30))

    async def serve():
        listener = listen("127.0.0.1", 0)
        async with serving(app, listener, max_unsent_bytes=1 << 20, max_stall_seconds=30):
            return await asyncio.to_thread(client, listener.getsockname()[1])

    return uvloop.run(serve())


def reply_to(request, handler=ok):
    def client(port):
        with connect(port) as connection:
            connection.sendall(request.replace(b"host: a", b"connection: close\r\nhost: a", 1))
            return read_until_closed(connection)

    return run(handler, client)


@pytest.mark.parametrize(
    ("target", "status"),
    [
        (b"http://a/live", b"200"),
        (b"HTTPS://a:1/%6cive?x=/private", b"200"),
        (b"http://a/private", b"401"),
        (b"http://a%2flive/%70rivate", b"401"),
        (b"http://a//private", b"404"),
        (b"http://a", b"405"),
        (b"/private%0A", b"404"),
    ],
)
def test_access_is_that_of_the_route_that_matched(target, status):
    assert reply_to(LIVE.replace(b"/live", target)).split()[1] == status


def test_a_newline_after_a_path_is_no_route_though_starlette_would_match_it(monkeypatch):
    def compile_as_in_starlette_1_0(path):
        return re.compile(f"^{path}$"), path, {}

    monkeypatch.setattr(routing, "compile_path", compile_as_in_starlette_1_0)
    assert reply_to(LIVE.replace(b"/live", b"/private%0A")).split()[1] == b"404"


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("blank", [b"\r\n", b"\n", b"\r\n\r\n"])
def test_blank_lines_around_a_request_are_ignored(status, blank):
    async def echo(request):
        return Response(request.state.body, status)

    def client(port):
        statuses = []
        with connect(port) as connection:
            for request in (post({}, "/") + blank, blank + post({}, "/"), LIVE + blank, LIVE):
                connection.sendall(request)
                statuses.append(read_status(connection))
        return statuses

    assert run(echo, client) == [status, status, 200, 200]
    assert reply_to(post([1], "/") + blank, echo).endswith(b"\r\n\r\n[1]")


def test_blank_lines_within_a_body_are_kept():
    async def echo(request):
        return Response(b"<%b>" % request.state.body)

    request = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 4\r\n\r\n\r\n\r\n"
    assert reply_to(request, echo).endswith(b"<\r\n\r\n>")


@pytest.mark.parametrize(
    "headers", [b"", b"sec-websocket-version: 13\r\nsec-websocket-key: %b==\r\n" % (b"A" * 22)]
)
def test_a_websocket_handshake_is_refused_and_its_connection_closed(headers):
    upgrade = b"connection: Upgrade\r\nupgrade: WebSocket\r\n%bhost: a" % headers

    def client(port):
        with connect(port) as connection:
            connection.sendall(LIVE.replace(b"host: a", upgrade))
            return read_until_closed(connection)

    reply = run(ok, client)
    assert reply.startswith(b"HTTP/1.1 403")
    assert b"no route speaks WebSocket" in reply


async def panics(request):
    panic()


async def panics_on_a_thread(request):
    await in_thread(panic)


async def awaits_something_cancelled(request):
    future = asyncio.Future()
    future.cancel()
    await future


@pytest.mark.parametrize("handler", [panics, panics_on_a_thread, awaits_something_cancelled])
def test_whatever_a_route_raises_is_a_500_in_our_shape(handler):
    reply = reply_to(post({}, "/"), handler)
    assert reply.startswith(b"HTTP/1.1 500")
    assert b"server_error" in reply


def test_route_that_ends_without_a_reply_cuts_the_connection():
    class Silent:
        async def __call__(self, scope, receive, send):
            pass

    assert reply_to(post({}, "/"), Silent()) == b""


def test_pipelined_requests_are_all_answered_in_order():
    async def measure(request):
        return Response(b"<%d>" % len(request.state.body))

    def client(port):
        with connect(port) as connection:
            connection.sendall(b"".join(post("x" * size, "/") for size in (1, 300_000, 2)))
            connection.shutdown(socket.SHUT_WR)
            return read_until_closed(connection)

    replies = run(measure, client)
    assert replies.index(b"<3>") < replies.index(b"<300002>") < replies.index(b"<4>")


def replies_on_one_connection(handler):
    """To two POSTs, as a strict parser reads them."""

    def client(port):
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            return [http.post("/"), http.post("/")]

    return run(handler, client)


@pytest.mark.parametrize(
    "make_response",
    [
        lambda headers: Response(b"ab", headers=headers),
        lambda headers: StreamingResponse(iter([b"a", b"", b"b"]), headers=headers),
    ],
)
@pytest.mark.parametrize("value", ["plain", "", "caf\xe9"])
def test_a_reply_to_a_post_is_well_framed_and_keeps_its_connection(make_response, value):
    async def handler(request):
        return make_response({"x-value": value, "x-port": str(request.client.port)})

    first, second = replies_on_one_connection(handler)
    assert (first.content, first.headers["x-value"]) == (b"ab", value)
    assert (second.content, second.headers["x-port"]) == (b"ab", first.headers["x-port"])


def test_a_header_cannot_add_another():
    async def handler(request):
        return Response(headers={"x-value": "a\r\nx-forged: b"})

    assert b"x-forged" not in run(handler, send_a_post_and_read_all)


def send_a_post_and_read_all(port):
    with connect(port) as connection:
        connection.sendall(post({}, "/"))
        return read_until_closed(connection)


def test_request_pipelined_behind_an_unfinished_reply_leaves_no_task():
    class Unfinished:
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})

    async def either(request):
        if request.state.body == b"0":
            return Unfinished()
        return Response(status_code=200 if len(asyncio.all_tasks()) < 20 else 500)

    def client(port):
        for _ in range(40):
            with connect(port) as connection:
                connection.sendall(post(0, "/") + LIVE)
                read_until_closed(connection)
        with connect(port) as connection:
            connection.sendall(post(1, "/"))
            return read_status(connection)

    assert run(either, client) == 200


def test_burst_is_spread_over_many_turns():
    begun_this_turn = []
    per_turn = []

    def end_turn():
        per_turn.append(len(begun_this_turn))
        begun_this_turn.clear()

    async def count(request):
        if request.state.body == b"0":
            # Sent from the loop's own thread, so that they all arrive within one turn.
            for connection in connections:
                connection.sendall(post(1, "/"))
        else:
            if not begun_this_turn:
                asyncio.get_running_loop().call_soon(end_turn)
            begun_this_turn.append(request)
        return Response()

    def client(port):
        with contextlib.ExitStack() as stack:
            connections.extend(stack.enter_context(connect(port)) for _ in range(600))
            trigger = stack.enter_context(connect(port))
            trigger.sendall(post(0, "/"))
            return {read_status(each) for each in [trigger, *connections]}

    connections = []
    assert run(count, client) == {200}
    assert max(per_turn) <= 128
