"""The benchmarks' comparison with a baseline, on loads too small to mean anything."""

import sys
from dataclasses import replace

import psutil
import pytest

from loadtest.bench import conversations, open_streams, parsing, relay, scripts, stacks
from loadtest.bench.__main__ import main
from loadtest.harness.processes import ROOT
from loadtest.harness.versions import CHECKOUT, Version


@pytest.fixture
def bench(monkeypatch, tmp_path, tiny):
    """Runs `python -m loadtest.bench` in this process, with small loads and without a router."""
    monkeypatch.setattr(stacks, "REAL_MODEL", tiny)
    # CPU time is counted in ticks of 10 ms, so each load must still take a few of them.
    monkeypatch.setattr(relay, "PACED", replace(relay.PACED, connections=100, tokens=10))
    monkeypatch.setattr(relay, "FAST", replace(relay.FAST, connections=100, tokens=50))
    monkeypatch.setattr(relay, "SATURATED", replace(relay.SATURATED, connections=100, tokens=50))
    monkeypatch.setattr(relay, "ONE_TOKEN", replace(relay.ONE_TOKEN, requests=5))
    monkeypatch.setattr(relay, "IDLE_REQUESTS", 5)
    monkeypatch.setattr(relay, "_FAST_TURNS_PER_ROUND", 3)
    monkeypatch.setattr(open_streams, "STREAM_COUNTS", (400,))
    monkeypatch.setattr(open_streams, "MEASURED_SECONDS", 2)

    def run(*arguments):
        flags = ["--router=", "--rounds=1", f"--out={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["bench", *arguments, *flags])
        main()

    return run


def test_every_gateway_figure_is_compared_with_the_baseline(bench, capsys):
    bench("gateway", "--baseline=HEAD")
    lines = capsys.readouterr().out.splitlines()
    compared = [line.partition(":")[0] for line in lines if "; baseline HEAD " in line]
    assert compared == [
        "256 streams at 50 tokens/s, µs of CPU per token",
        "256 streams at 1,000 tokens/s, µs of CPU per token",
        "256 streams, saturated, µs of CPU per token",
        "One-token requests, 32 at a time, µs of CPU per request",
        "Idle, µs added to the first token",
        "400 open streams at 4 tokens/s, KiB per stream",
        "400 open streams at 4 tokens/s, µs of CPU per token",
    ]


def test_chat_is_compared_between_versions_and_a_stored_response_with_an_unstored_one(monkeypatch):
    monkeypatch.setattr(conversations, "CPU_SECONDS_PER_TURN", 0.01)
    monkeypatch.setattr(conversations, "TURNS_PER_ROUND", 1)
    figures = conversations.measure({"this": CHECKOUT}, rounds=1)
    assert [list(each.values) for each in figures] == [["this"]] * 2 + [["stored", "unstored"]] * 3


def test_every_parsed_output_is_compared_with_plain_text(monkeypatch):
    monkeypatch.setattr(parsing, "TOKENS", 10)
    _, *parsed, by_length = parsing.measure({"this": CHECKOUT}, rounds=1)
    assert [figure.load for figure in parsed] == [script.name for script in scripts.PARSED]
    assert all(list(figure.values) == ["parsed", "plain text on this"] for figure in parsed)
    assert list(by_length.values) == ["100 tokens", "10 tokens"]


def test_gateway_and_worker_both_run_the_given_version(monkeypatch, tmp_path, tiny):
    monkeypatch.setattr(stacks, "REAL_MODEL", tiny)
    packages = tmp_path / "packages"
    packages.symlink_to(ROOT)
    with stacks.simulated_fleet(Version(ROOT, packages), step_ms=0) as fleet:
        for server in (fleet.gateway, fleet.workers[0]):
            assert psutil.Process(server.pid).environ()["PYTHONPATH"] == str(packages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gateway", "--baseline=no-such-commit"], "this clone has no commit 'no-such-commit'"),
        (["gateway", "--baseline=--list"], "this clone has no commit '--list'"),
        (["split", "--baseline=HEAD"], "only gateway, parsing and conversations"),
    ],
)
def test_unusable_baseline_is_refused(bench, capsys, arguments, message):
    with pytest.raises(SystemExit):
        bench(*arguments)
    assert message in capsys.readouterr().err
