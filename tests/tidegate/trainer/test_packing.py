import weakref

import pytest
import torch

from tidegate.trainer.packing import Buckets, Packer
from tidegate.transfer import buckets, group

BUCKET = 256


@pytest.mark.parametrize("size", [2, 62, 64, 66, BUCKET - 2, BUCKET, BUCKET + 2, 3 * BUCKET])
def test_every_byte_arrives_and_a_checksum_ignores_where_a_tensor_was_cut(size):
    values = torch.randn(size // 2, generator=torch.Generator().manual_seed(size)).half()
    packer = Packer((name, values) for name in "abc")
    received = {name: [] for name in "abc"}
    sums = dict.fromkeys("abc", 0)
    last = False
    while not last:
        bucket = torch.full([BUCKET], 7, dtype=torch.uint8)
        contents = packer.pack(bucket)
        for piece, checksum in zip(contents.pieces, contents.checksums, strict=True):
            assert buckets.checksum(bucket, piece) == checksum
            received[piece.name].append(piece.within(bucket))
            sums[piece.name] = (sums[piece.name] + checksum) % 2**64
        last = contents.last
    assert all(torch.cat(pieces).equal(group.as_bytes(values)) for pieces in received.values())
    assert len(set(sums.values())) == 1


def test_a_tensor_is_dropped_before_the_next_is_made():
    made = []

    def make():
        assert not any(storage() for storage in made)
        tensor = torch.ones(100)
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    packer = Packer((str(number), make()) for number in range(4))
    while not packer.pack(torch.empty(BUCKET, dtype=torch.uint8)).last:
        pass
    assert len(made) == 4


def test_a_packed_tensor_can_still_be_resized_as_fsdp2_does():
    tensor = torch.ones(10)
    Packer([("a", tensor)]).pack(torch.empty(BUCKET, dtype=torch.uint8))
    assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("share", [True, False])
def test_buckets_that_were_made_in_inference_mode_serve_outside_it(share):
    with torch.inference_mode():
        memory = Buckets.take(BUCKET, torch.device("cpu"), share=share)
    assert Packer([("padded", torch.ones(3))]).pack(memory[0]).last
