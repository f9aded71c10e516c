"""`tidegate route`, and the routes that a state folder keeps."""

import pytest

from gateway.cli.client import StatusSettings, status
from gateway.cli.route import RouteSettings, route
from tidegate.runtime.lifetime import Fatal


@pytest.mark.slow
def test_the_state_folder_keeps_a_route_and_a_deletion_when_a_model_is_added(
    fleets, tmp_path, capsys
):
    def start(*names):
        files = [f"{name}:state-file={tmp_path}/state/{name}/state.json" for name in names]
        gateway = fleets.add_gateway(fleet=list(names), per_fleet=files)
        fleets.wait_ready()
        return gateway

    def run(*words, **flags):
        route(list(words), RouteSettings(url=gateway.url, **flags))
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    fleets.add("old")
    gateway = start("old")
    assert run() == [["there", "are", "no", "routes"]]
    assert not list(tmp_path.glob("state/*/*routes*"))
    run("team/chat", "old")
    run("gone", "old=1")
    assert run("gone", delete=True) == [["deleted", "gone"]]
    gateway.kill()
    fleets.redis.client.delete("tidegate:old:routes")

    fleets.add("new")
    gateway = start("new", "old")
    assert run()[1:] == [["team/chat", "old", "100%", "ready"]]
    shown = run("team/chat", "old=99.5%", "new=0.5%")
    assert [row[1:3] for row in shown[1:]] == [["old", "99.5%"], ["new", "0.5%"]]
    status(StatusSettings(url=gateway.url))
    assert [line.split() for line in capsys.readouterr().out.splitlines()][-3:] == shown

    (tmp_path / "state/new/state.routes.new").mkdir()  # so that it can't be written
    with pytest.raises(Fatal, match="a restart would undo it"):
        run("team/chat", "new")


@pytest.mark.parametrize(
    ("words", "delete", "cause"),
    [
        (["old=95", "new=5"], False, "name comes first"),
        (["chat", "old=95", "new"], False, "expected MODEL=WEIGHT"),
        (["chat", "old=nan"], False, "expected MODEL=WEIGHT"),
        (["chat", "old=95", "old=5"], False, "given twice"),
        (["chat", "old=95"], True, "nothing else"),
        ([], True, "takes a route's name"),
    ],
)
def test_a_slip_is_named_before_any_call(monkeypatch, words, delete, cause):
    monkeypatch.setattr("gateway.cli.route.call_gateway", pytest.fail)
    with pytest.raises(Fatal, match=cause):
        route(words, RouteSettings(delete=delete))
