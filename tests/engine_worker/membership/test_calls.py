"""A gateway's calls reach their worker once and in order, whatever happens to their connection."""

import contextlib
import json
import socket
import threading

import pytest

from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import wait_for
from tests.support.calls import Call, complete, stream
from tests.support.strict_worker import LIMITS
from tests.tidegate.runtime.sockets import connect, read_status, read_until_closed
from tidegate.protocol.commands import ChoiceStart, End, Submit, encode_call
from tidegate.protocol.sampling import Sampling
from tidegate.protocol.wire import VERSION_HEADER

PROMPT = [5, 6, 7]
VERSION = {VERSION_HEADER: "5"}


class Relay:
    """Cuts a connection the first time that it carries each call with `word` in it."""

    def __init__(self, listener, worker):
        self.word = None
        self.delivers = False  # whether that call still reaches the worker
        self.refuses_uploads = False
        self.cut = []
        self._worker = worker
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection(("127.0.0.1", self._worker.port))
                threading.Thread(target=self._up, args=(near, far), daemon=True).start()
                threading.Thread(target=self._down, args=(far, near), daemon=True).start()

    def _up(self, near, far):
        with near, contextlib.suppress(OSError):
            while data := near.recv(1 << 16):
                if self.refuses_uploads and b"/upload" in data:
                    break
                if self._is_to_cut(data):
                    near.shutdown(socket.SHUT_RDWR)
                    far.sendall(data if self.delivers else b"")
                    return  # the worker doesn't learn of the cut
                far.sendall(data)
            near.shutdown(socket.SHUT_RDWR)
            far.shutdown(socket.SHUT_RDWR)

    def _down(self, far, near):
        with far, contextlib.suppress(OSError):
            while data := far.recv(1 << 16):
                near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)

    def _is_to_cut(self, data):
        if not self.word or self.word not in data:
            return False
        number = data[: data.index(self.word)].rpartition(b'{"number":')[2].partition(b",")[0]
        if number in self.cut:
            return False
        self.cut.append(number)
        return True


@contextlib.contextmanager
def relayed(fleet):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker = fleet.add_worker(advertise=f"http://127.0.0.1:{listener.getsockname()[1]}")
        relay = Relay(listener, worker)
        fleet.add_gateway()
        fleet.wait_ready(1)
        yield relay


def test_a_cut_connection_loses_no_command_and_repeats_none(fleet):
    # With this lease, no heartbeat comes in time to reveal a cut.
    fleet.common["lease"] = 600
    with relayed(fleet) as relay:
        relay.word = b'"submit"'
        for relay.delivers in (True, False, True, False):
            assert complete(fleet.gateway)["token_ids"] == expected_tokens(PROMPT, 8)
        assert (len(relay.cut), fleet.total("generated_tokens")) == (4, 32)

        relay.word = b'"abort"'
        stream(fleet.gateway).read_tokens(1).hang_up()
        wait_for(lambda: fleet.total("running") == 0, seconds=5)
        assert len(relay.cut) == 5
        assert fleet.gateway.metric("tidegate_failovers_total") == 0
        assert not fleet.gateway.events("link down")


def test_an_upload_that_stays_broken_closes_the_link_which_aborts(fleet):
    fleet.common["lease"] = 600
    with relayed(fleet) as relay:
        relay.word = b'"abort"'
        call = stream(fleet.gateway).read_tokens(1)
        relay.refuses_uploads = True
        call.hang_up()
        wait_for(lambda: fleet.total("running") == 0, seconds=5)
        assert "not delivered" in wait_for(lambda: fleet.gateway.events("link down"))[0]["cause"]


@pytest.fixture(scope="module")
def worker(module_fleet):
    worker = module_fleet.add_worker(module="tests.support.strict_worker", lease=60)
    wait_for(lambda: worker.get("/ready").is_success)
    return worker


@pytest.fixture
def link(worker, request):
    with Call(worker, f"/links/{id(request)}", headers=VERSION) as link:
        assert link.response.status == 200
        link.id = id(request)
        yield link


def open_upload(worker, link_id):
    upload = connect(worker.port)
    head = f"POST /links/{link_id}/upload HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
    upload.sendall(head.encode())
    return upload


def send(upload, data):
    upload.sendall(b"%x\r\n%b\r\n" % (len(data), data))


def line(number, *commands):
    return encode_call(number, None, list(commands)) + b"\n"


def submit(key):
    return Submit(key, [PROMPT], [ChoiceStart(key + 100, 0, 0, [])], Sampling(1))


def answers_until_ack(link, number):
    answers = []
    while (message := json.loads(link.response.readline())) != ["ack", number]:
        if message[0] in ("accepted", "refused"):
            answers.append(message)
    return answers


def test_a_new_upload_replaces_the_last_and_may_repeat_its_calls(worker, link):
    with open_upload(worker, link.id) as first:
        send(first, line(1, submit(1)) + line(2, submit(2))[:30])
        assert answers_until_ack(link, 1) == [["accepted", 1]]
        with open_upload(worker, link.id) as second:
            send(second, line(1, submit(1)) + line(2, submit(2)))
            assert answers_until_ack(link, 2) == [["accepted", 2]]
            assert read_until_closed(first) == b""
            link.hang_up()
            assert read_until_closed(second) == b""


