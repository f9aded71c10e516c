"""Signals, restarts and unread logs, in gateways, workers and their supervisor."""

import os
import signal
import sys
from pathlib import Path

import psutil
import redis

from loadtest.harness.processes import Process, Server, as_flags, free_port
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import Call, generate, stream
from tests.tidegate.runtime.sockets import LIVE, connect, post, read_status


def status_on_new_connection(port, request):
    with connect(port) as connection:
        connection.sendall(request)
        return read_status(connection)


def test_gateway_serves_on_while_nobody_reads_its_log(fleet):
    fleet.add_worker(step_ms=0)
    read_end, write_end = os.pipe()
    script = f'exec "$@" 2>/proc/{os.getpid()}/fd/{write_end}'
    command = [sys.executable, "-m", "gateway.cli.main", "gateway", *as_flags(fleet.common)]
    gateway = Server(["sh", "-c", script, "sh", *command], fleet.folder / "gateway.log")
    fleet.gateways.append(gateway)
    fleet.wait_ready(workers=1)
    os.close(write_end)

    # The longest id that is logged, made of characters that JSON doubles.
    long_id = b"x-request-id: " + b"\\" * 512
    request = post(generate(max_tokens=1)).replace(b"host: a", b"host: a\r\n" + long_id)

    def lines_are_dropped():
        for _ in range(100):
            assert status_on_new_connection(gateway.port, request) == 200
        return gateway.metric("tidegate_log_lines_dropped_total")

    with os.fdopen(read_end) as log:
        wait_for(lines_are_dropped, seconds=120)
        assert any("dropped log lines" in line for line in log)


def test_control_call_is_drained_too(fleet, gates):
    gates.allow("step", 1)
    fleet.start(gateways=2, gateway={"drain_delay": 0}, **gates.settings)
    leaving, staying = fleet.gateways
    running = stream(staying, max_tokens=5).read_tokens(1)
    with Call(leaving, "/pause?mode=wait") as pause:
        wait_for(lambda: fleet.intent().get("pause"))
        leaving.signal(signal.SIGTERM)
        wait_for(lambda: leaving.events("draining"))
        hold(lambda: leaving.popen.poll() is None, seconds=2)
        gates.open("step")
        assert pause.response.status == 200
    running.finish()
    assert leaving.popen.wait(30) == 0


def test_restarted_child_takes_no_request_and_stops_no_sibling(fleet):
    fleet.add_worker()
    supervisor = fleet.add_gateway(processes=2)
    port = supervisor.port
    request = post(generate(max_tokens=1))

    wait_for(lambda: len(supervisor.events("listening")) == 2, seconds=60)
    victim, survivor = supervisor.gateway_children().values()
    victim.suspend()
    wait_for(lambda: status_on_new_connection(port, request) == 200)
    # Without Redis, the new child never learns of the worker.
    fleet.redis.kill()
    victim.kill()

    def restarted():
        assert not listener_blocks(survivor)
        return len(supervisor.events("listening")) == 3

    wait_for(restarted, seconds=60)
    assert {status_on_new_connection(port, request) for _ in range(100)} == {200}

    survivor.kill()
    assert status_on_new_connection(port, LIVE) == 200


def test_child_says_which_one_it_is_in_its_log_and_its_status(fleet):
    supervisor = fleet.add_gateway(processes=2)
    wait_for(lambda: len(supervisor.events("listening")) == 2, seconds=60)
    assert {event["process_index"] for event in supervisor.events("listening")} == {0, 1}
    supervisor.gateway_children()[0].suspend()
    assert supervisor.status()["process_index"] == 1


def listener_blocks(child):
    descriptor = child.environ()["TIDEGATE_LISTEN_FD"]
    words = Path(f"/proc/{child.pid}/fdinfo/{descriptor}").read_text().split()
    flags = int(words[words.index("flags:") + 1], 8)
    return not flags & os.O_NONBLOCK


def test_sighup_is_logged_and_cuts_no_stream_and_the_stand_in_is_private(tmp_path, tiny):
    port = free_port()
    command = [sys.executable, "-m", "gateway.cli.main", "serve", tiny, "--engine=simulated"]
    server = Process([*command, f"--port={port}"], tmp_path / "serve.log", {"PATH": ""})
    try:
        wait_for(lambda: "curl" in server.output(), seconds=60, describe=server.output)
        children = psutil.Process(server.pid).children()
        (stand_in,) = [each for each in children if "gateway.cli.embedded_redis" in each.cmdline()]
        assert stand_in.net_connections("inet") == []
        socket_path = Path(stand_in.cmdline()[-1])
        assert socket_path.parent.stat().st_mode & 0o077 == 0
        with redis.Redis(unix_socket_path=str(socket_path), protocol=2) as client:
            client.set("large", b"x" * 1_000_000)
            assert len(client.get("large")) == 1_000_000

        with connect(port) as connection:
            connection.sendall(post(generate(stream=True, max_tokens=100)))
            server.signal(signal.SIGHUP)
            for child in children:
                child.send_signal(signal.SIGHUP)
            assert read_status(connection) == 200
        wait_for(lambda: len(server.events("ignoring SIGHUP")) == 3, describe=server.output)
        logged_by = {event["process"] for event in server.events("ignoring SIGHUP")}
        assert logged_by == {"serve", "gateway", "worker"}
        assert "restarting" not in server.output()
    finally:
        server.kill()
