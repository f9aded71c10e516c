"""The chaos run's checks, on made-up histories: each notices the one thing that is wrong."""

import json
import sys
from dataclasses import replace

import pytest

from loadtest.chaos.check_fleet import check_logs, check_readiness
from loadtest.chaos.check_memory import check_memory
from loadtest.chaos.check_refusals import check_refusals
from loadtest.chaos.check_streams import check_streams
from loadtest.chaos.history import (
    Absence,
    AdapterVersion,
    Exchange,
    Fault,
    History,
    Output,
    Period,
    Probe,
    Request,
    WeightVersion,
)
from loadtest.chaos.logs import lives_of, redis_outages
from loadtest.chaos.simulated_reference import SimulatedReference
from loadtest.chaos.spans import Label, spans_of
from loadtest.harness.adapters import write_adapter
from loadtest.harness.checkpoints import byte_tokenizer, write_checkpoint
from loadtest.harness.processes import Process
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
    return {breach.promise for breach in check_streams(history, SimulatedReference(history))}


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


@pytest.fixture(scope="module")
def adapters(checkpoint):
    return {f"a{seed}": write_adapter(checkpoint / f"a{seed}", checkpoint, seed) for seed in (1, 2)}


def history_with_adapter(checkpoint, adapters, labels):
    """Its stream asks for the adapter "a", and gets 10 tokens from each of two `labels`."""
    history = history_of(checkpoint)
    for (label, folder), loaded_at in zip(adapters.items(), (0.5, 2), strict=True):
        history.adapters[label] = AdapterVersion(folder, committed_by=loaded_at, name="a")
    (exchange,) = history.exchanges
    exchange.request = replace(exchange.request, adapter="a")
    runs = spans_of([Label(*label) for label in labels for _ in range(10)])
    tokens = expected_tokens(PROMPT, runs, {"v1": checkpoint, **adapters})
    exchange.outputs = [Output(tokens, finishes=["length"], spans=runs)]
    return history


@pytest.mark.parametrize(
    ("labels", "is_sound"),
    [
        ([("default", "a1"), ("v1", "a2")], True),
        ([("default", "a2"), ("v1", "a2")], True),
        ([("default", "a2"), ("v1", "a1")], False),
        ([("v1", "a1"), ("default", "a2")], False),
        ([("default", "a1"), ("default", None)], False),
    ],
)
def test_an_adapters_tokens_are_its_own_and_never_go_back(checkpoint, adapters, labels, is_sound):
    history = history_with_adapter(checkpoint, adapters, labels)
    assert broken_promises(history) == (set() if is_sound else {"invariant 7"})
    (exchange,) = history.exchanges
    exchange.ending = "hung up"
    exchange.outputs = [Output(exchange.outputs[0].tokens)]
    assert broken_promises(history) == (set() if is_sound else {"right tokens"})


def test_an_adapter_is_missing_only_and_always_while_it_is_unloaded(checkpoint, adapters):
    history = history_with_adapter(checkpoint, adapters, [("default", "a1"), ("v1", "a1")])
    unloaded = [Absence("a", possible=Period(0.7), certain=Period(0.8))]
    assert broken_promises(replace(history, absences=unloaded)) == {"invariant 8"}
    history.exchanges[0].ending = "no adapter"
    history.exchanges[0].outputs = [Output()]
    assert not broken_promises(replace(history, absences=unloaded))
    assert broken_promises(history) == {"no lost stream"}


def test_abort_needs_a_cause(checkpoint):
    history = history_of(checkpoint)
    history.exchanges[0].request = Request("generate", PROMPT, max_tokens=100)
    history.exchanges[0].outputs[0].finishes = ["abort"]
    assert broken_promises(history) == {"no lost stream"}
    history.abort_periods.append(Period(2, 4))
    assert not broken_promises(history)


@pytest.mark.parametrize(
    ("text_only", "ending", "finishes", "was_paused", "promises"),
    [
        (True, "interrupted", [], True, set()),
        (True, "interrupted", [], False, {"no lost stream"}),
        (False, "interrupted", [], True, {"no lost stream"}),
        (True, "complete", ["abort"], True, {"no quiet end"}),
    ],
)
def test_a_pause_gives_an_error_to_all_but_trainers(
    checkpoint, text_only, ending, finishes, was_paused, promises
):
    history = history_of(checkpoint)
    (exchange,) = history.exchanges
    exchange.request = replace(exchange.request, max_tokens=100, text_only=text_only)
    exchange.ending = ending
    exchange.outputs[0].finishes = finishes
    history.abort_periods = [Period(2, 4)] * was_paused
    assert broken_promises(history) == promises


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


@pytest.mark.parametrize(
    ("logged_by", "promises"), [(None, set()), (1, set()), (0, {"no lost stream"})]
)
def test_a_killed_child_excuses_no_cut_on_its_sibling(checkpoint, logged_by, promises):
    history = history_of(checkpoint)
    history.exchanges[0].ending = "cut"
    history.exchanges[0].child = logged_by
    history.faults.append(Fault("kill-gateway-child", Period(2, 2.1), "gateway-1", child=1))
    assert broken_promises(history) == promises


class AnyTokens:
    def flaw_in_labelled(self, exchange, index, spans):
        return None


