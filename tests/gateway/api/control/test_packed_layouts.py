"""With no --packed-layout, only a transfer that both of vLLM's layouts send alike is taken."""

import pytest

from gateway.api.control.vllm_transfers import InitInfo, UpdateInfo, as_group_request, as_part
from tidegate.runtime.errors import ApiError


def part_of(lengths, layout, packed=True):
    info = InitInfo(
        master_address="trainer",
        master_port=1,
        rank_offset=1,
        world_size=2,
        packed=packed,
        packed_buffer_size_bytes=64,
    )
    group = as_group_request(info, 1, "nccl", layout)
    tensors = UpdateInfo(
        names=[f"w{index}" for index in range(len(lengths))],
        dtype_names=["float32"] * len(lengths),
        shapes=[[length] for length in lengths],
    )
    return as_part(tensors, group)


@pytest.mark.parametrize("lengths", [[17], [8, 8, 8], [3, 4]], ids=["cut", "full", "padded"])
def test_a_transfer_in_which_they_differ_needs_the_flag(lengths):
    with pytest.raises(ApiError, match="--packed-layout") as refusal:
        part_of(lengths, None)
    assert refusal.value.status == 400
    assert part_of(lengths, "vllm-0.28").layout == "vllm-0.28"
    assert part_of(lengths, None, packed=False).layout == "apart"


def test_one_in_which_they_agree_does_not():
    assert len(part_of([4, 8, 3], None).tensors) == 3
