"""The chaos run's checks, on made-up histories: each notices the one thing that is wrong."""

import pytest

from loadtest.chaos.check_fleet import check_readiness
from loadtest.chaos.check_streams import check_streams
from loadtest.chaos.history import (
    Exchange,
    Fault,
    History,
    Output,
    Period,
    Probe,
    Request,
    WeightVersion,
)
from loadtest.harness.checkpoints import write_checkpoint
from loadtest.harness.simulation import expected_tokens

PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("v1"), seed=1)


def spans(*runs):
    return [{"version": version, "start": start, "end": end} for version, start, end in runs]


def history_of(checkpoint, runs=(("default", 0, 10), ("v1", 10, 20))):
    """One sound stream, from 1 s to 3 s, that crosses a commit."""
    tokens = expected_tokens(PROMPT, spans(*runs), {"v1": checkpoint})
    output = Output(tokens, finishes=["length"], spans=spans(*runs))
    exchange = Exchange(
        id="r0",
        request=Request("generate", PROMPT, max_tokens=20),
        period=Period(1, 3),
        prompt=PROMPT,
        outputs=[output],
        status=200,
        gateway="gateway-1",
        ending="complete",
        usage={"completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 16}},
    )
    history = History(exchanges=[exchange])
    history.versions["v1"] = WeightVersion(checkpoint, committed_by=2)
    return history


def broken_promises(history):
    return {breach.promise for breach in check_streams(history, {})}


@pytest.mark.parametrize(
    ("part", "field", "value", "promises"),
    [
        ("exchange", "ending", "complete", set()),
        ("exchange", "ending", "quiet", {"no quiet end"}),
        ("exchange", "ending", "error", {"no lost stream"}),
        ("exchange", "ending", "stuck", {"no lost stream"}),
        ("exchange", "usage", {"completion_tokens": 21}, {"right tokens"}),
        ("exchange", "must_miss_cache", True, {"invariant 8"}),
        ("output", "finishes", [], {"invariant 4"}),
        ("output", "finishes", ["length", "length"], {"invariant 4"}),
        ("output", "chunks_after_finish", 1, {"invariant 4"}),
        ("output", "spans", spans(("default", 0, 11), ("v1", 11, 20)), {"invariant 7"}),
        ("output", "spans", spans(("default", 0, 10), ("v1", 11, 21)), {"invariant 7"}),
        ("output", "labels", ["v1"] * 20, {"invariant 7"}),
        ("version", "may_serve", False, {"invariant 7"}),
        ("version", "committed_by", 0.5, {"invariant 8"}),
    ],
)
def test_one_flaw_in_a_stream_breaks_its_promise(checkpoint, part, field, value, promises):
    history = history_of(checkpoint)
    (exchange,) = history.exchanges
    parts = {"exchange": exchange, "output": exchange.outputs[0], "version": history.versions["v1"]}
    setattr(parts[part], field, value)
    assert broken_promises(history) == promises


def test_weights_may_not_go_back(checkpoint):
    history = history_of(checkpoint, runs=(("v1", 0, 10), ("default", 10, 20)))
    assert broken_promises(history) == {"invariant 7"}


def test_abort_needs_a_cause(checkpoint):
    history = history_of(checkpoint)
    history.exchanges[0].request = Request("generate", PROMPT, max_tokens=100)
    history.exchanges[0].outputs[0].finishes = ["abort"]
    assert broken_promises(history) == {"no lost stream"}
    history.abort_periods.append(Period(2, 4))
    assert not broken_promises(history)


def test_only_a_kill_of_its_own_gateway_excuses_a_cut(checkpoint):
    history = history_of(checkpoint)
    history.exchanges[0].ending = "cut"
    history.faults += [
        Fault("kill-gateway", Period(2, 2.1), "gateway-2"),
        Fault("term-gateway", Period(2, 2.1), "gateway-1"),
        Fault("kill-gateway", Period(4, 4.1), "gateway-1"),
    ]
    assert broken_promises(history) == {"no lost stream"}
    history.faults.append(Fault("kill-gateway", Period(2, 2.1), "gateway-1"))
    assert not broken_promises(history)


def test_gateway_may_lag_only_without_redis_and_only_for_a_lease():
    def breaches(ready_at, without_redis):
        probe = Probe("gateway-1", Period(ready_at, ready_at + 0.1), ready=True)
        history = History(probes=[probe], unready_periods={"a pause": Period(10, 20)})
        return len(list(check_readiness(history, {"gateway-1": without_redis}, lease=2)))

    outage = [Period(9, 19)]
    assert breaches(ready_at=9.95, without_redis=[]) == 0
    assert breaches(ready_at=11, without_redis=[]) == 1
    assert breaches(ready_at=11, without_redis=outage) == 0
    assert breaches(ready_at=13, without_redis=outage) == 1
