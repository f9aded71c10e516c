"""Prefill on one worker and decode on another, in both orders."""

import pytest

from loadtest.harness.checkpoints import REAL_MODEL
from loadtest.harness.simulation import expected_tokens
from loadtest.harness.waiting import hold, wait_for
from tests.support.calls import GENERATE, Call, complete, generate, stream
from tests.support.gated_worker import Gates

ORDERS = ["context-first", "generation-first"]
LENGTH = 100  # six full blocks and four tokens


class Split:
    """A gated worker per role, each taking one sequence at a time, and a gateway per order."""

    def __init__(self, fleet, **prefill):
        self.fleet = fleet
        self._prompts = 0
        self.gates = {role: Gates(fleet.folder / role) for role in ("prefill", "decode")}
        self.prefill = fleet.add_worker(
            role="prefill",
            max_num_seqs=1,
            max_num_batched_tokens=32,
            **prefill,
            **self.gates["prefill"].settings,
        )
        self.decode = fleet.add_worker(
            role="decode", max_num_seqs=2, **self.gates["decode"].settings
        )
        self.gateways = {order: fleet.add_gateway(handoff_order=order) for order in ORDERS}
        fleet.wait_ready(2)

    def prompt(self):
        self._prompts += 1
        return [3 + self._prompts] * LENGTH

    def stop_at(self, role, gate):
        """Shuts the gate, and gives a wait for the engine's arrival there."""
        gates = self.gates[role]
        before = gates.arrivals(gate)
        gates.shut(gate)
        return lambda: wait_for(lambda: gates.arrivals(gate) > before)

    def bring_to(self, stage, gateway, **sampling):
        """A request that is stuck at `stage`, and the other requests that keep it there."""
        others = []
        prompt = self.prompt()
        if stage in ("queued for prefill", "prefilling", "in transfer"):
            arrived = self.stop_at("prefill", "read_blocks" if stage == "in transfer" else "step")
        if stage == "queued for prefill":
            others = [stream(gateway, self.prompt())]
            arrived()
        elif stage == "held, and queued for decode":
            others = [stream(gateway, n=2).read_tokens(1)]
        call = stream(gateway, prompt, {"x-request-id": "it"}, **sampling)
        if stage == "queued for prefill":
            wait_for(lambda: self.prefill.stats()["waiting"])
        elif stage == "held, and queued for decode":
            wait_for(lambda: self.prefill.stats()["retained"] and self.decode.stats()["waiting"])
        elif stage == "decoding":
            call.read_tokens(2)
        else:
            arrived()
        return prompt, call, others

    def sequences(self):
        stats = self.prefill.stats(), self.decode.stats()
        return tuple(each["running"] + each["waiting"] + each["retained"] for each in stats)

    def open_gates(self):
        for gates in self.gates.values():
            for gate in ("step", "read_blocks"):
                gates.open(gate)


@pytest.fixture(scope="module")
def started(module_fleet):
    return Split(module_fleet)


@pytest.fixture
def split(started):
    yield started
    started.open_gates()
    started.fleet.wait_clean()


STAGES = [
    "queued for prefill",
    "prefilling",
    "held, and queued for decode",
    "in transfer",
    "decoding",
]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("how", ["abort", "hang up", "pause"])
def test_cancel_at_each_stage_reaches_both_sides(split, order, stage, how):
    gateway = split.gateways[order]
    _, call, others = split.bring_to(stage, gateway, n=2, prompt_logprobs=1)
    if how == "hang up":
        call.hang_up()
    elif how == "abort":
        assert gateway.call("/abort_requests", {"request_ids": ["it"]})["aborted"] == 1
    else:
        pause = Call(gateway, "/pause")
    # The gates are still shut: the results wait for nothing.
    if how != "hang up" and stage in STAGES[:2]:  # the prompt has no scores yet
        code = "aborted" if how == "abort" else "paused"
        assert call.finish().events[-1]["error"]["code"] == code
    elif how != "hang up":
        assert [call.finish().terminal(index)["finish_reason"] for index in range(2)] == [
            "abort"
        ] * 2
    if how != "pause":
        held = {"queued for prefill": (1, order == ORDERS[1]), STAGES[2]: (0, 2)}.get(stage, (0, 0))
        wait_for(lambda: split.sequences() == held, describe=split.sequences)
    for other in others:
        other.hang_up()
    split.fleet.wait_clean()
    if how == "pause":
        split.open_gates()
        assert pause.json() == {"status": "paused"}
        gateway.call("/resume")


