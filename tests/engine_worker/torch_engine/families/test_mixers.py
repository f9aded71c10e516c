"""States in their slots, and the start-up check that stands between a faulty mixer and users."""

from dataclasses import replace

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5

from engine_worker.torch_engine.families.from_transformers import mixers, steps_in_place
from engine_worker.torch_engine.families.from_transformers.state_cache import StateCache
from tests.engine_worker.checkpoints.folders import load
from tests.engine_worker.torch_engine.agreement import TOLERANCE, assert_matches
from tests.engine_worker.torch_engine.driving import chunk, logprobs, prompt, reference
from tests.engine_worker.torch_engine.families.test_loading import refusal
from tests.support.families import RECURRENT_FAMILIES, save_family

LEAK = "leak state from one sequence into another"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("qwen"), "qwen3_5_text")


@pytest.fixture(scope="module")
def lfm(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("lfm"), "lfm2")


def engine_of(folder, **settings):
    return load(folder, max_num_seqs=8, **settings).weight_holder


def in_slot(slot, tokens, start=0, end=None):
    return replace(chunk(tokens, [slot], start, end), slot=slot)


def decoded_side_by_side(engine, slots):
    """Each prompt with its results: of a prefill, and then of three decodes."""
    prompts = {slot: prompt(9, seed=slot) for slot in slots}
    steps = [
        engine.step([in_slot(slot, tokens, *span) for slot, tokens in prompts.items()])
        for span in [(0, 6), (6, 7), (7, 8), (8, 9)]
    ]
    return zip(prompts.values(), zip(*steps, strict=True), strict=True)


@pytest.mark.parametrize("slots", [(1, 2, 3), (3, 1, 2), (5, 0, 2)])
def test_decodes_keep_their_states_in_any_slots(qwen, slots):
    for tokens, results in decoded_side_by_side(engine_of(qwen), slots):
        assert_matches(qwen, tokens, *results)


@pytest.mark.parametrize("family", RECURRENT_FAMILIES)
def test_the_test_models_depend_on_each_of_their_states(tmp_path, family):
    folder = save_family(tmp_path, family)
    engine = engine_of(folder)
    tokens = prompt(16)
    for states in engine._pool.states:
        engine.step([in_slot(0, tokens, 0, 12)])
        with torch.inference_mode():
            states.zero_()
        found = logprobs(*engine.step([in_slot(0, tokens, 12)]))
        assert (found - reference(folder, tokens)[12:]).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("family", RECURRENT_FAMILIES)
def test_bfloat16_is_near(tmp_path, family):
    folder = save_family(tmp_path, family)
    for tokens, results in decoded_side_by_side(engine_of(folder, dtype="bfloat16"), (2, 0)):
        assert (logprobs(*results) - reference(folder, tokens)).abs().median() < 0.05


def test_a_sequence_with_nans_spoils_neither_its_neighbour_nor_its_slots_next_one(qwen):
    engine = engine_of(qwen)
    tokens = prompt(9)
    engine.step([in_slot(0, tokens, 0, 8), in_slot(1, tokens, 0, 8)])
    engine.write_state(0, bytearray(b"\xff" * engine.needs.state_bytes))
    spoiled, sound = engine.step([in_slot(0, tokens, 8), in_slot(1, tokens, 8)])
    assert spoiled.error
    assert_matches(qwen, tokens, sound, start=8)
    assert_matches(qwen, tokens, *engine.step([in_slot(0, tokens)]))


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_decodes_on_the_cpu_copy_no_recurrent_state(tmp_path, monkeypatch, family):
    engine = engine_of(save_family(tmp_path, family))
    engine.step([in_slot(slot, prompt(9), 0, 8) for slot in (0, 2)])
    read = []
    usual = StateCache._read
    monkeypatch.setattr(StateCache, "_read", lambda self, key: read.append(key) or usual(self, key))
    engine.step([in_slot(slot, prompt(9), 8) for slot in (0, 2)])
    assert read and not any(key.is_recurrent for key in read)


def test_a_step_that_differs_from_ours_is_left_to_transformers(qwen, monkeypatch):
    monkeypatch.setattr(steps_in_place, "_L2_NORM_EPS", 1.0)
    for tokens, results in decoded_side_by_side(engine_of(qwen), (2, 0)):
        assert_matches(qwen, tokens, *results)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mixer_that_leaks_a_trace_within_its_batch_is_refused(lfm, monkeypatch, dtype):
    usual = modeling_lfm2.causal_conv1d_update

    def leaking(hidden_states, conv_state, *others, **named):
        conv_state += 1e-6 * conv_state.mean(0)
        return usual(hidden_states, conv_state, *others, **named)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_update", leaking)
    assert LEAK in refusal(lfm, dtype=dtype)


def test_a_mixer_that_gets_its_rows_end_to_end_is_refused(qwen, monkeypatch):
    usual = mixers.find_mixers
    monkeypatch.setattr(mixers, "find_mixers", lambda decoder: usual(decoder)[:-1])
    assert LEAK in refusal(qwen, dtype="bfloat16")


def test_a_mixer_that_remembers_its_last_call_is_refused(qwen, monkeypatch):
    usual = modeling_qwen3_5.Qwen3_5RMSNormGated.forward
    last = torch.zeros(())

    def leaking(self, hidden_states, gate):
        output = usual(self, hidden_states + 1e-6 * last, gate)
        last.copy_(hidden_states.mean())
        return output

    monkeypatch.setattr(modeling_qwen3_5.Qwen3_5RMSNormGated, "forward", leaking)
    assert "GatedDeltaNet keeps its state outside transformers' cache" in refusal(qwen)


def test_states_that_a_decode_loses_are_refused(lfm, monkeypatch):
    monkeypatch.setattr(StateCache, "write_back", lambda self: None)
    assert "probabilities differ from transformers'" in refusal(lfm)


def test_a_mixer_that_ignores_the_cache_is_refused(lfm, monkeypatch):
    usual = modeling_lfm2.causal_conv1d_forward
    monkeypatch.setattr(
        modeling_lfm2,
        "causal_conv1d_forward",
        lambda convolution, rows, cache, layer, **others: usual(convolution, rows, None, layer),
    )
    assert "Lfm2ShortConv keeps its state outside transformers' cache" in refusal(lfm)


def test_deterministic_is_refused(qwen):
    assert "--deterministic needs native model code" in refusal(qwen, deterministic=True)
