import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD, read_config
from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.torch_engine.parameters import arena, swapped
from engine_worker.torch_engine.parameters.base import ParameterSpec
from engine_worker.torch_engine.parameters.fixed import FixedParameters
from engine_worker.torch_engine.parameters.swapped import Regions, SwappedParameters
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    boot,
    chunk,
    fill,
    logprobs,
    prompt,
    raw,
    stage,
    tensors_of,
)

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KEYS = "model.layers.0.self_attn.k_proj.weight"
VALUES = "model.layers.0.self_attn.v_proj.weight"
QKV = "model.layers.0.self_attn.qkv_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("old"), **VARIANTS["llama-tied-biased"])


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return tensors_of(
        write_checkpoint(tmp_path_factory.mktemp("new"), seed=1, **VARIANTS["llama-tied-biased"])
    )


@pytest.fixture(params=["auto", "float32", "bfloat16", "fixed"])
def start(request, folder, monkeypatch):
    """Boots engines with each way of storing parameters."""
    options = {"dtype": request.param}
    if request.param == "fixed":
        options = {"dtype": "float32", "staging": "device"}
        monkeypatch.setattr(arena, "_prove_shared", lambda arena: None)  # which takes seconds
    return lambda tensors=None: boot(folder, tensors, **options)


def answer(engine):
    return logprobs(*engine.step([chunk(prompt(6), [0])]))


def test_staged_weights_are_unseen_until_the_commit(start, new):
    engine = start()
    before, staged = answer(engine), stage(engine, new)
    assert answer(engine).equal(before)
    staged.commit()
    assert answer(engine).equal(answer(start(new)))
    assert not answer(engine).equal(before)


@pytest.mark.parametrize("name", [KEYS, "model.layers.1.mlp.up_proj.bias", EMBEDDING])
def test_a_partial_update_keeps_every_other_value(start, folder, new, name):
    engine = start()
    stage(engine, {name: new[name]}).commit()
    assert answer(engine).equal(answer(start(tensors_of(folder) | {name: new[name]})))


def test_partial_updates_pile_up_and_a_dropped_one_leaves_no_trace(start, folder, new):
    engine = start()
    stage(engine, {name: tensor * 2 for name, tensor in new.items()})
    stage(engine, {KEYS: new[KEYS]}).commit()
    stage(engine, {VALUES: new[VALUES]}).commit()
    expected = start(tensors_of(folder) | {KEYS: new[KEYS], VALUES: new[VALUES]})
    assert answer(engine).equal(answer(expected))


def test_a_tensor_may_come_in_pieces_and_in_another_type(start, folder, new):
    engine = start()
    keys = raw(KEYS, new[KEYS].half())
    staged = engine.stage()
    buffer = staged.lend(keys)
    for first in (600, 0, 300):
        buffer.write(first, keys.data[first : None if first == 600 else first + 300])
    staged.prepare()
    staged.commit()
    assert answer(engine).equal(answer(start(tensors_of(folder) | {KEYS: new[KEYS]})))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_peer_computes_the_same_from_an_export(start, new, dtype):
    engine, peer = start({name: (tensor / 3).to(dtype) for name, tensor in new.items()}), start()
    staged = peer.stage()
    for name in engine.exported:
        fill(staged, engine.export(name))
    staged.prepare()
    staged.commit()
    assert answer(peer).equal(answer(engine))


def test_buffers_given_and_taken_are_copies(start, folder):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    engine = start(tensors)
    before = answer(engine)
    for name, tensor in tensors.items():
        tensor.zero_()
        engine.export(name).data.fill(0)
    assert answer(engine).equal(before)


def test_values_beyond_the_engines_type_are_refused(folder, new):
    with pytest.raises(WeightsError, match=f"{KEYS} has values too large for float16"):
        stage(boot(folder, dtype="float16"), {KEYS: new[KEYS] * 1e6})


