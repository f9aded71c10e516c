"""A body that takes minutes to parse holds up nobody, and costs nothing once its caller leaves."""

import contextlib

import psutil
import pytest

from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.waiting import wait_for
from tests.support.calls import Call
from tests.support.published_templates import source_of

CHAT = "/v1/chat/completions"
# It is quadratic in the messages. The loops before it make a small body slow too.
TEMPLATE = (
    "{% for a in range(spin or 0) %}{% for b in range(spin) %}{% endfor %}{% endfor %}"
    + source_of("gemma4")
)
PAIR = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
LONG = {"messages": PAIR * 3999 + PAIR[:1], "max_tokens": 1}
SMALL = {"messages": PAIR[:1], "max_tokens": 1, "chat_template_kwargs": {"spin": 99_999}}
LARGE = SMALL | {"user": " " * (1 << 20)}
ORDINARY = {"messages": [{"role": "user", "content": "word " * 1000}], "max_tokens": 1}


@pytest.fixture(scope="module")
def started(module_fleet):
    """Its first gateway has all the time in the world, and its second has a deadline."""
    fleet = module_fleet
    fleet.common["lease"] = 30
    folder = fleet.folder / "model"
    fleet.model = write_checkpoint(folder, chat_template=TEMPLATE, max_position_embeddings=1 << 18)
    fleet.add_gateway(parse_timeout=3600, api_key=["ours", "theirs"], admin_key="admin")
    fleet.add_gateway(parse_timeout=2)
    return fleet.start(gateways=0, step_ms=0)


def busy_child(gateway):
    """The gateway's child, once it has computed for a second more than it had."""

    def seconds_by_child():
        seconds = {}
        for child in psutil.Process(gateway.pid).children():
            with contextlib.suppress(psutil.Error):
                seconds[child] = child.cpu_times().user
        return seconds

    def find():
        now = seconds_by_child()
        return next((child for child in now if now[child] > before.get(child, 1) + 1), None)

    before = seconds_by_child()
    return wait_for(find, seconds=60)


def is_idle(gateway):
    parent = psutil.Process(gateway.pid)
    try:
        shares = [each.cpu_percent(0.2) for each in (parent, *parent.children())]
    except psutil.NoSuchProcess:
        return False
    return sum(shares) < 10


@pytest.mark.parametrize(
    "path, body",
    [(CHAT, LONG), (CHAT, SMALL), ("/tokenize", LONG), ("/v1/messages/count_tokens", LARGE)],
    ids=["8,000 messages", "a small body", "tokenize", "a large body to count"],
)
def test_slow_bodies_hold_up_no_chat_and_stop_when_their_callers_leave(started, path, body):
    gateway = started.gateway
    with Call(gateway, path, body) as first, Call(gateway, path, body) as second:
        child = busy_child(gateway)
        assert gateway.call(CHAT, ORDINARY)["choices"]
        assert not first.has_head() and not second.has_head()
    wait_for(lambda: not child.is_running())
    wait_for(lambda: is_idle(gateway))
    started.wait_clean()


def test_an_aborted_request_also_stops_when_its_caller_leaves(started):
    gateway = started.gateway
    with Call(gateway, CHAT, LARGE):
        child = busy_child(gateway)
        gateway.call("/abort_requests")
    wait_for(lambda: not child.is_running())


def test_a_caller_with_a_queue_of_slow_bodies_gives_way_to_another(started):
    gateway = started.gateway
    theirs = {"authorization": "Bearer theirs"}
    with contextlib.ExitStack() as calls:
        running = calls.enter_context(Call(gateway, CHAT, LARGE, theirs))
        busy_child(gateway)
        for _ in range(3):
            calls.enter_context(Call(gateway, CHAT, LARGE, theirs))
        wait_for(lambda: gateway.status()["gateway_requests"] == 4)
        ours = Call(gateway, CHAT, LARGE | {"chat_template_kwargs": {}})
        wait_for(lambda: gateway.status()["gateway_requests"] == 5)
        running.hang_up()
        assert ours.json()["choices"]


@pytest.mark.alone
def test_a_body_past_the_deadline_is_refused_and_the_next_is_served(started):
    gateway = started.gateways[1]
    refused = gateway.post(CHAT, LONG)
    assert refused.status_code == 400
    assert "limit of 2 s (--parse-timeout)" in refused.json()["error"]["message"]
    large = {"prompt": "abc", "user": LARGE["user"]}
    assert gateway.call("/tokenize", large)["count"] == 3


def test_a_job_does_not_outlive_its_gateway(started):
    gateway = started.add_gateway(parse_timeout=3600)
    started.wait_ready(1)
    with Call(gateway, CHAT, LARGE):
        child = busy_child(gateway)
        gateway.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE)
