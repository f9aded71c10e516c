"""What has ended is freed at once.

Servers collect garbage rarely, and old objects hardly ever. So if an ended request or a closed
connection were part of a cycle, memory would grow with every burst.
"""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from loadtest.harness.checkpoints import edited_checkpoint
from loadtest.harness.processes import ROOT, port_of
from loadtest.harness.waiting import wait_for
from tests.support.calls import ENDLESS, GENERATE, Call, generate, stream
from tests.support.episodes import Episode

CHAT = "/v1/chat/completions"
LONG_ENOUGH_TO_HAND_OFF = range(3, 40)
COUNTING_PROGRAM = """
import gc, json, os, signal

def count(*_):
    kinds = [type(each).__name__ for each in gc.get_objects()]
    held = {kind: kinds.count(kind) for kind in ("LiveRequest", "EpisodeCall", "Http1Server")}
    os.write(2, json.dumps({"time": 0, "event": "counted", "held": held}).encode() + b"\\n")

gc.disable()
signal.signal(signal.SIGUSR1, count)
"""


def running_first(program, folder):
    """The environment for a process that runs `program` as it starts."""
    site = folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(program)
    return {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}


@pytest.fixture(scope="module")
def counted(module_fleet):
    """A fleet whose gateway never collects garbage, and counts its objects on SIGUSR1."""
    module_fleet.add_worker()
    module_fleet.add_worker(role="prefill")
    module_fleet.add_gateway(environment=running_first(COUNTING_PROGRAM, module_fleet.folder))
    module_fleet.wait_ready(workers=2)
    return module_fleet


def held_by(gateway):
    earlier = len(gateway.events("counted"))
    gateway.signal(signal.SIGUSR1)
    return wait_for(lambda: gateway.events("counted")[earlier:])[0]["held"]


def handed_off(fleet):
    stream(fleet.gateway, LONG_ENOUGH_TO_HAND_OFF, max_tokens=2).finish()


def hung_up_on_a_stream(fleet):
    stream(fleet.gateway).read_tokens(1).hang_up()


def hung_up_on_a_whole_reply(fleet):
    with Call(fleet.gateway, GENERATE, generate(max_tokens=ENDLESS)):
        fleet.busy_worker()


def refused(fleet):
    fleet.gateway.call("/pause")
    assert Call(fleet.gateway, GENERATE, generate()).json()["error"]["code"] == "paused"
    fleet.gateway.call("/resume")


def later_turn(route, body_bytes, fleet):
    """Its body is parsed twice, in a place that depends on its size."""
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    body = {"messages": messages, "max_tokens": 1, "padding": "x" * body_bytes}
    fleet.gateway.call(Episode(fleet).path + route, body)


@pytest.mark.parametrize(
    "make_request",
    [
        handed_off,
        hung_up_on_a_stream,
        hung_up_on_a_whole_reply,
        refused,
        pytest.param(partial(later_turn, CHAT, 5000), id="turn_on_a_thread"),
        pytest.param(partial(later_turn, CHAT, 600_000), id="turn_in_the_child"),
        pytest.param(partial(later_turn, "/v1/messages/count_tokens", 0), id="count_of_a_turn"),
    ],
)
def test_request_and_its_connection_are_freed_without_a_collection(counted, make_request):
    before = held_by(counted.gateway)
    make_request(counted)

    def nothing_more_is_held():
        held = held_by(counted.gateway)
        return all(held[kind] <= before[kind] for kind in held)

    wait_for(nothing_more_is_held, 10, lambda: (before, held_by(counted.gateway)))


@pytest.fixture
def never_collecting(fleet):
    """A worker in which even a collection that is asked for does nothing."""
    program = "import gc\ngc.disable()\ngc.collect = lambda **_: 0\n"
    return fleet.start(environment=running_first(program, fleet.folder)).workers[0]


def count_files(worker, kind):
    links = [os.path.realpath(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]
    return sum(kind in link for link in links)


def test_a_child_that_never_joined_leaves_no_pipes(fleet, never_collecting):
    before = count_files(never_collecting, "pipe:")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        info = {"master_address": "127.0.0.1", "master_port": port_of(silent)}
        body = {"init_info": info | {"rank_offset": 1, "world_size": 2}}
        for _ in range(4):
            call = Call(fleet.gateway, "/init_weight_transfer_engine", body)
            (child,) = wait_for(psutil.Process(never_collecting.pid).children)
            child.kill()
            assert call.response.status == 400
            wait_for(lambda: not psutil.Process(never_collecting.pid).children())
    # The last child's are kept until the next group forms.
    wait_for(lambda: count_files(never_collecting, "pipe:") == before + 2, 5)


def test_a_refused_update_gives_its_buffers_back(fleet, never_collecting, tiny, tmp_path):
    bad = edited_checkpoint(
        tiny, tmp_path / "bad", lambda tensors: tensors.update(z=np.ones(1, "f4"))
    )
    refused = fleet.gateway.post("/update_weights_from_disk", {"model_path": str(bad)})
    assert refused.status_code == 400
    wait_for(lambda: count_files(never_collecting, "memfd:") == 0, 5)