@pytest.mark.parametrize(
    ("bytes_kept", "text", "is_right"),
    [
        (slice(0, 4), "a€", True),
        (slice(0, 4), "a", False),
        (slice(0, 3), "a", True),
        (slice(0, 3), "a\ufffd", False),
        (slice(2, 3), "\ufffd", True),
        (slice(2, 3), "", False),
    ],
)
def test_text_leaves_out_only_an_unfinished_character(checkpoint, bytes_kept, text, is_right):
    tokens = byte_tokenizer().encode("a€").ids[bytes_kept]
    count = len(tokens)
    output = Output(tokens, text=text, finishes=["length"], spans=spans(("default", 0, count)))
    history = history_of(checkpoint)
    history.exchanges[0] = replace(
        history.exchanges[0],
        request=Request("completions", PROMPT, max_tokens=count),
        outputs=[output],
        usage={"completion_tokens": count},
    )
    promises = [breach.promise for breach in check_streams(history, AnyTokens())]
    assert promises == ([] if is_right else ["right tokens"])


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


def test_only_a_fault_that_could_cause_a_503_explains_it():
    def breaches(kind, refused_at):
        request = Request("generate", (5,), max_tokens=1)
        period = Period(refused_at, refused_at + 0.1)
        body = json.dumps({"error": {"code": "paused"}})
        refused = Exchange("r0", request, period, (5,), [], ending="refused", detail=body)
        history = History(
            exchanges=[refused], faults=[Fault(kind, Period(10, 11), recovered_at=11)]
        )
        return len(list(check_refusals(history, lease=2)))

    assert [breaches("pause-abort", moment) for moment in (9, 10.5, 12, 14)] == [1, 0, 0, 1]
    assert breaches("full-redis", 10.5) == 1


@pytest.mark.parametrize(
    ("code", "faults", "is_breach"),
    [
        ("no_workers", [("kill-gateway", "gateway-1")], False),
        ("no_workers", [("kill-gateway", "gateway-2")], True),
        ("updating", [("freeze-gateway", "gateway-1")], True),
        (None, [("kill-gateway", "gateway-1")], True),
        (None, [("kill-gateway", "gateway-1"), ("freeze-gateway", "gateway-2")], False),
    ],
)
def test_one_gateways_outage_explains_no_503_of_the_other_or_of_haproxy(code, faults, is_breach):
    body = json.dumps({"error": {"code": code}}) if code else "<html>"
    request = Request("generate", (5,), max_tokens=1, trainer=True)
    refused = Exchange("r0", request, Period(1, 2), (5,), [], 503, "gateway-1", "refused", body)
    history = History([refused], [Fault(kind, Period(0, 3), target) for kind, target in faults])
    assert len(list(check_refusals(history, lease=2))) == is_breach


def logging_process(folder, *records):
    """A process that has logged these records, one in each second from 0, and has exited."""
    lines = [json.dumps({"time": second, **record}) for second, record in enumerate(records)]
    process = Process([sys.executable, "-c", f"print(*{lines}, sep='\\n')"], folder / "gateway.log")
    assert process.popen.wait() == 0
    return process


def test_epochs_are_judged_for_each_child_and_only_a_kill_explains_a_restart(tmp_path):
    gateway = logging_process(
        tmp_path,
        {"event": "intent", "epoch": 5, "process_index": 0},
        {"event": "restarting gateway-0"},
        {"event": "intent", "epoch": 4, "process_index": 0},
        {"event": "restarting gateway-1"},
        {"event": "intent", "epoch": 3, "process_index": 0},
    )

    def details(kills):
        history = History(faults=[Fault("kill-gateway-child", Period(1, 1), "gateway-2")] * kills)
        return [breach.detail for breach in check_logs(history, [("gateway-2", gateway)])]

    assert details(kills=2) == ["gateway.log went from epoch 4 to 3"]
    assert details(kills=1)[1:] == ["gateway-2 restarted 2 children after 1 kills"]


def test_a_child_is_without_redis_until_it_has_it_again_or_dies(tmp_path):
    gateway = logging_process(
        tmp_path,
        {"event": "Redis is unreachable", "process_index": 0},
        {"event": "Redis is unusable", "process_index": 1},
        {"event": "Redis is reachable again", "process_index": 0},
        {"event": "restarting gateway-1"},
    )
    history = History(_wall_origin=0)
    outages = [list(redis_outages(life, history)) for life in lives_of(gateway)]
    assert outages[:2] == [[Period(1, 3)], [Period(0, 2)]]


AUDITS = range(24)


@pytest.mark.parametrize(
    ("mebibytes", "is_leak"),
    [
        pytest.param([85 + 0.75 * audit for audit in AUDITS], True, id="slow leak"),
        pytest.param([85 + audit + 9 * (audit % 3) for audit in AUDITS], True, id="noisy"),
        pytest.param([85 + 4 * (audit // 5) for audit in AUDITS], True, id="leak in steps"),
        pytest.param([110 - 25 * 0.7**audit for audit in AUDITS], False, id="warm-up"),
        pytest.param(
            [85 + 9 * (audit > 8) + 9 * (audit > 15) for audit in AUDITS], False, id="two peaks"
        ),
        pytest.param([85 + 3 * (audit % 7) for audit in AUDITS], False, id="collections"),
        pytest.param([85 + 0.4 * audit for audit in AUDITS], False, id="creep"),
        pytest.param([85 + 3 * audit for audit in range(10)], False, id="too young to tell"),
    ],
)
def test_only_memory_that_keeps_growing_is_a_leak(mebibytes, is_leak):
    history = History(memory={"worker-1": mebibytes})
    assert [breach.promise for breach in check_memory(history)] == ["no leak"] * is_leak


@pytest.mark.parametrize("kinds", [["rollout"], ["kill-worker"], ["rollout", "kill-worker"]])
def test_a_rollout_excuses_haproxys_503_only_if_its_commit_was_held_up(checkpoint, kinds):
    history = history_of(checkpoint)
    history.exchanges[0].ending = "refused"
    history.exchanges[0].detail = "<html>"
    history.faults = [Fault(kind, Period(1, 2)) for kind in kinds]
    assert bool(list(check_refusals(history, lease=2))) == (len(kinds) == 1)
