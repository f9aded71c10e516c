"""Pieces of the sidecar that need no server."""

import contextlib

import numpy as np
import pytest

from engine_worker.backends.vllm.attaching import attach
from engine_worker.backends.vllm.spool import Spool, index_checkpoint
from engine_worker.backends.vllm.translation import Abilities, generate_body
from engine_worker.checkpoints.config import FINAL_NORM
from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.interface import StartupError
from engine_worker.scheduling.sequence import Sequence
from loadtest.harness.checkpoints import edited_checkpoint, write_checkpoint
from tidegate.protocol.commands import Caller, ChoiceStart, Submit
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.worker_settings import WorkerSettings


@pytest.mark.parametrize(
    ("settings", "words"),
    [({}, "--upstream"), ({"upstream": "http://127.0.0.1:1", "role": "prefill"}, "--role")],
)
async def test_unusable_settings_are_refused_at_once(settings, words):
    with pytest.raises(StartupError, match=words):
        await attach("model", WorkerSettings(engine="vllm", **settings), contextlib.ExitStack())


@pytest.mark.parametrize(
    "field", [{"grammar": ("regex", "a+")}, {"presence_penalty": 1}, {"frequency_penalty": 1}]
)
def test_a_stateful_request_is_taken_only_from_its_start(field):
    def refusal(output):
        submit = Submit(
            0, [[1]], [ChoiceStart(0, 0, 0, output)], Sampling(8, **field), continuation=True
        )
        return Abilities(20, False).refusal(submit)

    assert refusal([]) is None
    assert (refusal([5]).code, refusal([5]).param) == ("invalid", *field)


def test_a_continuation_asks_for_the_rest_with_new_random_numbers():
    start, later = (
        generate_body(Sequence(("link", 0), tokens, 1, Sampling(8, min_tokens=5)), 100, [])[
            "sampling_params"
        ]
        for tokens in ([1], [1, 2, 3])
    )
    assert (later["max_tokens"], later["min_tokens"]) == (6, 3)
    assert later["seed"] != start["seed"]


def test_the_boot_fingerprint_follows_the_values(tmp_path):
    model = write_checkpoint(tmp_path / "model")
    same = edited_checkpoint(model, tmp_path / "same", lambda tensors: None)
    other = edited_checkpoint(
        model, tmp_path / "other", lambda tensors: tensors[FINAL_NORM].fill(2)
    )
    assert index_checkpoint(model)[1] == index_checkpoint(same)[1] != index_checkpoint(other)[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_float16_server_gets_no_value_that_would_become_infinite(tmp_path, dtype):
    boot, _ = index_checkpoint(write_checkpoint(tmp_path / "model"))
    spool = Spool(tmp_path, boot, [FINAL_NORM], "float16")

    def stage(value):
        data = np.array([value], "<f4").view(np.uint8)
        staged = spool.stage()
        buffer = staged.lend(TensorInfo(FINAL_NORM, dtype, (1,)))
        buffer.write(0, data if dtype == "float32" else data[2:])
        staged.prepare()

    stage(-65504)
    with pytest.raises(WeightsError, match="float16"):
        stage(-65536)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": [(token, 1.0) for token in range(1025)]}, "logit_bias"),
        ({"min_tokens": 1, "stop_token_ids": list(range(128))}, "stop_token_ids"),
        ({"min_p": 0.1}, "min_p"),
    ],
)
def test_what_would_fail_inside_vllm_is_refused(fields, param):
    submit = Submit(1, [[5]], [ChoiceStart(2, 0, 0, [])], Sampling(4, **fields))
    assert Abilities(20, False, speculative=param == "min_p").refusal(submit).param == param


@pytest.mark.parametrize(
    ("fields", "priority", "param"),
    [
        ({"stop_token_ids": list(range(128))}, 2**31 - 1, None),
        ({"stop_token_ids": list(range(129))}, 0, "stop_token_ids"),
        ({}, 2**31, "priority"),
        ({}, -(2**31) - 1, "priority"),
        ({"masks": True}, 0, "sampling_params"),
    ],
)
def test_what_vllm_refuses_too_late_is_refused_first(fields, priority, param):
    submit = Submit(0, [[1]], [ChoiceStart(0, 0, 0, [])], Sampling(8, **fields), priority)
    refusal = Abilities(20, priorities=True).refusal(submit)
    assert (refusal and refusal.param) == param


def test_a_priority_that_only_orders_a_callers_own_queue_needs_nothing_of_vllm():
    starts = [ChoiceStart(0, 0, 0, [])]
    submit = Submit(0, [[1]], starts, Sampling(8), priority=-1, caller=Caller("team"))
    assert Abilities(20, priorities=False).refusal(submit) is None


def test_boot_files_that_have_changed_are_not_read(tmp_path):
    files, _ = index_checkpoint(write_checkpoint(tmp_path))
    name = next(iter(files.tensors))
    assert len(files.read(name).data) == files.read(name).size
    write_checkpoint(tmp_path, seed=1)
    with pytest.raises(WeightsError, match="has changed"):
        files.read(name)
