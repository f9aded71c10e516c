"""Routed experts equal transformers', however a sequence is scheduled and wherever it began."""

import base64
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from engine_worker.engines.interface import StartupError
from engine_worker.scheduling.experts import ExpertStore
from engine_worker.scheduling.pools import Pools
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.torch_engine.families.choice import check_has_experts
from tests.engine_worker.backends.stepped.test_scheduled_engine import PROMPTS, outputs_of
from tests.engine_worker.torch_engine.driving import boot, engine_config, prompt, reference_model
from tests.support.calls import GENERATE, complete, generate
from tests.support.families import save_family, tiny_config
from tests.support.routed_experts import read_vllms, routed_by
from tests.support.settings import TORCH
from tidegate.protocol.sampling import Sampling

pytestmark = pytest.mark.slow

FAMILIES = {
    # Windows, and more experts than a byte can name
    "gpt_oss": {"num_local_experts": 300, "intermediate_size": 8},
    # A convolution's state, and a dense first layer
    "lfm2_moe": {},
}
# Sequences and tokens per step; then the total that shows that the case arose.
SCHEDULES = {
    "chunked": ((8, 7), "generated_tokens"),
    "cached": ((1, 512), "cached_tokens"),
    "preempted": ((8, 512), "preemptions"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), request.param, **FAMILIES[request.param])


@pytest.fixture(scope="module")
def engine(folder):
    return boot(folder, enable_return_routed_experts=True, max_num_batched_tokens=64)


def assert_routed_as_transformers(folder, tokens, rows):
    np.testing.assert_array_equal(rows, routed_by(reference_model(folder), tokens)[:-1])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_row_equals_transformers(folder, engine, schedule):
    limits, total = SCHEDULES[schedule]
    plan = replace(engine._plan, blocks=8) if schedule == "preempted" else engine._plan
    shape = engine.routed_experts
    scheduler = Scheduler(plan, 512, *limits, experts=ExpertStore(shape, plan.blocks))
    sampling = Sampling(max_tokens=24, routed_experts_start=0)
    for key, tokens in enumerate([*PROMPTS, PROMPTS[0]]):
        sequence = Sequence(("link", key), list(tokens), len(tokens), sampling, experts_from=0)
        scheduler.add(sequence)
        scheduler.enqueue(sequence)
    rows = defaultdict(list)
    for sequence, _, extra in outputs_of(scheduler, engine, most_in_flight=2):
        if not rows[sequence]:
            rows[sequence].append(sequence.prompt_experts[1])
        rows[sequence].append(shape.rows_of(base64.b64decode(extra["experts"][1])))
    assert getattr(scheduler.totals, total) and len(rows) == 4
    for sequence, pieces in rows.items():
        assert_routed_as_transformers(folder, sequence.tokens, np.concatenate(pieces))


def test_a_hand_off_brings_the_prompts_rows(folder, fleet):
    fleet.model = folder
    for role in ("prefill", "decode"):
        fleet.add_worker(role=role, enable_return_routed_experts=True, **TORCH)
    gateway = fleet.add_gateway()
    fleet.wait_ready(2)
    tokens = prompt(100)
    reply = gateway.call(GENERATE, generate(tokens, n=2, temperature=1))
    assert fleet.workers[1].stats()["prefilled_tokens"] == 2 * 4
    for choice in reply["choices"]:
        rows = read_vllms(choice["routed_experts"])
        assert_routed_as_transformers(folder, tokens + choice["token_ids"], rows)

    longer = tokens + prompt(40)  # the decode worker now has its beginning
    choice = complete(gateway, longer)
    assert_routed_as_transformers(
        folder, longer + choice["token_ids"], read_vllms(choice["routed_experts"])
    )


def test_start_up_notices_an_executor_that_records_nothing(engine):
    class Replay:
        def run(self, batch):
            """As a graph that was captured without the copies."""

    spare = Pools(engine._plan).take_spare()
    assert not engine._recorder.records_with(Replay(), spare)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("llama", "is dense"), ("phi", "is dense"), ("zaya", "may route to no expert")],
)
def test_a_model_whose_routing_cant_be_recorded_is_refused_by_its_config(tmp_path, family, cause):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"--enable-return-routed-experts .*{cause}"):
        check_has_experts(engine_config(tmp_path))
