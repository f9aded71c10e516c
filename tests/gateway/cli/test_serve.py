"""`tidegate serve` and the other commands, run as a user runs them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from loadtest.harness.processes import ROOT, clean_environment, free_port
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.gateway.cli.serving import TIDEGATE, assert_one_clear_line, tidegate, wait_for_banner
from tests.support.calls import GENERATE, generate


def wait_until_gone(processes):
    pids = {process.pid for process in processes}

    def left():
        everything = psutil.process_iter(["status"])
        return pids & {each.pid for each in everything if each.info["status"] != "zombie"}

    wait_for(lambda: not left(), describe=left)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 0)]
)
def test_printed_curl_line_works_and_no_process_is_left(serve, number, status):
    server = serve("--workers=2", "--drain-delay=0")
    (line,) = [line for line in server.output().splitlines() if "curl" in line]
    streamed = subprocess.check_output(line + " -s --noproxy '*'", shell=True, text=True)
    assert streamed.endswith("data: [DONE]\n\n")
    children = psutil.Process(server.pid).children(recursive=True)
    assert len(children) == 5  # Redis, two workers, a gateway and the reaper
    server.signal(number)
    assert server.popen.wait(30) == status
    wait_until_gone(children)
    assert "Traceback" not in server.output()


@pytest.fixture
def make_run(tmp_path, tiny):
    """Starts `make run` as a terminal starts a job: in a group of its own, with SIGINT in force."""
    log = tmp_path / "make.log"
    started = []

    def start(flags):
        skip_setup = ["--old-file=.venv/runtime", "--old-file=redis"]
        variables = [f"BIN={Path(TIDEGATE).parent}", f"ARGS={tiny} --engine=simulated {flags}"]
        with log.open("wb") as file:
            make = subprocess.Popen(
                ["make", "--no-print-directory", *skip_setup, "run", *variables],
                cwd=ROOT,
                env=clean_environment(),
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        started.append(make)
        return make, log

    yield start
    for make in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(make.pid, signal.SIGKILL)
        make.wait()


def wait_until_serving(make, log):
    """Returns the processes that make has started."""
    wait_for_banner(log.read_text)
    return psutil.Process(make.pid).children(recursive=True)


def test_ctrl_c_ends_make_run_quietly_and_no_process_is_left(make_run):
    make, log = make_run("--port=0")
    children = wait_until_serving(make, log)
    os.killpg(make.pid, signal.SIGINT)
    make.wait(30)
    wait_until_gone(children)
    _, _, after_welcome = log.read_text().partition("curl")
    later_lines = after_welcome.splitlines()[1:]
    assert [line for line in later_lines if line and not line.startswith('{"time"')] == []


@pytest.mark.slow
def test_sigterm_to_make_run_drains_the_server(make_run):
    make, log = make_run("--port=0 --drain-delay=0")
    children = wait_until_serving(make, log)
    make.terminate()
    make.wait(30)
    assert '"event":"draining"' in log.read_text()
    wait_until_gone(children)


def test_make_run_fails_when_the_server_does(make_run):
    make, log = make_run("--port=none")
    assert make.wait(30) != 0
    assert "--port: expected a whole number" in log.read_text()


@pytest.mark.slow
def test_commands_control_a_fleet_on_the_embedded_redis(serve, checkpoints):
    server = serve(PATH="")
    assert "embedded" in server.output()
    run = server.run
    assert run("pause", "--mode=keep") == "paused\n"
    status = run("status")
    assert "not ready: paused" in status and "paused by tidegate command of" in status
    assert "the weights are from (boot weights)" in status
    updated = run("update", os.path.relpath(checkpoints["v1"]), "--version=[b]v1")
    assert updated.endswith("committed as [b]v1\n")
    assert run("resume") == "resumed\n"
    assert "[b]v1" in run("status") and json.loads(run("status", "--json"))["ready"]
    assert server.http.post("/abort_requests").json()["aborted"] == 0
    choice = server.http.post(GENERATE, json=generate()).json()["choices"][0]
    assert choice["token_ids"] == expected_tokens(
        [5, 6, 7], choice["weight_versions"], {"[b]v1": checkpoints["v1"]}
    )
    taken = tidegate("update", checkpoints["v2"], "--version=[b]v1", "--url", server.url)
    assert taken.returncode and "already names other weights" in taken.stderr
    refused = tidegate("update", "/no/such/folder", "--url", server.url)
    assert refused.returncode and "'/no/such/folder' is not a folder" in refused.stderr


@pytest.mark.slow
def test_the_embedded_redis_stores_responses_and_the_state_folder_has_none(serve, tmp_path):
    server = serve("--state-dir", tmp_path / "state", PATH="")
    body = {"input": "A private question", "max_output_tokens": 2}
    first = server.http.post("/v1/responses", json=body).json()
    second = server.http.post("/v1/responses", json=body | {"previous_response_id": first["id"]})
    assert second.json()["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    server.http.post("/pause").raise_for_status()
    kept = "".join(file.read_text() for file in (tmp_path / "state").iterdir())
    assert "pause" in kept and body["input"] not in kept + server.output()


@pytest.mark.slow
def test_crashed_worker_is_restarted_and_its_stream_goes_on(serve):
    server = serve()
    with server.http.stream(
        "POST", GENERATE, json=generate(stream=True, max_tokens=1000)
    ) as response:
        lines = response.iter_lines()
        events = [next(lines)]
        os.kill(server.http.get("/status").json()["workers"][0]["pid"], signal.SIGKILL)
        events += lines
    tokens = []
    for line in events:
        if line.startswith("data: {"):
            tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
    assert tokens == expected_tokens([5, 6, 7], 1000)
    assert server.events("restarting worker-0")[0]["cause"] == "worker-0 was killed by signal 9"


@pytest.mark.slow
def test_processes_share_a_port_and_their_counts(serve):
    server = serve("--processes=2")

    def complete():  # on a new connection each time
        return httpx.post(
            server.url + GENERATE, json=generate(), trust_env=False, verify=False
        ).status_code

    assert [complete() for _ in range(20)] == [200] * 20
    counted = f'tidegate_requests_total{{route="{GENERATE}",status="200"}} 20.0'
    wait_for(lambda: counted in server.http.get("/metrics").text)


def test_taken_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_clear_line(
            tidegate("serve", tiny, "--port", taken.getsockname()[1]), "already in use"
        )


@pytest.mark.slow
def test_unknown_model():
    done = tidegate("serve", "no-such/model", "--port=0", "--workers=2", HF_HUB_OFFLINE="1")
    assert_one_clear_line(done, "'no-such/model' is neither a folder nor")


@pytest.mark.slow
def test_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "glm_moe_dsa"}')
    assert_one_clear_line(tidegate("serve", tmp_path, "--port=0"), "indexed_attention")


def test_unreachable_redis_or_gateway(tiny):
    nowhere = f"127.0.0.1:{free_port()}"
    done = tidegate("serve", tiny, "--port=0", "--redis", f"redis://:secret@{nowhere}")
    assert_one_clear_line(done, "can't reach Redis")
    assert "secret" not in done.stderr
    assert_one_clear_line(tidegate("status", "--url", nowhere), "can't reach a gateway")


def test_bad_variable_is_named():
    done = tidegate("gateway", TIDEGATE_PORT="tcp://host:80")
    assert done.returncode == 2 and "TIDEGATE_PORT: expected a whole number" in done.stderr


def test_worker_of_another_model_is_turned_away(fleet):
    fleet.start()
    stranger = fleet.add_worker(served_model_name="other")
    assert stranger.popen.wait(30) == 2 and "choose another --fleet" in stranger.output()
    assert len(fleet.gateway.status()["workers"]) == 1


def test_help_lists_the_flags_in_groups():
    sections = tidegate("serve", "--help").stdout.split("\n\n")
    flags_under = {section.partition(":")[0]: section.split("\n  --")[1:] for section in sections}
    assert any(flag.startswith("api-key") for flag in flags_under["address and keys"])
    assert any(flag.startswith("dtype") for flag in flags_under["the engine"])
    assert max(map(len, flags_under.values())) <= 20
