"""Clients that stall, vanish, crowd in or misuse their connections."""

import contextlib
import ctypes
import os
import resource
import socket
import struct
import subprocess
import sys
import time

import psutil
import pytest

from loadtest.harness.processes import ROOT
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import ENDLESS, GENERATE, Call, complete, generate, stream
from tests.tidegate.runtime.sockets import LIVE, connect, post, read_status, read_until_closed

SO_ATTACH_FILTER = 26


@pytest.fixture(scope="module")
def shared(module_fleet):
    return module_fleet.start(gateway={"unsent_timeout": 1.5, "body_timeout": 2}, step_ms=5)


@pytest.fixture
def sockets():
    """Closes what is entered into it, and lets this process open thousands."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with contextlib.ExitStack() as stack:
        yield stack


@contextlib.contextmanager
def on_half_a_core(server):
    """Pin the server to one core, beside a program that takes every turn that it is given."""
    core = {min(os.sched_getaffinity(0))}
    # The loop ends by itself if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as rival:
        try:
            os.sched_setaffinity(rival.pid, core)
            for thread in psutil.Process(server.pid).threads():
                os.sched_setaffinity(thread.id, core)
            yield
        finally:
            rival.kill()


def start_endless(fleet, connection, *, stream):
    fleet.wait_clean()
    connection.sendall(post(generate(stream=stream, max_tokens=ENDLESS)))
    wait_for(lambda: fleet.total("running"))


def connect_with_small_buffer(port):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", port))
    return connection


def vanish(connection):
    """Have our end discard every packet, as if its machine had lost power."""
    return_zero = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(return_zero))
    connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


@pytest.mark.parametrize("size", [300_000, 10_000_000])
def test_hang_up_behind_a_pipelined_request_aborts(shared, size):
    with connect(shared.gateway.port) as connection:
        start_endless(shared, connection, stream=False)
        connection.sendall(post({"padding": "x" * size}))
    wait_for(lambda: not shared.total("running"), seconds=10)


def test_half_closed_post_gets_no_5xx(shared):
    for streaming in (True, False) * 10:
        with connect(shared.gateway.port) as connection:
            # With the gateway stopped, the request and its end are sure to be read together.
            with shared.gateway.frozen():
                connection.sendall(post(generate(stream=streaming)))
                connection.shutdown(socket.SHUT_WR)
            assert not read_until_closed(connection).startswith(b"HTTP/1.1 5")


def test_unfinished_heads_are_closed_and_idle_connections_are_not(shared, sockets):
    idle, reused, *fresh = [sockets.enter_context(connect(shared.gateway.port)) for _ in range(300)]
    for connection in (idle, reused):
        connection.sendall(LIVE)
        assert read_status(connection) == 200
    for connection in (reused, *fresh):
        connection.sendall(LIVE[:-2])
    for connection in (reused, *fresh):
        assert read_until_closed(connection) == b""
    idle.sendall(LIVE)
    assert read_status(idle) == 200


def test_client_that_reads_nothing_is_dropped_near_the_timeout(shared):
    with connect_with_small_buffer(shared.gateway.port) as connection:
        start_endless(shared, connection, stream=True)
        wait_for(lambda: not shared.total("running"), seconds=10)


@pytest.mark.parametrize("streaming", [True, False])
def test_vanished_client_is_dropped_near_the_timeout(shared, streaming):
    with connect(shared.gateway.port) as connection:
        start_endless(shared, connection, stream=streaming)
        vanish(connection)
        wait_for(lambda: not shared.total("running"), seconds=10)


def test_slow_reader_stays(shared):
    with connect_with_small_buffer(shared.gateway.port) as connection:
        shared.wait_clean()
        connection.sendall(post(generate(stream=True, max_tokens=ENDLESS, n=4)))
        hold(lambda: connection.recv(512), seconds=4)
        assert shared.total("running") == 4


def test_idle_connections_make_room_at_the_limit_on_open_files(fleet, sockets):
    limited = fleet.folder / "limited"
    limited.mkdir()
    (limited / "sitecustomize.py").write_text(
        "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
    )
    environment = {"PYTHONPATH": f"{limited}{os.pathsep}{ROOT}"}
    gateway = fleet.start(gateway={"environment": environment}).gateway
    with Call(gateway, GENERATE, generate(max_tokens=ENDLESS)):
        fleet.busy_worker()
        for _ in range(1500):
            connection = sockets.enter_context(connect(gateway.port))
            connection.sendall(LIVE)
            assert read_status(connection) == 200
        # A link to a new worker needs descriptors of its own.
        fleet.add_worker()
        fleet.wait_ready(workers=2)
        assert fleet.total("running") == 1
    assert complete(gateway)


@pytest.mark.alone
def test_burst_is_served_on_half_a_core_and_a_running_stream_keeps_going(fleet, sockets):
    gateway = fleet.start(max_waiting=40_000, step_ms=2).gateway
    connections = [sockets.enter_context(connect(gateway.port)) for _ in range(4096)]
    request = post(generate(n=8, max_tokens=1))
    with on_half_a_core(gateway), stream(gateway) as running:
        running.read_tokens(1)
        connections[-1].sendall(LIVE)
        assert read_status(connections[-1]) == 200
        with gateway.frozen():
            for connection in connections:
                connection.sendall(request)
        cpu_seconds_before = cpu_seconds(gateway)
        began = time.monotonic()
        last_token_at = began
        longest_gap = 0
        connections[-1].setblocking(False)
        while not has_input(connections[-1]):
            running.read_event()
            longest_gap = max(longest_gap, time.monotonic() - last_token_at)
            last_token_at = time.monotonic()
        share_of_core = (cpu_seconds(gateway) - cpu_seconds_before) / (last_token_at - began)
    connections[-1].settimeout(30)
    assert {read_status(connection) for connection in connections} == {200}
    print(f"longest gap {longest_gap:.2f} s of {last_token_at - began:.2f} s")
    print(f"the gateway had {share_of_core:.2f} of a core")
    assert share_of_core < 0.65
    assert longest_gap < (last_token_at - began) / 4


def cpu_seconds(server):
    times = psutil.Process(server.pid).cpu_times()
    return times.user + times.system


def has_input(connection):
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
