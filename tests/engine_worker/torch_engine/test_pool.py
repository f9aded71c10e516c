"""Each layer takes its own size of the pool, and what a hand-off reads of it."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan, plan_memory
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.slab_layout import Stack
from engine_worker.torch_engine.layers import AttentionShape, LayerAttention, StateShape
from engine_worker.torch_engine.pool import Pool, memory_needs
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.agreement import assert_matches
from tests.engine_worker.torch_engine.driving import (
    VARIANTS,
    boot,
    boot_on_path,
    chunk,
    prompt,
    reference,
)
from tests.support.families import WINDOW, save_family
from tidegate.protocol.sampling import Sampling

NARROW = LayerAttention(AttentionShape(4, 2, 8), 1.0)
WIDE = LayerAttention(AttentionShape(8, 1, 24), 1.0)
MIXED = SimpleNamespace(
    attention=(NARROW, WIDE, NARROW._replace(window=40), NARROW, WIDE._replace(shares=1)),
    states=(StateShape((3, 5), torch.bfloat16), StateShape((2, 2, 2), torch.float32)),
    dtype=torch.bfloat16,
    device=torch.device("cpu"),
)
PLAN = MemoryPlan(blocks=5, window_blocks={40: 3}, slots=4)


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("gemma4"), "gemma4_text")


def test_a_pool_takes_the_bytes_of_its_plan():
    needs = memory_needs(MIXED, context=100)
    assert needs == MemoryNeeds(16 * (32 + 48 + 32) * 2, {40: 16 * 32 * 2}, 15 * 2 + 8 * 4)
    pool = Pool(MIXED, PLAN)
    distinct = {tensor.data_ptr(): tensor.nbytes for tensor in pool.layers + pool.states}
    assert sum(distinct.values()) == PLAN.size(needs)


def test_a_window_as_long_as_the_context_has_no_blocks_of_its_own():
    assert memory_needs(MIXED, context=40).window_bytes == {}
    assert len(Pool(MIXED, MemoryPlan(5, slots=4)).layers[2]) == 5 * 16


def test_blocks_and_states_arrive_in_other_places_and_touch_nothing_else():
    torch.manual_seed(0)
    sender, receiver = Pool(MIXED, PLAN, torch.randn), Pool(MIXED, PLAN, torch.zeros)
    receiver.write_blocks([4, 0], bytearray(sender.read_blocks([1, 3], None)), None)
    receiver.write_blocks([1], bytearray(sender.read_blocks([2], 40)), 40)
    receiver.write_state(3, bytearray(sender.read_state(1)))
    receiver.copy_states({0: 3})

    for layer, sent, received in zip(MIXED.attention, sender.layers, receiver.layers, strict=True):
        sources, targets = ([2], [1]) if layer.window else ([1, 3], [4, 0])
        expected = torch.zeros_like(sent).unflatten(0, (-1, 16))
        expected[targets] = sent.unflatten(0, (-1, 16))[sources]
        assert received.equal(expected.flatten(0, 1))
    for sent, received in zip(sender.states, receiver.states, strict=True):
        assert received[0].equal(sent[1]) and received[3].equal(sent[1])
        assert not received[1:3].any()


def test_layers_of_one_shape_travel_by_block_and_then_by_layer():
    """Workers of other releases read these bytes."""
    model = SimpleNamespace(**vars(MIXED) | {"attention": (NARROW,) * 3, "dtype": torch.float32})
    pool = Pool(model, MemoryPlan(4), torch.randn)
    pieces = [cache[block * 16 :][:16] for block in (2, 0) for cache in pool.layers]
    assert pool.read_blocks([2, 0], None) == torch.cat(pieces).numpy().tobytes()


@pytest.mark.parametrize(
    "others",
    [
        {"attention": (WIDE,) * 2 + (NARROW._replace(window=40),) * 3, "states": ()},
        {
            "attention": (NARROW,) * 2,
            "states": (StateShape((3,), torch.bfloat16), StateShape((4, 96), torch.float32)) * 3,
        },
    ],
    ids=["windows", "states"],
)
def test_two_pools_overlap_within_a_slab_and_nowhere_else(others):
    model = SimpleNamespace(**vars(MIXED) | others)
    needs = memory_needs(model, context=1000)
    plan = plan_memory(needs, 700_000, context=1000, sequences=256, step_tokens=64)
    pool = Pool(model, plan, torch.zeros)
    storages = [tensor.untyped_storage() for tensor in pool.layers + pool.states]
    sizes = {each.data_ptr(): each.nbytes() for each in storages}
    assert sum(sizes.values()) == plan.size(needs) <= 700_000

    main, other = plan.sharing
    for block in range(other.blocks):
        mark = bytearray([other.slab_of(block)])
        if model.states:
            pool.write_state(block, mark * needs.state_bytes)
        else:
            pool.write_blocks([block], mark * needs.window_bytes[40], 40)
    for slab in range(main.slabs):
        assert set(pool.read_blocks(main.blocks_in(slab), None)) == {slab}


def test_gemma_4_stores_each_layer_at_its_own_size_and_shared_ones_not_at_all(gemma4):
    engine = boot(gemma4)
    full, windowed = 16 * 2 * 1 * 32 * 4, 16 * 2 * 2 * 16 * 4
    stacks = Stack(1, full), Stack(1, windowed)
    assert engine.needs == MemoryNeeds(full, {WINDOW: windowed}, stacks=stacks)
    engine.release_pool()
    assert engine.read_blocks([0], WINDOW) == b""
    engine.restore_pool()
    assert len(engine.read_blocks([0], WINDOW)) == engine.needs.window_bytes[WINDOW]


@pytest.mark.parametrize(
    ("path", "is_native"), [("compiled", False), ("compiled", True), ("plain", False)]
)
def test_blocks_behind_a_window_are_never_read(tmp_path, gemma4, path, is_native):
    folder = write_checkpoint(tmp_path, **VARIANTS["qwen2"]) if is_native else gemma4
    engine = boot_on_path(folder, path)
    ((window, block_bytes),) = engine.needs.window_bytes.items()
    nans = torch.full([block_bytes // 4], math.nan)
    engine.write_blocks([0], bytearray(nans.numpy()), window)

    tokens = prompt(70)
    steps = [
        (0, 30, [2, 1]),
        (30, 47, [0, 1, 2]),
        (47, 48, [0, 0, 2]),
        (48, 49, [0, 0, 2, 1]),
        (49, 70, [0, 0, 2, 1, 3]),
    ]
    results = []
    for start, end, window_blocks in steps:
        piece = chunk(tokens, range(5), start, end)
        results += engine.step([replace(piece, window_blocks={window: window_blocks})])
    assert_matches(folder, tokens, *results)


def test_sequences_far_longer_than_the_windows_pool_share_it_and_are_right(gemma4):
    scheduler = Scheduler(MemoryPlan(40, {WINDOW: 5}), 512, 4, max_batched_tokens=64)
    sampling = Sampling(max_tokens=20, seed=0, logprobs=0)
    prompts = [prompt(150), prompt(150) + prompt(7), prompt(3)]
    scores = {}
    for key, tokens in enumerate(prompts):
        sequence = Sequence(("link", key), tokens, len(tokens), sampling)
        scores[sequence] = []
        scheduler.add(sequence)
        scheduler.enqueue(sequence)
    engine = boot(gemma4)
    while scheduler.sequences:
        for sequence, _, extra in scheduler.complete(engine.step(scheduler.schedule())):
            scores[sequence].append(extra["score"][0])

    for sequence, found in scores.items():
        expected = reference(gemma4, sequence.tokens)[range(-21, -1), sequence.tokens[-20:]]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "memory"),
    [
        ("gemma4_text", {}, 320_000),
        ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}, 1_320_000),
    ],
    ids=["windows", "states"],
)
def test_memory_that_moves_between_pools_gives_right_scores(tmp_path, family, sizes, memory):
    folder = save_family(tmp_path, family, **sizes)
    engine = boot(folder, kv_cache_memory=memory, max_num_seqs=32, overlap="on")
    assert engine._plan.sharing and engine.overlaps
    scheduler = Scheduler(engine._plan, 512, 32, max_batched_tokens=128)
    short = [prompt(20, seed) for seed in range(24)]
    scores = {}
    for key, tokens in enumerate([*short[:20], prompt(480), *short[20:], prompt(480)]):
        sequence = Sequence(("link", key), tokens, len(tokens), Sampling(3, seed=0, logprobs=0))
        scores[sequence] = []
        scheduler.add(sequence)
        scheduler.enqueue(sequence)
    ever_busy = {pool: set() for pool in scheduler.pools.all}
    while scheduler.sequences:
        chunks = scheduler.schedule()
        for pool, slabs in ever_busy.items():
            slabs.update(pool._busy)
        for sequence, _, extra in scheduler.complete(engine.step(chunks)):
            scores[sequence].append(extra["score"][0])

    assert set.intersection(*ever_busy.values())
    for sequence, found in list(scores.items())[18:]:
        expected = reference(folder, sequence.tokens)[range(-4, -1), sequence.tokens[-3:]]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


def test_layers_may_differ_in_their_query_heads(tmp_path):
    heads = {"num_attention_heads_per_layer": [4, 6], "head_dim": 16}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = save_family(tmp_path, "laguna", **heads, **experts)
    engine = boot(folder)
    assert [layer.shape.heads for layer in engine._model.attention] == [4, 6]
    tokens = prompt(20)
    results = [engine.step([chunk(tokens, [0, 1], *span)])[0] for span in [(0, 19), (19, 20)]]
    assert_matches(folder, tokens, *results)
