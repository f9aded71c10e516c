"""Our calls reach a library with NCCL's signatures, in the order that vLLM's trainers expect."""

import ctypes
import pickle
import subprocess

import pytest
import torch
import torch.distributed as dist

from engine_worker.updates.receiver import nccl

STAND_IN = """
#include <stdio.h>
#include <string.h>
typedef struct { char internal[128]; } Id;
char calls[1000];
#define NOTE(...) sprintf(calls + strlen(calls), __VA_ARGS__)
const char *ncclGetErrorString(int status) { return "invalid argument"; }
int ncclCommInitRank(void **comm, int size, Id id, int rank) {
    *comm = (void *)0x7654321000;
    NOTE("init %d of %d, id %d..%d;", rank, size, id.internal[0], id.internal[127]);
    return 0;
}
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) {
    NOTE("reduce %zu of type %d by %d in %p;", count, type, op, comm);
    return 0;
}
int ncclBroadcast(void *from, void *to, size_t size, int type, int root, void *comm, void *stream) {
    NOTE("broadcast type %d from %d in %p;", type, root, comm);
    memset(to, 9, size);
    return root == 5 ? 4 : 0;
}
"""


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def test_the_rendezvous_the_warm_up_and_a_broadcast(tmp_path, monkeypatch):
    library = tmp_path / "libnccl.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(compiler, input=STAND_IN, text=True, check=True)
    monkeypatch.setattr(nccl, "_LIBRARY", str(library))
    store = dist.HashStore()
    store.set("broadcast_from/0/0", pickle.dumps(ncclUniqueId(tuple(range(128)))))

    communicator = nccl.Communicator(nccl.read_id(store), 2, 3, torch.device("cpu"))
    data = torch.zeros(6, dtype=torch.uint8)
    communicator.receive(data[:5], sender=1)
    assert data.tolist() == [9, 9, 9, 9, 9, 0]
    calls = (ctypes.c_char * 1000).in_dll(ctypes.CDLL(str(library)), "calls").value.decode()
    assert calls.split(";")[:-1] == [
        "init 2 of 3, id 0..127",
        "reduce 1 of type 7 by 0 in 0x7654321000",
        "broadcast type 1 from 1 in 0x7654321000",
    ]
    with pytest.raises(RuntimeError, match="ncclBroadcast failed: invalid argument"):
        communicator.receive(data, sender=5)