def test_the_limit_on_size_holds_for_each_call(worker, link):
    half = End([1] * (LIMITS.max_bytes // 4), "abort")
    with open_upload(worker, link.id) as upload:
        for number in range(1, 6):
            send(upload, line(number, half))
        assert answers_until_ack(link, 5) == []
        send(upload, line(6, half, half))
        assert read_status(upload) == 413
    with open_upload(worker, link.id) as upload:
        send(upload, b" " * (LIMITS.max_bytes + 1))
        assert read_status(upload) == 413


def test_the_limit_on_time_holds_for_each_call(worker, link):
    def is_refused_after_a_byte(upload):
        send(upload, b" ")
        upload.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            return upload.recv(12) == b"HTTP/1.1 408"
        return False

    other = Call(worker, "/links/other", headers=VERSION)
    assert other.response.status == 200
    with other, open_upload(worker, link.id) as healthy, open_upload(worker, "other") as slow:
        send(healthy, line(1))
        answers_until_ack(link, 1)
        wait_for(lambda: is_refused_after_a_byte(slow))
        # By now this upload is older than the limit too.
        for piece in (line(2, submit(1))[:9], line(2, submit(1))[9:]):
            send(healthy, piece)
        assert answers_until_ack(link, 2) == [["accepted", 1]]


def test_an_upload_needs_a_link_and_readable_calls(worker, link):
    with open_upload(worker, "unknown") as upload:
        assert read_status(upload) == 404
    with open_upload(worker, link.id) as upload:
        send(upload, b'{"number": 1}\n')
        assert read_status(upload) == 400


def read_messages(link, until):
    """A link's lines up to the first for which `until` holds."""
    lines = [json.loads(link.response.readline())]
    while not until(lines[-1]):
        lines.append(json.loads(link.response.readline()))
    return lines


def test_repeated_commands_and_unknown_aborts_are_harmless(worker, link):
    generated = worker.get("/stats").json()["generated_tokens"]
    greedy = Submit(1, [PROMPT], [ChoiceStart(2, 0, 0, [])], Sampling(4, temperature=0))
    with open_upload(worker, link.id) as upload:
        send(upload, line(1, End([2, 99], "abort"), greedy) * 2)
        lines = read_messages(link, until=lambda line: line[0] == "step" and "finish" in str(line))
    answers = [line[:2] for line in lines if line[0] in ("ack", "accepted", "refused")]
    assert answers == [["accepted", 1], ["ack", 1], ["ack", 1]]
    tokens = [output[1] for line in lines if line[0] == "step" for output in line[3]]
    assert tokens == expected_tokens(PROMPT, 4)
    assert worker.get("/stats").json()["generated_tokens"] == generated + 4
    link.hang_up()
    wait_for(lambda: worker.post(f"/links/{link.id}/upload").status_code == 404)


def test_a_malformed_command_fails_only_its_own_request(fleet):
    worker = fleet.start().workers[0]
    bystander = stream(fleet.gateway).read_tokens(1)

    def submit(key, prompt=PROMPT, **more):
        start = {"key": key + 100, "prompt": 0, "choice": 0, "output": []}
        fields = {"key": key, "prompts": [prompt], "choices": [start], **more}
        return ["submit", fields | {"sampling": {"max_tokens": 1, "temperature": 0}}]

    commands = [submit(1, novelty=None), submit(2, [10**6]), ["dance"], submit(3), submit(3)]
    with Call(worker, "/links/mine", headers=VERSION) as link:
        assert link.response.status == 200
        with open_upload(worker, "mine") as upload:
            call = {"number": 1, "intent": None, "commands": commands}
            send(upload, json.dumps(call).encode() + b"\n")
            lines = read_messages(link, until=lambda line: line[0] == "step")
            send(upload, b'{"number": 2}\n')
            assert read_status(upload) == 400
    answers = [line[:2] for line in lines if line[0] in ("accepted", "refused")]
    assert answers == [["refused", 1], ["refused", 2], ["accepted", 3], ["refused", 3]]
    assert "novelty" in next(line for line in lines if line[0] == "refused")[2][1]
    assert lines[-1][3][0][:2] == [103, *expected_tokens(PROMPT, 1)]
    with bystander:
        bystander.read_tokens(len(bystander.tokens()) + 50)
    assert fleet.gateway.metric("tidegate_failovers_total") == 0


def test_a_link_opens_on_a_common_version_or_names_the_difference(worker):
    with Call(worker, "/links/newer", headers={VERSION_HEADER: "1, 5, 99"}) as link:
        assert (link.response.status, link.response.getheader(VERSION_HEADER)) == (200, "5")
    refused = worker.post("/links/too-new", headers={VERSION_HEADER: "99"})
    assert refused.status_code == 409 and "'99'" in refused.json()["error"]["message"]
