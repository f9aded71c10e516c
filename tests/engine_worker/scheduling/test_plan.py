"""Dividing a budget between the pools."""

from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan, least_plan, plan_memory
from engine_worker.scheduling.slab_layout import Stack

GIB = 1 << 30
# In bfloat16. Gemma has 10 layers with 4 heads of 512, and 50 with 16 heads of 256 and a window.
GEMMA_4_31B = MemoryNeeds(16 * 10 * 4 * 512 * 4, {1024: 16 * 50 * 16 * 256 * 4})
QWEN_3_5 = MemoryNeeds(16 * 8 * 4 * 256 * 4, state_bytes=48 << 20)

all_needs = st.builds(
    MemoryNeeds,
    block_bytes=st.sampled_from([0, 64, 4096]),
    window_bytes=st.dictionaries(st.sampled_from([5, 128, 1024]), st.sampled_from([64, 40_960])),
    state_bytes=st.sampled_from([0, 100, 1 << 20]),
).filter(lambda needs: needs != MemoryNeeds(0)) | st.sampled_from(
    [
        MemoryNeeds(2 * 64, {128: 5 * 192}, stacks=(Stack(2, 64), Stack(5, 192))),
        MemoryNeeds(2 * 64, state_bytes=2000, stacks=(Stack(2, 64), Stack(3, 640))),
    ]
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(all_needs, st.floats(0, 8), st.sampled_from([16, 2000, 100_000]), st.sampled_from([1, 256]))
def test_a_plan_fits_its_budget_and_any_context_that_takes_half(needs, ratio, context, sequences):
    budget = int(ratio * least_plan(needs, context).size(needs))
    plan = plan_memory(needs, budget, context, sequences, 512)
    assert plan.size(needs) <= budget or not plan.longest_context
    if ratio >= 2:
        assert plan.longest_context >= context
        assert plan.most_running(sequences) and plan.tokens_that_fit(context) >= context


def test_without_windows_or_states_the_budget_is_all_blocks():
    plan = plan_memory(MemoryNeeds(100), 1050, 4096, 256, 512)
    assert plan == MemoryPlan(10) and plan.tokens_that_fit(160) == 160


def test_windows_leave_room_for_a_long_context():
    plan = plan_memory(GEMMA_4_31B, 8 * GIB, 262_144, 256, 8192)
    assert 8 * GIB // GEMMA_4_31B.bytes_per_token < 10_000  # if windows kept all their blocks
    assert plan.longest_context > 50_000 and plan.window_blocks[1024] * 16 > 5 * 1024


def test_states_take_half_and_half_of_them_run():
    plan = plan_memory(QWEN_3_5, 48 * GIB, 262_144, 1024, 8192)
    assert (plan.slots, plan.most_running(1024)) == (512, 256)
    assert plan.blocks * QWEN_3_5.block_bytes == 24 * GIB


def test_states_take_all_if_no_layer_attends():
    plan = plan_memory(MemoryNeeds(0, state_bytes=100), 1000, 4096, 256, 512)
    assert plan.slots == 10 and plan.tokens_that_fit(4096) == 5 * 4096
