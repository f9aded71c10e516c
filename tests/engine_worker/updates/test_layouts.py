"""Each layout is received byte for byte over gloo, wherever a buffer ends."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from engine_worker.engines.buffers import Address
from engine_worker.updates.receiver import collectives
from engine_worker.updates.receiver.chunks import ChunkWriter, ListedReceiver
from engine_worker.updates.receiver.destination import Destination
from engine_worker.updates.receiver.messages import GroupSetup, ListedTensor, ReceivePart
from readiness.records import TransferProtocol
from tests.support.packing import PACKERS
from tests.support.vllm_trainer import HOST, GlooSender
from tidegate.runtime.threads import start_thread
from tidegate.transfer import group
from tidegate.transfer.memory import SharedMemory

CPU = torch.device("cpu")
SENDER = 1  # of the trainer's two ranks
TENSORS = [
    torch.arange(1, 4).bfloat16(),
    torch.arange(5, 13).float(),
    torch.arange(20, 28).half(),
    torch.arange(30, 55).float(),
    torch.arange(60, 61).bfloat16(),
    torch.arange(70, 79).half(),
]
LISTED = tuple(
    ListedTensor(str(index), group.dtype_name(tensor.dtype), tuple(tensor.shape), None)
    for index, tensor in enumerate(TENSORS)
)
ENDS = list(accumulate(tensor.nbytes for tensor in TENSORS))


def setup_for(store, layout="", buffer_size=0):
    protocol = TransferProtocol("vllm", layout=layout, buffer_size=buffer_size)
    return GroupSetup(HOST, store.port, 2, 3, "gloo", "cpu", protocol)


@pytest.fixture(scope="module")
def ranks():
    store = group.host_store(group.listen(HOST), 3)

    def join_as_trainer(rank):
        return start_thread(lambda: GlooSender(group.connect(HOST, store.port), 3, rank))

    joining = [join_as_trainer(rank) for rank in range(2)]
    collective = collectives.join(setup_for(store), group.connect(HOST, store.port), CPU)
    return store, [each.result() for each in joining], collective


@pytest.mark.parametrize("layout", PACKERS)
def test_every_byte_lands_in_its_place(ranks, layout):
    store, trainers, collective = ranks
    sizes = range(16, ENDS[-1] + 80)
    for buffer_size in sizes[::50] if layout == "apart" else sizes:  # "apart" has no buffer
        memories = [SharedMemory(tensor.nbytes, CPU) for tensor in TENSORS]
        destinations = [
            Destination(tensor, Address(memory.handle, 0, tensor.dtype), CPU, hashed=False)
            for tensor, memory in zip(LISTED, memories, strict=True)
        ]
        told = []
        parent = SimpleNamespace(
            setup=setup_for(store, layout, buffer_size),
            device=CPU,
            borrow=lambda tensors, hashed, destinations=destinations: destinations,
            tell=told.append,
        )

        def send(trainer, buffer_size=buffer_size):
            for chunk in PACKERS[layout](TENSORS, buffer_size):
                trainer.send(chunk.clone(), SENDER)

        sending = [start_thread(lambda each=each, send=send: send(each)) for each in trainers]
        part = ReceivePart((), LISTED, layout, SENDER)
        assert ListedReceiver(parent, collective).receive(part) is None
        for each in sending:
            each.result()
        assert [filled.tensor for reply in told for filled in reply.filled] == list(LISTED)
        for tensor, memory in zip(TENSORS, memories, strict=True):
            assert memory.data.equal(group.as_bytes(tensor)), buffer_size


def test_a_plain_group_hashes_every_tensor_as_the_last_release_does():
    asked = []
    parent = SimpleNamespace(
        setup=SimpleNamespace(protocol=None),
        borrow=lambda tensors, hashed: asked.extend(hashed) or [],
    )
    ChunkWriter(parent).expect(LISTED, compared=())
    assert set(asked) == {tensor.name for tensor in LISTED}