@pytest.mark.parametrize("others", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_matrix_keeps_its_type_and_every_bit(folder, new, others, dtype, is_partial):
    spec = ParameterSpec.native(read_config(folder), torch.float32)
    parameters = SwappedParameters(spec, in_panels=True, keeps_types=True)
    first = {name: (tensor / 3).to(others) for name, tensor in new.items()}
    # From the largest that the type holds to those that another type would round to 0.
    keys = (new[KEYS].double() / new[KEYS].abs().max() * torch.finfo(dtype).max).to(dtype)
    keys[0] = torch.finfo(dtype).tiny / 4
    if is_partial:
        stage(parameters, first).commit()
    stage(parameters, {KEYS: keys} if is_partial else first | {KEYS: keys}).commit()

    assert parameters.live[QKV].panels.dtype == (dtype if dtype == others else torch.float32)
    assert parameters.live[LM_HEAD] is parameters.live[EMBEDDING]
    assert parameters.read(KEYS).float().equal(keys.float())
    assert parameters.read(VALUES).float().equal(first[VALUES].float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_give_the_bits_that_they_would_in_float32(folder, new, dtype, monkeypatch):
    monkeypatch.setattr(arena, "_prove_shared", lambda arena: None)
    tensors = {name: (tensor / 3).to(dtype) for name, tensor in new.items()}
    expected = answer(boot(folder, tensors, dtype="float32"))
    assert answer(boot(folder, tensors)).equal(expected)
    assert answer(boot(folder, tensors, staging="device")).equal(expected)


def test_a_commit_of_fixed_parameters_is_one_copy_and_moves_no_tensor(folder, new):
    parameters = FixedParameters(ParameterSpec.native(read_config(folder), torch.float32), CPU)
    parameters.arena = arena.Arena(parameters.size, CPU, "device", Fallbacks())
    addresses = {name: tensor.data_ptr() for name, tensor in parameters.live.items()}
    staged = stage(parameters, new)
    with torch.profiler.profile() as profile:
        staged.commit()
    assert [event.name for event in profile.events()].count("aten::copy_") == 1
    assert {name: tensor.data_ptr() for name, tensor in parameters.live.items()} == addresses
    assert parameters.live[LM_HEAD].equal(new[EMBEDDING])


def test_an_arena_that_no_child_can_open_gives_way_to_host_memory(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "false")
    caplog.set_level(logging.INFO, "tidegate")
    fallbacks = Fallbacks()
    reserved = arena.reserve_arena(
        4096, CPU, "device", arena.SpareMemory(1 << 20, 0, 0, 1), fallbacks
    )
    warning, staging = caplog.records
    assert warning.levelname == "WARNING" and "Staging in host memory" in warning.message
    assert (staging.fields["where"], len(reserved.memory().data)) == ("host", 4096)
    assert list(fallbacks.causes) == ["staging"]


@pytest.mark.parametrize(
    ("staging", "total", "where", "tokens_lost"),
    [
        ("auto", 100_000, "device", 0),
        ("auto", 8000, "device", 209),
        ("auto", 7000, "host", 0),
        ("device", 7000, "device", 309),
        ("host", 100_000, "host", 0),
    ],
)
def test_the_log_says_where_the_arena_is_and_what_it_costs(
    monkeypatch, caplog, staging, total, where, tokens_lost
):
    monkeypatch.setattr(arena, "_prove_shared", lambda arena: None)
    caplog.set_level(logging.INFO, "tidegate")
    spare = arena.SpareMemory(total, least_pool=3000, largest_pool=6000, bytes_per_token=10)
    arena.reserve_arena(4096, CPU, staging, spare, Fallbacks())
    (record,) = caplog.records
    reserved = 4096 if where == "device" else 0
    assert record.fields == {
        "where": where,
        "reserved_bytes": reserved,
        "kv_tokens_lost": tokens_lost,
    }


def test_a_region_is_freed_with_its_last_view():
    regions = Regions(total_size=3 << 20, count=2)
    view = regions.allocate(1 << 20).data.fill_(1)[5:].view(torch.int8)
    regions.allocate(2 << 20).data.fill_(2)
    assert os.stat(regions.handle.path).st_blocks * 512 == 1 << 20
    assert view.eq(1).all()


def test_staging_uses_one_core_and_leaves_the_steps_theirs(folder, new, monkeypatch):
    with ThreadPoolExecutor(1) as steps:
        engine, seen = steps.submit(boot, folder, threads=2).result(), set()

        def note_threads(matrix):
            seen.add((torch.get_num_threads(), steps.submit(torch.get_num_threads).result()))
            return matrix

        monkeypatch.setattr(swapped, "to_panels", note_threads)
        stage(engine, new)
    assert seen == {(1, 2)}
