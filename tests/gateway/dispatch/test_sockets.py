"""A link's sockets, against bare servers on loopback."""

import asyncio
import socket
import ssl
import subprocess

import httpcore
import pytest
import uvloop

from gateway.dispatch.sockets import Sockets, WorkerRoute

LARGE = bytes(range(256)) * (32 << 10)


async def echo_once(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"POST /echo ")
    body = await reader.readexactly(len(LARGE))
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    await writer.drain()


async def echoed(scheme, server_tls, client_tls):
    async with await asyncio.start_server(echo_once, "127.0.0.1", 0, ssl=server_tls) as server:
        url = f"{scheme}://localhost:{server.sockets[0].getsockname()[1]}/echo"
        route = WorkerRoute(url, {}, client_tls)
        async with route.new_connection() as connection:
            reply = await connection.request(
                "POST", route.url, headers=route.headers, content=LARGE
            )
    return reply.content


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "1"]
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    command += ["-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def server_context(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    return context


def test_more_than_the_buffers_hold_goes_both_ways():
    assert uvloop.run(echoed("http", None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))) == LARGE


def test_tls_works_with_a_trusted_worker_and_no_other(certificate):
    trusting = ssl.create_default_context(cafile=certificate)
    assert uvloop.run(echoed("https", server_context(certificate), trusting)) == LARGE
    wary = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(httpcore.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        uvloop.run(echoed("https", server_context(certificate), wary))


async def test_a_name_whose_first_address_is_silent_is_reached_at_the_next(monkeypatch):
    async def both_addresses(host, port, **_):
        return [(socket.AF_INET, 0, 0, "", (each, port)) for each in ("127.0.0.2", "127.0.0.1")]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", both_addresses)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        # With its backlog full, a listener ignores newcomers.
        with (
            socket.create_server(("127.0.0.2", port), backlog=0),
            socket.create_connection(("127.0.0.2", port)),
        ):
            link = await Sockets(lambda: None).connect_tcp("worker", port, timeout=5)
        await link.write(b"hello")
        with listener.accept()[0] as accepted:
            assert accepted.recv(5) == b"hello"
        await link.aclose()
