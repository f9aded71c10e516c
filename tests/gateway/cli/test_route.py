"""`tidegate route`, and the routes that `tidegate serve` keeps."""

import pytest

from gateway.cli.route import RouteSettings, route
from tidegate.runtime.lifetime import Fatal


@pytest.mark.slow
def test_serve_keeps_a_route_and_its_deletion_when_a_model_is_added(
    serve, tiny, checkpoints, capsys
):
    def run(*words, **flags):
        route(list(words), RouteSettings(url=server.url, **flags))
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    server = serve("--drain-delay=0", models=(f"old={tiny}",))
    assert run() == [["there", "are", "no", "routes"]]
    run("team/chat", "old")
    run("deleted", "old=1")
    assert run("deleted", delete=True) == [["deleted", "deleted"]]
    server.popen.terminate()
    server.popen.wait(30)

    server = serve(models=(f"old={tiny}", f"new={checkpoints['v1']}"))
    assert run()[1:] == [["team/chat", "old", "100%", "ready"]]
    shown = server.run("route", "team/chat", "old=99.5%", "new=0.5%")
    assert [line.split()[1:3] for line in shown.splitlines()[1:]] == [
        ["old", "99.5%"],
        ["new", "0.5%"],
    ]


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