@pytest.mark.parametrize("order", ORDERS)
def test_decode_worker_pulls_only_what_it_lacks(split, order):
    def costs(prompt):
        def counts():
            return (
                split.prefill.stats()["prefilled_tokens"],
                split.decode.stats()["prefilled_tokens"],
                split.decode.metric("tidegate_handoff_blocks_total"),
            )

        before = counts()
        reply = split.gateways[order].call(GENERATE, generate(prompt, n=2))
        assert [choice["token_ids"] for choice in reply["choices"]] == [
            expected_tokens(prompt, 8)
        ] * 2
        return tuple(after - start for start, after in zip(before, counts(), strict=True))

    prompt = split.prompt()
    assert costs(prompt) == (LENGTH, 4 + 4, 6)
    assert costs(prompt + [9] * 32) == (4 + 32, 4 + 4, 2)
    scored = split.gateways[order].call(GENERATE, generate(split.prompt(), prompt_logprobs=0))
    assert len(scored["prompt_logprobs"]) == LENGTH


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_held_blocks_delay_no_pause_and_old_kv_is_never_handed_over(
    split, checkpoints, order, mode
):
    gateway = split.gateways[order]
    arrived = split.stop_at("prefill", "step")
    prompt = split.prompt()
    call = stream(gateway, prompt, max_tokens=8)
    arrived()
    pause = Call(gateway, f"/pause?mode={mode}&clear_cache=false")
    wait_for(lambda: gateway.reason() == "pausing")
    wait_for(lambda: any(worker["frozen"] for worker in gateway.status()["workers"]))
    split.open_gates()
    assert pause.json() == {"status": "paused"}
    assert split.prefill.stats()["kv_blocks_used"]
    version = gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints["v1"])})[
        "weight_version"
    ]
    before = split.decode.stats()["prefilled_tokens"]
    gateway.call("/resume")
    spans = call.finish().terminal()["weight_versions"]
    assert spans == [{"version": version, "start": 0, "end": 8}]
    assert call.tokens() == expected_tokens(prompt, spans, {version: checkpoints["v1"]})
    assert split.decode.stats()["prefilled_tokens"] - before == LENGTH


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stage", STAGES[1:4])
def test_decode_worker_computes_the_prompt_when_the_prefill_worker_dies(fleet, order, stage):
    split = Split(fleet)
    prompt, call, others = split.bring_to(stage, split.gateways[order], max_tokens=8)
    split.prefill.kill()
    for other in others:
        other.hang_up()
    assert call.finish().tokens() == expected_tokens(prompt, 8)
    assert split.decode.stats()["prefilled_tokens"] >= LENGTH
    assert complete(split.gateways[order], prompt)["token_ids"] == call.tokens()
    fleet.wait_clean()


def test_timeout_frees_blocks_that_nobody_pulls(fleet):
    split = Split(fleet, handoff_timeout=1)
    prompt, call, (other,) = split.bring_to(STAGES[2], fleet.gateway, max_tokens=8)
    wait_for(lambda: not split.prefill.stats()["kv_blocks_used"])
    other.hang_up()
    assert call.finish().tokens() == expected_tokens(prompt, 8)


def test_prefill_workers_alone_are_not_ready(fleet):
    fleet.add_worker(role="prefill")
    gateway = fleet.add_gateway()
    wait_for(lambda: gateway.get("/health").is_success)
    hold(lambda: gateway.reason() == "no_workers" or gateway.reason() == "starting", 0.3)
    assert (
        gateway.post(GENERATE, generate([5] * LENGTH)).status_code == 503 and not fleet.ready_key()
    )


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_split_fleet_gives_one_workers_tokens_with_the_real_model(fleet):
    def outputs(gateway):
        gateway.call("/reset_prefix_cache")
        return [
            complete(gateway, prompt, max_tokens=12, **s)["token_ids"]
            for prompt, s in zip(prompts, samplings, strict=True)
        ]

    prompts = [range(2000, 2000 + LENGTH), range(3000, 3000 + LENGTH)]
    samplings = [{}, {"temperature": 1, "seed": 5}]
    fleet.model = REAL_MODEL
    real = {"engine": "torch", "device": "cpu", "max_model_len": 1024}
    decode = fleet.add_worker(role="decode", **real)
    gateways = [fleet.add_gateway(handoff_order=order) for order in ORDERS]
    fleet.wait_ready(1)
    alone = outputs(fleet.gateway)
    fleet.add_worker(role="prefill", **real)
    fleet.wait_ready(2)
    for gateway in gateways:
        before = decode.stats()["prefilled_tokens"]
        assert outputs(gateway) == alone
        assert decode.stats()["prefilled_tokens"] - before == 4 + 4


@pytest.mark.parametrize("order", ORDERS)
def test_wait_pause_returns_though_held_blocks_fill_the_prefill_pool(fleet, order):
    split = Split(fleet, kv_cache_memory=10 * 8192)
    gateway = split.gateways[order]
    prompt, call, (first,) = split.bring_to("queued for prefill", gateway, max_tokens=8)
    pause = Call(gateway, "/pause?mode=wait")
    wait_for(lambda: any(worker["frozen"] for worker in gateway.status()["workers"]))
    split.open_gates()
    assert pause.json() == {"status": "paused"}
    gateway.call("/resume")
    assert call.finish().tokens() == expected_tokens(prompt, 8)
    first.hang_up()


def test_commit_during_a_transfer_makes_the_decode_worker_compute_the_prompt(split, checkpoints):
    gateway = split.fleet.gateway
    before = split.decode.stats()["prefilled_tokens"]
    prompt, call, _ = split.bring_to("in transfer", gateway, max_tokens=8)
    version = gateway.call("/update_weights_from_disk", {"model_path": str(checkpoints["v2"])})[
        "weight_version"
    ]
    spans = call.finish().terminal()["weight_versions"]  # with the transfer still stuck
    assert call.tokens() == expected_tokens(prompt, spans, {version: checkpoints["v2"]})
    assert split.decode.stats()["prefilled_tokens"] - before == LENGTH


def test_prompts_in_prefill_count_against_the_decode_workers_queue(fleet, gates):
    gates.shut("step")
    fleet.add_worker(role="prefill", **gates.settings)
    fleet.add_worker(role="decode", max_num_seqs=2, max_waiting=6)
    fleet.add_gateway()
    fleet.wait_ready(2)
    calls = []
    while not calls or calls[-1].response.status == 200:
        calls.append(stream(fleet.gateway, [5] * LENGTH, n=4))
        assert len(calls) <= 4
    assert calls[-1].response.status == 503
